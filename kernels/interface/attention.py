"""Attention over a paged KV cache."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.shapes import Heads


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms that are applied to each query head and each key head before RoPE, and to each value head."""

    query: Tensor  # float32 [head size]
    key: Tensor  # float32 [head size]
    eps: float
    value: Tensor | None = None  # float32 [head size]; only under `FEATURE_VALUE_NORM`


class AttentionOps(DeviceOps):
    """Allocates a layer's KV cache, writes to it and attends over it."""

    @abstractmethod
    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        """Allocates one layer's KV cache [pages, ...]. The backend chooses the layout within a page."""

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor | None:
        """Returns a view [pages, KV heads, ...] of the cache, or None if its layout has no such view.

        Without the view, pages cannot move between replicas that divide the heads among their ranks differently.
        """
        return None

    def qk_mean_squares(self, qkv: Tensor, heads: Heads, query_factor: float, key_factor: float) -> Tensor:
        """Returns each token's sums of squares over its queries and over its keys, each times its factor.

        `qkv` is as `rope_store` takes it. The result is float32 [tokens, PAD_MULTIPLE]: those two, and then zeros.
        Ranks add theirs together for `normalize_qk`. Only `FEATURE_QK_NORM_ACROSS_HEADS` needs these two methods.
        """
        raise NotImplementedError

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norms: HeadNorms) -> None:
        """RMS-normalizes the queries and the keys of `qkv` in place. `norms` has a weight for every head's channels."""
        raise NotImplementedError

    @abstractmethod
    def rope_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: HeadNorms | None,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        """Applies RoPE to queries and keys, stores keys and values at `batch.slots`, and returns the queries.

        `qkv` is float32 [tokens, (query heads + 2 * KV heads) * head size]. `rotations` is float32 [positions, head
        size]: cosines, then sines. The result is an activation [tokens, query heads * head size]. With
        `FEATURE_CHUNKED_ATTENTION`, `rotations` may be one row that is expanded, and so has a stride of zero. Under
        `FEATURE_SHARED_KV`, `heads` may have no KV heads, and nothing is then stored.
        """

    @abstractmethod
    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Attends over the cache as it is stored, which includes this step's keys and values.

        `queries` and the result are activations [tokens, query heads * head size].
        """

    @abstractmethod
    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        """Attends as `attention` does, with one more score in each query head's softmax, whose value is zero.

        `sinks` holds those scores, as float32 [query heads]. Only sparse attention passes None, for no sinks.
        """

    def attention_with_lookahead(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], lookahead: Tensor
    ) -> Tensor:
        """Attends as `attention` does, but each query also sees some of the tokens that follow it.

        `lookahead` is int32 [at least tokens], and says how many. They are all in the batch, and no query sees further
        than the next one of its sequence. A sliding window still counts back from the query's own position. Only a
        backend with `FEATURE_LOOKAHEAD` needs this.
        """
        raise NotImplementedError
