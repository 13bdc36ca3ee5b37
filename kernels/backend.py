"""The device seam: the operations that models are written over, and the memory and replay around them.

Shapes are [rows, features]. `hidden`, the residual stream, is always float32. The dtype of an
*activation*, which only other operations read, is the backend's choice.

This folder has no `__init__.py` on purpose. With one, Python run from the checkout would take it for
the `kernels` package that transformers imports.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shoal.configs.engine import CPU_KV_MEMORY_DIVISOR, DEFAULT_MAX_NUM_BATCHED_TOKENS
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.distributed.collective import Collective, TorchCollective
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import AllToAllDispatcher, TokenDispatcher
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraBatch, MoELoraBatch
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import (
    ALL_FEATURES,
    SILU,
    DispatchShape,
    GatedActivation,
    Heads,
    RecurrentLayerShape,
    Routing,
)

ForwardFn: TypeAlias = Callable[[Batch[Tensor]], Tensor]
ReplayFn: TypeAlias = Callable[[HostBatch], Tensor]


@dataclass(frozen=True)
class ModelTraits:
    """What a device is told of the model as it opens."""

    dtype: torch.dtype  # --dtype, or for auto the checkpoint's
    head_size: int
    causal: bool = True
    extras: frozenset[str] = frozenset()  # those of `Backend.extras` that it needs
    draft_head_size: int = 0  # of a model that drafts for it


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs] and its bias, in the layout of the backend that made it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    gated: bool  # the first half of the outputs is the gate, the second the value that it scales
    coding: QuantFormat | None = None
    # If its products round: the activation that each of its inputs is, and then what that is multiplied by.
    order: Tensor | None = None
    gains: Tensor | None = None


@dataclass(frozen=True)
class ExpertPool:
    """Room for experts. Each row of `data` is a cell that holds one: a gated matrix [2 * inner, width] and a
    plain one [width, inner], in the backend's layout. A copy of a cell is a copy of its expert."""

    data: Tensor
    width: int
    inner: int
    gate: GatedActivation = SILU
    biased: bool = False  # then a cell ends with the biases of both matrices
    codings: tuple[QuantFormat, QuantFormat] | None = None  # of the two

    def row_sizes(self) -> tuple[int, int]:
        """Of one output of each matrix, in numbers of the pool's dtype."""
        if not self.codings:
            return self.width, self.inner
        item = self.data.itemsize
        return self.codings[0].line_bytes(self.width) // item, self.codings[1].line_bytes(self.inner) // item


@dataclass(frozen=True)
class HeadNorms:
    """RMS normalisation of each query and key head, before rotation."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True)
class LatentNorm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class RecurrentWeights:
    """A recurrent layer's small weights, in float32."""

    taps: Tensor  # [taps, channels], the earliest row's first
    tap_bias: Tensor
    rates: Tensor  # this and the next two have a number for each head
    step_bias: Tensor
    skips: Tensor
    gains: Tensor  # [heads * value], of the result


@dataclass(frozen=True)
class Room:
    """Bytes for the KV pool."""

    usual: int  # what it takes unless told
    most: int


