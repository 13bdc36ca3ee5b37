"""`Backend` is the interface between the models and a device: the CPU, CUDA or a plug-in.

Its methods are specified in `interface/`, in one module for each job. This module joins them, and adds what a backend
declares about itself and the objects that it makes for several ranks and for long context.

A tensor's shape is [tokens, features] unless its docstring says otherwise. `hidden`, the residual stream, is always
float32. An *activation* is a tensor that only the backend's other operations read, so the backend chooses its dtype.

This folder has no `__init__.py` on purpose. With one, Python run from the checkout would take it for the `kernels`
package that transformers imports.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.distributed.collective import Collective, TorchCollective
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import AllToAllDispatcher, TokenDispatcher
from shoal.kernels.interface.attention import AttentionOps
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps
from shoal.kernels.interface.dense import DenseOps
from shoal.kernels.interface.elementwise import ElementwiseOps
from shoal.kernels.interface.encoder import EncoderOps
from shoal.kernels.interface.gated_residual import GatedResidualOps
from shoal.kernels.interface.hyper_connections import HyperConnectionOps
from shoal.kernels.interface.latent_attention import LatentAttentionOps
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraOps
from shoal.kernels.interface.moe import MoEOps
from shoal.kernels.interface.ngram_embedding import NgramOps
from shoal.kernels.interface.recurrent import RecurrentOps
from shoal.kernels.interface.sampling import SamplingOps
from shoal.kernels.interface.shapes import ALL_FEATURES, FEATURE_ENCODERS, FEATURE_WINDOW_CACHE, DispatchShape


@dataclass(frozen=True)
class ModelTraits:
    """The facts about a model that a device needs to choose and configure its backend."""

    dtype: torch.dtype  # --dtype, or the checkpoint's dtype if that is "auto"
    head_size: int
    causal: bool = True  # false for an encoder
    extras: frozenset[str] = frozenset()  # the optional features that the model needs; see `Backend.extras`
    draft_head_size: int = 0  # the draft model's head size, or 0 if there is none


class Backend(
    DenseOps, ElementwiseOps, AttentionOps, LatentAttentionOps, RecurrentOps, EncoderOps, MoEOps, LoraOps, SamplingOps
):
    """Every operation that models are written over. Memory and graph capture come from `DeviceOps`, the common base."""

    ALL_EXTRAS = ALL_FEATURES  # the `extras` of a backend that supports every optional feature

    @property
    @abstractmethod
    def numerics(self) -> str:
        """Names everything that decides the bits of a result, apart from the weights and the tokens.

        It is hashed into KV keys, so only backends with the same string share cached pages.
        """

    @property
    def extras(self) -> frozenset[str]:
        """Returns the optional features that this backend supports: `FEATURE_*` strings from `interface/shapes.py`."""
        return ALL_FEATURES

    @property
    def encodes(self) -> bool:
        """Returns whether `attention` honors `Heads.causal`, which encoder models need."""
        return FEATURE_ENCODERS in self.extras

    @property
    def sheds(self) -> bool:
        """Returns whether sliding-window layers may use the hybrid cache, which frees pages behind the window.

        Such a layer receives `Batch.for_hybrid_cache()`, whose page tables differ from those of the batch that
        `prepare` saw. Without this, those layers keep all their pages.
        """
        return FEATURE_WINDOW_CACHE in self.extras

    def twin(self) -> "Backend | None":
        """Returns a backend on which another thread can run uncaptured operations while steps run on this one.

        The vision encoder uses it. If there is none, the encoder runs in plain torch.
        """
        return None

    @abstractmethod
    def long_context_ops(self) -> LongContextOps:
        """Returns the operations for sparse attention, KV offload, Blend and ReRoPE."""

    def compressed_attention_ops(self) -> CompressedAttentionOps:
        """Returns the operations of DeepSeek-V4's attention, which `FEATURE_COMPRESSED_ATTENTION` needs."""
        raise NotImplementedError

    def hyper_connection_ops(self) -> HyperConnectionOps:
        """Returns the operations on several residual streams, which `FEATURE_RESIDUAL_STREAMS` needs."""
        raise NotImplementedError

    def gated_residual_ops(self) -> GatedResidualOps:
        """Returns the operations of Qwen 4's gated residual, which `FEATURE_GATED_RESIDUAL` needs."""
        raise NotImplementedError

    def ngram_ops(self) -> NgramOps:
        """Returns the operations of Qwen 4's n-gram embedding, which `FEATURE_GATED_RESIDUAL` needs."""
        raise NotImplementedError

    def block_attention_ops(self) -> BlockAttentionOps:
        """Returns the operations of block-sparse attention. Only a backend with `FEATURE_BLOCK_ATTENTION` has them."""
        raise NotImplementedError

    def new_collective(self, peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> Collective:
        """Creates the tensor-parallel collectives, for sums of up to [rows, width] and gathers of up to `logits`."""
        return TorchCollective(self, peers)

    def new_dispatcher(self, peers: RankPeers, traffic: DispatchShape) -> TokenDispatcher:
        """Creates the expert-parallel dispatcher, for up to `traffic` from each rank."""
        return AllToAllDispatcher(self, peers, traffic)

    @abstractmethod
    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        """Adds to `hidden` [tokens, hidden_size] the sum, in order, of the `count` equal blocks of `parts`.

        `parts` is float32 [count * max tokens, hidden_size]. Only the first `tokens` rows of each block are read.
        """

    @abstractmethod
    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        """Copies `x` [tokens, features] to the first rows of `buffer` [max tokens, features]."""

    @abstractmethod
    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        """Returns a copy [len(like), features] of the first rows of `buffer` [max tokens, features]."""
