"""Multi-head latent attention (MLA), and DeepSeek's indexer, which selects the keys that each token attends to.

A cached key is a latent vector followed by a few RoPE channels, and the latent is also the value. Each query head has a
part for the latent and a part for the RoPE channels. The parameter `turned` is that second part, usually called `q_pe`.

With `Heads.coded`, each token's latent is quantized with one scale, and a page is its tokens' rows as
`Heads.quantized_latent_row` lays them out. The indexer's cache is never quantized.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.shapes import Heads


@dataclass(frozen=True)
class LatentNorm:
    """The RMS norm that is applied to a latent before it is cached."""

    weight: Tensor  # float32 [latent size]
    eps: float


class ChosenKeys(NamedTuple):
    """The keys that an indexer chose for each token."""

    slots: Tensor  # int32 [tokens, most keys], in order of position, padded with -1
    last: Tensor  # int32 [tokens]: the index of the last slot that is not padding. A larger one means that none is

    def attention_batch(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        """Returns the batch for `Backend.chosen_attention`, which counts a token's keys by its position."""
        return replace(batch, positions=self.last)


class LatentAttentionOps(DeviceOps):
    """Writes latents to a cache from `new_cache`, and attends over them."""

    @abstractmethod
    def latent_store(
        self,
        q: Tensor,
        kv: Tensor,
        rotations: Tensor,
        norm: LatentNorm,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Normalizes the latents, applies RoPE, stores the keys, and returns the queries as (q_nope, q_pe).

        `kv` is float32 [tokens, latent size + rope size], and `rotations` is [positions, rope size]. `q` is float32,
        with all heads' non-RoPE channels and then all heads' RoPE channels. The results are activations
        [tokens, heads * nope size] and [tokens, heads * rope size], of which the second is rotated.
        """

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiplies each head of `x` [tokens, heads * inputs] by that head's equal share of the matrix's outputs.

        The result is an activation [tokens, outputs].
        """

    @abstractmethod
    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Returns each head's weighted sum of the cached latents, as an activation [tokens, heads * latent size].

        `queries` [tokens, heads * latent size] and `turned` [tokens, heads * rope size] are activations.
        """

    @abstractmethod
    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Runs the indexer, and returns the cache slots of each token's best keys as int32 [tokens, top].

        `q` [tokens, heads * size], `k` [tokens, size] and `weights` [tokens, heads] are results of `linear`. RoPE is
        applied to the first channels of each query and key, and the key is stored in `cache`, which has the layout of a
        latent cache. A key's score is the weighted sum over the heads of relu(q·k), and the earlier key wins a tie.
        The slots are in order of position, padded with -1.
        """

    def pool_keys(self, k: Tensor, gates: Tensor, bias: Tensor, cache: Tensor, batch: Batch[Tensor]) -> None:
        """Stores an indexer's keys, and makes one key for each *pool* of consecutive tokens that they complete.

        `k` and `gates` are results of `linear` [tokens, size], and `bias` is float32 [pool size, size]. The pool size
        divides the page size. `cache` is a latent cache of 2 * size, with each token's key and then its gates. A pool's
        key is the mean of its tokens' keys, weighted in each channel by the softmax of gates + bias. It replaces the
        key of the pool's last token. Only `FEATURE_POOLED_INDEXER` needs this method and `choose_pools`.
        """
        raise NotImplementedError

    def choose_pools(
        self, q: Tensor, weights: Tensor, top: int, pool_size: int, cache: Tensor, batch: Batch[Tensor]
    ) -> ChosenKeys:
        """Returns the `top` keys of each token's best whole pools, and then those of its unfinished pool.

        Pools are scored as `choose_keys` scores keys, but with no RoPE, and `q` is an activation.
        """
        raise NotImplementedError

    @abstractmethod
    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """Attends as `latent_attention` does, but only to the slots `chosen` [tokens, top] from `choose_keys`.

        A token at position p has min(p + 1, top) of them.
        """
