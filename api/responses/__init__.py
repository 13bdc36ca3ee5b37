"""OpenAI's Responses API, which is served by converting each request to a chat."""
