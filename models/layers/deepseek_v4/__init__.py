"""The layers that DeepSeek-V4 introduced: attention over compressed keys, and routing by token id."""
