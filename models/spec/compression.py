"""The parts of a `DecoderSpec` that describe DeepSeek-V4's attention, with the sizes that follow from them."""

import math
from dataclasses import dataclass

_SMALLEST_PAGE = 16  # tokens; a larger page wastes less on entries that span several pages


@dataclass(frozen=True)
class KeyCompression:
    """How one layer compresses its whole past into entries."""

    rate: int  # tokens for each entry
    # True for compressed sparse attention (CSA): an entry also covers the group before, and an indexer chooses among
    # the entries. False for heavily compressed attention (HCA), which attends to all of them.
    is_sparse: bool

    @property
    def groups_per_entry(self) -> int:
        return 2 if self.is_sparse else 1

    def entries_per_page(self, page_size: int) -> int:
        """Returns the most entries that the tokens of one page complete."""
        return math.ceil(page_size / self.rate)


@dataclass(frozen=True)
class CompressedAttentionSpec:
    """Attention whose heads share one key, which is also the value, over a sliding window and compressed entries.

    `DecoderSpec.head_size` is then only the rotary channels, and `LayerSpec.sliding_window` is how far back a layer
    reads single tokens, whether to attend to them or to compress them.
    """

    head_size: int
    window: int  # a query sees this many tokens' own keys
    q_lora_rank: int
    num_output_groups: int  # equal runs of heads, each with its own first output matrix
    o_lora_rank: int  # that matrix's outputs
    num_index_heads: int
    index_head_size: int
    index_top_k: int  # how many entries the indexer chooses

    def entry_size(self, compression: KeyCompression | None) -> int:
        """Returns the channels of one of a layer's entries, with the indexer's."""
        if not compression:
            return 0
        return self.head_size + (self.index_head_size if compression.is_sparse else 0)

    def token_size(self, compression: KeyCompression | None) -> int:
        """Returns the channels that a layer keeps for a recent token: its key, and what its compressors read."""
        num_groups = compression.groups_per_entry if compression else 0
        return self.head_size + 2 * num_groups * self.entry_size(compression)

    def entry_elements_per_token(self, compression: KeyCompression | None) -> int:
        """Returns a token's share of the numbers in a page of a layer's entries."""
        num_entries = compression.entries_per_page(_SMALLEST_PAGE) if compression else 0
        return math.ceil(num_entries * self.entry_size(compression) / _SMALLEST_PAGE)

    def cost_per_past_token(self, compression: KeyCompression | None, num_heads: int) -> int:
        """Returns the multiplications that each token far in the past adds to a query's attention in one layer."""
        if not compression:
            return 0
        if compression.is_sparse:
            return self.num_index_heads * self.index_head_size // compression.rate
        return 2 * num_heads * self.head_size // compression.rate

    def num_params(self, compression: KeyCompression | None, hidden_size: int, num_heads: int, num_groups: int) -> int:
        """Returns the size of a layer's attention matrices, for that many heads in that many output groups."""
        count = hidden_size * (self.q_lora_rank + self.token_size(compression) + num_groups * self.o_lora_rank)
        count += num_heads * self.head_size * (self.q_lora_rank + self.o_lora_rank)
        if compression and compression.is_sparse:
            count += self.num_index_heads * (self.q_lora_rank * self.index_head_size + hidden_size)
        return count