class Backend(ABC):
    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache
    page_size: int
    invariant = False  # a row's bits depend on nothing else in its batch
    why_not_invariant = "this device has no batch-invariant kernels"  # for users to read, unless it is `invariant`
    asynchronous = False  # calls return before the device has done them, so steps are worth overlapping
    collectives = "gloo"  # the torch.distributed backend that joins these devices
    default_max_num_batched_tokens = DEFAULT_MAX_NUM_BATCHED_TOKENS  # the default for most tokens in one step
    captures_torch = False  # `capture` can take a forward pass that makes torch calls between the operations
    captures_adapters = False  # and one that has the operations for adapters
    in_graph = False  # the pass being made has fixed shapes, the same on every rank, and may not read the device

    @property
    @abstractmethod
    def numerics(self) -> str:
        """Names all that decides the bits of a result, beside the weights and the tokens."""

    @property
    def encodes(self) -> bool:
        """Whether `attention` heeds `Heads.causal`."""
        return True

    @property
    def sheds(self) -> bool:
        """Whether a pass may give a layer `Batch.in_annex` in place of the batch that was prepared."""
        return True

    @property
    def extras(self) -> frozenset[str]:
        """What it has, of the things that few models need."""
        return ALL_FEATURES

    # Memory and execution

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that weights and the KV cache could still take."""

    def kv_room(self, rehearse: Callable[[], object]) -> Room:
        """Called with the weights loaded. `rehearse` runs the largest step, for a device that must
        measure or compile first; the memory that it took is held while its result is."""
        free = self.free_memory()
        return Room(free // CPU_KV_MEMORY_DIVISOR, free)

    def upload(self, values: np.ndarray) -> Tensor:
        """Does not wait for the device. The caller leaves `values` alone from now on."""
        return torch.from_numpy(values).to(self.device)

    def upload_into(self, buffer: Tensor, values: np.ndarray) -> None:
        """Does as `upload` does, but to the start of a buffer that a graph reads."""
        buffer[: len(values)].copy_(self.upload(values))

    def download(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """Starts a copy to the host. The result waits for it, and for no work that was queued later."""
        return tensor.tolist

    def download_array(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Likewise, for many numbers."""
        return tensor.to("cpu", copy=True).numpy

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix: ...

    @abstractmethod
    def fill(self, matrix: Matrix, weight: Tensor, bias: Tensor | None = None) -> None:
        """Writes in place, so that a captured forward pass stays valid. A coded matrix also takes its lines."""

    @abstractmethod
    def new_coded_matrix(
        self, outputs: int, inputs: int, coding: QuantFormat, *, bias: bool, gated: bool
    ) -> Matrix: ...

    @abstractmethod
    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        """One layer's KV pool. The first dimension is the page; the rest is the backend's own."""

    def new_zeros(self, *shape: int) -> Tensor:
        """In the weights' dtype. Like a cache, they can be released."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor | None:
        """A view of it whose second dimension is the KV head. Without one, pages cannot move between layouts."""
        return None

    def prefault(self, zeros: Tensor) -> None:  # noqa: B027
        """Leading pages of a new cache, if the device takes its memory only at the first write."""

    def release(self, tensors: list[Tensor]) -> Callable[[], None]:
        """Gives back the memory of matrices, expert pools or caches. The result takes it again, with their
        content lost, and perhaps at other addresses: a forward pass must then be captured anew."""
        sizes = [(storage, storage.nbytes()) for tensor in tensors if (storage := tensor.untyped_storage()).resizable()]
        for storage, _ in sizes:
            storage.resize_(0)

        def restore() -> None:
            for storage, size in sizes:
                storage.resize_(size)
            for tensor in tensors:
                tensor.zero_()

        return restore

    @abstractmethod
    def capture(self, forward: ForwardFn, capacity: Capacity) -> ReplayFn:
        """Makes `forward` cheap to repeat on batches up to `capacity`. A result lasts until the next call."""

    def prepare(self, host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:  # noqa: B027
        """Host work before a forward pass, outside any graph. With `static`, the pass is a graph: what
        it launches must suit every batch of this many rows, up to that capacity."""

    def assign_host_cores(self, index: int, count: int) -> str | None:
        """Learns that this is engine `index` of `count` on its machine. May give a warning for the operator."""
        return None

    def twin(self) -> "Backend | None":
        """For another thread to run operations beside the steps, uncaptured. With none, it uses plain torch."""
        return None

    def progress(self) -> float:
        """Changes while a long step makes headway. Any thread may ask. By default, none is taken for hung."""
        return time.monotonic()

    def aside(self, work: Callable[[], object]) -> Callable[[], None]:
        """Starts copies, once all that is queued is done. Later work runs beside them, until the result is called."""
        work()
        return lambda: None

    def host_like(self, tensor: Tensor, rows: int) -> Tensor:
        """Host memory for rows like the tensor's, which the device can fetch without the host's help."""
        return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype)

    def fetch(self, source: Tensor, chosen: Tensor, out: Tensor) -> None:
        """out[i] = source[chosen[i]], but for a negative choice. `source` is from `host_like`."""
        for row, wanted in enumerate(chosen.tolist()):
            if wanted >= 0:
                out[row].copy_(source[wanted])

    @abstractmethod
    def long_context_ops(self) -> LongContextOps: ...

    # Several ranks

    def new_collective(self, peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> Collective:
        """For sums of up to [rows, width], and joined columns of up to the shape `logits`."""
        return TorchCollective(self, peers)

    def new_dispatcher(self, peers: RankPeers, traffic: DispatchShape) -> TokenDispatcher:
        return AllToAllDispatcher(self, peers, traffic)

    @abstractmethod
    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        """hidden += the sum, in order, of the leading rows of each of the `count` equal blocks of `parts`."""

    @abstractmethod
    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        """To the buffer's leading rows."""

    @abstractmethod
    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        """A copy of as many of the buffer's rows as `like` has."""

    # The forward pass

    @abstractmethod
    def feed(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        """`tokens`, with each -1 - i replaced by `sampled[i]`, or by 0 where that is negative."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """The table's rows, as `hidden`."""

    @abstractmethod
    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        """`embed` times `scale`, from a table that begins at token `first`. A token that it lacks gets zeros."""

    @abstractmethod
    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        """An activation. `weight` is float32."""

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x·Wᵀ + b in float32, from an activation."""

    @abstractmethod
    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        """hidden += x·Wᵀ + b."""

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """The activation silu(gate) * value."""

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
        """Rotates queries and keys, stores keys and values, and returns the queries as an activation.

        `rotations` is float32 [positions, head size]: cosines, then sines.
        """

    @abstractmethod
    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Attention over the cache as stored, this step's keys included. An activation."""

    # What only some families have

    @abstractmethod
    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor
    ) -> Tensor:
        """Each query head has one more score, its float32 sink, whose value is zero."""

    @abstractmethod
    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        """An activation, from a result of `linear` whose first half is the gates."""

    @abstractmethod
    def activation(self, x: Tensor) -> Tensor:
        """From float32. It is captured only by a backend that `captures_torch`."""

    @abstractmethod
    def zeros(self, like: Tensor) -> Tensor:
        """In the shape of `hidden`."""

    @abstractmethod
    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        """hidden += the RMS norm of `x`, all in float32."""

    @abstractmethod
    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        """Both are results of `linear`, and `logits` has one column."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """A result of `linear` becomes cap * tanh(x / cap)."""

    @abstractmethod
    def scale_columns(self, x: Tensor, gains: Tensor) -> None:
        """Of a result of `linear`."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> None:
        """Scales each number of an activation by the sigmoid of its own in a result of `linear`."""

    @abstractmethod
    def squared_relu(self, product: Tensor) -> Tensor:
        """An activation, from the result of `linear`."""

    # Recurrent layers. Their batch is `Batch.in_annex`.

    @abstractmethod
    def new_states(self, pages: int, rule: RecurrentLayerShape) -> Tensor:
        """As `new_cache`, in float32."""

    @abstractmethod
    def recur(
        self, product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From a result of `linear`, in float32: the heads' results times their gains; and the sum of squares that the
        norm takes from each, in `rule.square_columns` where other ranks' heads have zeros."""

    @abstractmethod
    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        """An activation, from those two."""

    # Latent attention. A key is a latent, then some channels that RoPE turns. Each has a part of the query.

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
        """Normalises, rotates and stores the keys. `q` has every head's plain channels, then every head's that
        turn; they come back as two activations, the second rotated."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """An activation. `x` has `matrix.inputs` columns for each head, and each head has its own run of outputs."""

    @abstractmethod
    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """An activation with a mix of latents for each head."""

    @abstractmethod
    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """An indexer's work, on results of `linear`. Turns the leading channels of its heads' queries and of its one
        key, and stores that in a cache as for a latent. A key's score is the weighted sum of ReLU(q·k) over the heads.

        Gives int32 [rows, top]: the slots of each row's best keys by position, then -1. The earlier wins among equals.
        """

    @abstractmethod
    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        """`latent_attention` over those alone."""

    # Encoders, and vectors in place of tokens

    @abstractmethod
    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Normalises `hidden` in place, and gives it as an activation too."""

    @abstractmethod
    def gelu(self, product: Tensor) -> Tensor:
        """An activation, from the result of `linear`."""

    @abstractmethod
    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        """float32 [sequences, 5 * width], where each sequence has one output. Of its rows of the activation: the
        first, the last, their maximum, their sum, and their sum with the weights 1, 2, 3 and so on."""

    # Mixtures of experts. A *slot* is a place for an expert, numbered across the ranks.

    @abstractmethod
    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool: ...

    @abstractmethod
    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None: ...

    @abstractmethod
    def new_biased_experts(self, cells: int, width: int, inner: int, gate: GatedActivation) -> ExpertPool: ...

    @abstractmethod
    def new_coded_experts(
        self,
        cells: int,
        width: int,
        inner: int,
        codings: tuple[QuantFormat, QuantFormat],
        gate: GatedActivation,
        biased: bool,
    ) -> ExpertPool: ...

    @abstractmethod
    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None: ...

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """int32 experts and float32 weights, each [rows, top_k]: best first, and the lower id first among
        equals. `bias` sways the choice but not the weights."""

    @abstractmethod
    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        """The slot of each choice, for rows below `real[0]` with row % share[1] == share[0]; else -1.

        A row of `copies` is an expert's number of slots, then the slots. They take turns by the
        int64 `counts`, which grow by the choices placed.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, slots: Tensor, pool: ExpertPool, cells: Tensor, first: int, out: Tensor | None = None
    ) -> Tensor:
        """An activation [rows, top_k * width] with the result of each choice whose slot is `first + i`, where
        `cells[i]` is not negative. The rest of it is not written."""

    @abstractmethod
    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        """In float32, each row's weighted sum of the results whose slot is not -1, in their order."""

    # Adapters. A row that has none keeps the very bits that it would have without these operations.

    def new_block(self, size: int) -> Tensor:
        """Host memory for an adapter."""
        return torch.empty(size, dtype=self.dtype)

    def arrange_factor(self, factor: Tensor) -> Tensor:
        """From [..., outputs, inputs] on the host to the backend's layout, with those two dimensions as one."""
        return factor.flatten(-2)

    @abstractmethod
    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        """To the float32 result of a product with `x`."""

    @abstractmethod
    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        """Likewise, where a row's input is one at its token less `first`, and zero elsewhere."""

    @abstractmethod
    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor: ...

    @abstractmethod
    def adapted_experts(
        self,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        cells: Tensor,
        first: int,
        out: Tensor | None,
        updates: MoELoraBatch,
    ) -> Tensor: ...

    # Sampling

    @abstractmethod
    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Sets to -inf, in each of those rows, the logits whose bit is 0. A mask is bytes, low bit first."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """One int32 token a row, or -1 where the logits hold NaN or have no finite maximum.

        `settings` is float32 [rows, 4]: temperature, top-k, top-p and min-p. `keys` is int64 [rows],
        and with a token's id decides that token's noise.
        """

    @abstractmethod
    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        """float32 logprobs and int32 ids, each [rows, 1 + alternatives].

        The first column is for the row's token, with its rank in place of its id. The rest are the
        most likely tokens, best first, and the lower id first among equals.
        """
