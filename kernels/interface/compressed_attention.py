"""DeepSeek-V4's attention, over a sliding window of tokens' keys and over *entries* that each compress several tokens.

All query heads share one key, which is also the value. RoPE rotates a head's last channels, in neighbouring pairs.
`rotations` is float32 [positions, rotary channels]: the pairs' cosines, then their sines.

The caches have a `RowCacheShape`, and an operation takes a view [pages, rows, size] of the columns that it works on.
*Token rows* have a row for each token, and go with `token_batch`, which is usually `batch.for_hybrid_cache()`. *Entry
rows* are in the main pool. Entry g stands for the tokens from g * rate to (g + 1) * rate, and is in the page of the
last of them, at row (that token's offset in the page) // rate. So a page depends on no token after its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.latent_attention import LatentNorm


@dataclass(frozen=True)
class CompressorWeights:
    """How groups of `rate` tokens become entries of `size` channels.

    Each token brings values and then as many gate logits. An entry's channel is the mean of its tokens' values, under
    the softmax of their logits plus `position_bias`. With overlap, values and logits are twice as wide: an entry takes
    the second halves from its own tokens, and the first halves from those of the group before.
    """

    position_bias: Tensor  # float32 [rate, size], or [rate, 2 * size] with overlap
    norm: LatentNorm  # of an entry, before RoPE at the position of its first token

    @property
    def rate(self) -> int:
        return len(self.position_bias)

    @property
    def overlaps(self) -> bool:
        return self.position_bias.shape[1] > len(self.norm.weight)


class VisibleEntries(NamedTuple):
    """The entries that a step's tokens attend to."""

    rows: Tensor  # entry rows
    rate: int
    # From `choose_entries`. None stands for every entry whose last token is not after the query's.
    chosen: Tensor | None = None


class CompressedAttentionOps(ABC):
    """Fills the two caches and attends over them. `Backend.compressed_attention_ops` returns an implementation."""

    @abstractmethod
    def rotate_queries(
        self, q: Tensor, size: int, norm_eps: float | None, rotations: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Returns the product `q` [tokens, heads * size] after RoPE, as an activation.

        With a `norm_eps`, each head first goes through an RMS norm that has no weight.
        """

    @abstractmethod
    def store_tokens(
        self,
        kv: Tensor,
        norm: LatentNorm,
        rotations: Tensor,
        compressor_inputs: Tensor | None,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
    ) -> None:
        """Writes each token's row: the product `kv` after the norm and RoPE, then the product `compressor_inputs`."""

    @abstractmethod
    def compress(
        self,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
        weights: CompressorWeights,
        rotations: Tensor,
        entry_rows: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        """Writes the entry of each group that a token of this step completes, unless that token's slot is -1.

        A page's last row may get no entry. The page's last token then writes zeros, so no earlier contents remain.
        """

    @abstractmethod
    def choose_entries(
        self, queries: Tensor, head_weights: Tensor, entry_rows: Tensor, rate: int, top: int, batch: Batch[Tensor]
    ) -> Tensor:
        """Runs the indexer, and returns the best complete entries for each token as int32 [tokens, top].

        `queries` are from `rotate_queries`, and `head_weights` is a product [tokens, heads]. An entry's score is the
        weighted sum over the heads of relu(q·k), and the earlier entry wins a tie. The result has each entry's page *
        rows in a page + row, in order of position, padded with -1.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        rotations: Tensor,
        token_rows: Tensor,
        window: int,
        token_batch: Batch[Tensor],
        entries: VisibleEntries | None,
        batch: Batch[Tensor],
    ) -> Tensor:
        """Attends, in one softmax, to the sinks, the last `window` tokens and the entries.

        `queries` and the result are activations [tokens, heads * size], and `sinks` is float32 [heads]. Scores are
        scaled by size ** -0.5. Since the values carry RoPE, the result is rotated back by the query's position.
        """
