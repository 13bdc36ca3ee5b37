"""Block-sparse attention, in which a learned indexer chooses the blocks of keys that each token attends to.

MiniMax M3 and Qwen 4 have it. `Backend.block_attention_ops` returns a device's operations. The keys and values are in
an ordinary KV cache. The index keys are in a second cache, [pages, page size, `BlockSelection.row_size`].
"""

from abc import ABC, abstractmethod

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import BlockSelection, Heads


class BlockAttentionOps(ABC):
    """The kernels of block-sparse attention. `BlockSelection` says how blocks are scored and chosen."""

    @abstractmethod
    def store_index_keys(
        self,
        qk: Tensor,
        rotations: Tensor,
        norms: HeadNorms,
        selection: BlockSelection,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        """Stores the tokens' index keys at `batch.slots`, and returns their index queries.

        `qk` is a result of `linear` [tokens, (heads + 1) * size], with the key last. Queries and keys are normalized,
        and then RoPE pairs channel i with channel i + rotary_dim / 2. `rotations` is as `Backend.rope_store` takes it,
        and `batch.positions` has each token's row in it. The result is an activation [tokens, heads * size].

        With `pools_keys`, a token's row holds its key as it came, and then its cosines and sines. The token that
        completes a block replaces its own key with the block's. The other rows stay, so that this token can run again
        after a draft is rejected.
        """

    @abstractmethod
    def choose_blocks(self, queries: Tensor, selection: BlockSelection, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Returns the numbers of each token's best blocks, as int32 [tokens, lists * top_blocks].

        A list is in ascending order, padded with -1. The earlier block wins a tie.
        """

    @abstractmethod
    def block_attention(
        self,
        queries: Tensor,
        blocks: Tensor,
        selection: BlockSelection,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        """Attends as `Backend.attention` does, but only to the chosen `blocks` and to the keys after all candidates."""
