"""The operations of `Backend` as calls into the native library: run at once, or added to a recording."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.backend import (
    Backend,
    ExpertPool,
    ForwardFn,
    HeadNorms,
    LatentNorm,
    Matrix,
    ModelTraits,
    RecurrentWeights,
    ReplayFn,
)
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.cpu import host, native
from shoal.kernels.cpu.long_context import CpuLongContextOps
from shoal.kernels.cpu.memory import HugePageArena, new_tensor, release_memory
from shoal.kernels.cpu.recording import RecordedForward
from shoal.kernels.cpu.shm_collectives import ShmCollective, ShmDispatcher
from shoal.kernels.distributed.collective import Collective
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import TokenDispatcher
from shoal.kernels.interface.long_context import LongContextOps
from shoal.kernels.interface.lora import LoraBatch, MoELoraBatch
from shoal.kernels.interface.quantization import QuantFormat, quant_kernel_args
from shoal.kernels.interface.shapes import (
    PAD_MULTIPLE,
    POOLING_OUTPUTS,
    SILU,
    DispatchShape,
    GatedActivation,
    Heads,
    RecurrentLayerShape,
    Routing,
)

REVISION = 1  # raise it with any change that moves a bit of any result, or a byte within a KV page

# As in csrc/.
_PANEL = 32
_WIDEST_VECTOR = 16
_MAX_HEAD = 256
_MAX_LATENT = 576
_MAX_GROUP = 96
_MAX_EXPERTS = 1024
_MAX_TAPS = 8


def open_cpu(config: EngineConfig, model: ModelTraits) -> "CpuBackend":
    if config.dtype == "float16":
        raise StartupError("the CPU kernels do not compute in float16; use --dtype bfloat16 or float32")
    if config.cpu_offload_gb:
        raise StartupError("--cpu-offload-gb is for accelerators: on the CPU all weights are in host memory already")
    if config.all2all_backend == "deepep":
        raise StartupError("--all2all-backend deepep is for --device cuda, and this is cpu")
    return CpuBackend(
        torch.bfloat16 if model.dtype == torch.float16 else model.dtype, config.cpu_isa, config.cpu_threads
    )


def _check_widths(*widths: int) -> None:
    for width in widths:
        if width % _WIDEST_VECTOR:
            raise StartupError(f"the CPU kernels need layer widths in multiples of 16, not {width}")


def _cell_parts(pool: ExpertPool) -> list[int]:
    """The sizes of an expert's two matrices, and of their biases."""
    (up, down), padded = pool.row_sizes(), math.ceil(pool.width / _PANEL) * _PANEL
    return [2 * pool.inner * up, padded * down, 2 * pool.inner * pool.biased, padded * pool.biased]


def _spread(updates: LoraBatch) -> tuple[Tensor | int, ...]:
    return updates.rows, updates.table, updates.addresses, *updates.kernel_sizes


def _in_panel_order(gated_bias: Tensor) -> Tensor:
    return gated_bias.view(2, -1, _PANEL // 2).transpose(0, 1).flatten()


class CpuBackend(Backend):
    """For one thread at a time."""

    device = torch.device("cpu")
    page_size = 16
    invariant = True
    captures_adapters = True

    def __init__(self, dtype: torch.dtype, isa: str = "auto", threads: int | None = None) -> None:
        runnable = native.supported_isas()
        if isa not in ("auto", *runnable):
            raise StartupError(f"this CPU cannot run --cpu-isa {isa}; it runs: {', '.join(runnable)}")
        self.isa = runnable[0] if isa == "auto" else isa
        self.dtype = dtype
        self._library = native.load_library(self.isa)
        self.activation_dtype = dtype if self._library.multiplies_bf16() else torch.float32
        self._host, self._threads = host.read_cpu_topology(), threads
        self._pool = native.NativeThreadPool(self._library, self._host.thread_affinities(0, 1, threads))
        self._weights = HugePageArena()
        self._recording: RecordedForward | None = None

    @property
    def numerics(self) -> str:
        return f"cpu/{self.isa}/{REVISION}/{str(self.dtype).removeprefix('torch.')}"

    @property
    def num_threads(self) -> int:
        return len(self._pool.affinities)

    def assign_host_cores(self, index: int, count: int) -> str | None:
        places = self._host.thread_affinities(index, count, self._threads)
        if places != self._pool.affinities:
            self._pool = native.NativeThreadPool(self._library, places)
        threads, cores = count * (self._threads or 1), self._host.num_usable_cores
        return f"{threads} compute threads share {cores} cores, and will slow each other" if threads > cores else None

    def twin(self) -> "CpuBackend":
        twin = copy.copy(self)
        twin._pool, twin._weights = native.NativeThreadPool(self._library, self._pool.affinities), HugePageArena()
        return twin

    def progress(self) -> float:
        return self._pool.progress()

    def free_memory(self) -> int:
        return host.free_memory()

    def new_matrix(self, outputs: int, inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        return self.new_coded_matrix(outputs, inputs, None, bias=bias, gated=gated)

    def new_coded_matrix(
        self, outputs: int, inputs: int, coding: QuantFormat | None, *, bias: bool, gated: bool
    ) -> Matrix:
        _check_widths(inputs, outputs // 2 if gated else 0)
        panels, line = (
            math.ceil(outputs / _PANEL),
            coding.line_bytes(inputs) // self.dtype.itemsize if coding else inputs,
        )
        data = self._weights.tensor((panels, line * _PANEL), self.dtype)
        return Matrix(data, torch.zeros(panels * _PANEL) if bias else None, outputs, inputs, gated, coding)

    def fill(self, matrix: Matrix, weight: Tensor, bias: Tensor | None = None) -> None:
        line_bytes, as_lines = matrix.data[0].nbytes // _PANEL, weight.dtype == torch.uint8
        if weight.shape != (matrix.outputs, line_bytes if as_lines else matrix.inputs):
            raise ValueError(f"a {list(weight.shape)} weight cannot fill [{matrix.outputs}, {matrix.inputs}]")
        lines = (weight if as_lines else weight.to(self.dtype)).contiguous()
        if matrix.coding and not as_lines:
            numbers, lines = lines, torch.empty(len(lines), line_bytes, dtype=torch.uint8)
            self.call_native("quantize", numbers, *quant_kernel_args(matrix.coding), lines)
        self.call_native("pack", lines.view(self.dtype), matrix.data, matrix.gated)
        if matrix.bias is not None and bias is not None:
            matrix.bias[: matrix.outputs] = _in_panel_order(bias) if matrix.gated else bias

    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        if heads.latent:
            _check_widths(heads.latent, turning := heads.size - heads.latent)
            if heads.size > _MAX_LATENT or turning > _MAX_HEAD:
                raise StartupError(
                    f"the CPU kernels take latent keys of up to {_MAX_LATENT} numbers, of which {_MAX_HEAD} may turn; "
                    f"this model has {heads.size} and {turning}"
                )
            return HugePageArena().tensor((pages, self.page_size * heads.size), self.dtype)
        if heads.size % _WIDEST_VECTOR or heads.size > _MAX_HEAD or heads.group > _MAX_GROUP:
            raise StartupError(
                f"the CPU kernels need a head size in multiples of 16 up to {_MAX_HEAD}, and at most "
                f"{_MAX_GROUP} query heads per KV head; this model has {heads}"
            )
        each = (
            heads.quantized_head_bytes(self.page_size) // self.dtype.itemsize
            if heads.coded
            else 2 * self.page_size * heads.size
        )
        return HugePageArena().tensor((pages, heads.kv * each), self.dtype)

    def new_zeros(self, *shape: int) -> Tensor:
        return HugePageArena().tensor(shape, self.dtype)

    def by_head(self, cache: Tensor, heads: Heads) -> Tensor:
        return cache.view(len(cache), heads.kv, -1)

    def prefault(self, zeros: Tensor) -> None:
        self.call_native("clear", zeros.view(torch.float32))

    def release(self, tensors: list[Tensor]) -> Callable[[], None]:
        release_memory(tensors)
        return lambda: None  # a page comes back when it is touched

    def capture(self, forward: ForwardFn, capacity: Capacity) -> ReplayFn:
        recording = RecordedForward(native.NativeProgram(self._library))
        inputs = recording.new_batch(capacity)
        run = self.record(functools.partial(forward, inputs), recording)

        def replay(batch: HostBatch) -> Tensor:
            recording.load(batch)
            return run()[: len(batch.outputs)]

        return replay

    def record(self, work: Callable[[], Tensor], recording: RecordedForward | None = None) -> Callable[[], Tensor]:
        recording = self._recording = recording or RecordedForward(native.NativeProgram(self._library))
        try:
            result = work()
        finally:
            self._recording = None

        def run(_owner_of_the_addresses: object = work) -> Tensor:
            self._pool.run(recording.program)
            return result

        return run

    def new_collective(self, peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> Collective:
        make = functools.partial(ShmCollective, self) if peers.is_single_host else super().new_collective
        return make(peers, rows, width, logits)

    def new_dispatcher(self, peers: RankPeers, traffic: DispatchShape) -> TokenDispatcher:
        return ShmDispatcher(self, peers, traffic) if peers.is_single_host else super().new_dispatcher(peers, traffic)

    def long_context_ops(self) -> LongContextOps:
        return CpuLongContextOps(self)

    def add_partials(self, hidden: Tensor, parts: Tensor, count: int = 1) -> None:
        self.call_native("add", hidden, parts, count)

    def copy_to_buffer(self, x: Tensor, buffer: Tensor) -> None:
        self.call_native("copy", x, x.view(torch.uint8), buffer.view(torch.uint8))

    def copy_from_buffer(self, buffer: Tensor, like: Tensor) -> Tensor:
        out = self._result(like, buffer.shape[1], buffer.dtype)
        self.call_native("copy", like, buffer.view(torch.uint8), out.view(torch.uint8))
        return out

    def feed(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        out = self._recording.new_tensor(tokens, 1, torch.int32)[:, 0] if self._recording else torch.empty_like(tokens)
        self.call_native("feed", tokens, sampled, out)
        return out

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self.embed_shard(tokens, table, 0, 1.0)

    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        out = self._result(tokens, table.inputs, torch.float32)
        self.call_native(
            "embed", tokens, table.data, *quant_kernel_args(table.coding), first, table.outputs, scale, out
        )
        return out

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._result(hidden, hidden.shape[1], self.activation_dtype)
        self.call_native("rms_norm", hidden, weight, eps, out)
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._result(rows, x.shape[1], x.dtype)
        self.call_native("select", rows, x.view(torch.uint8), out.view(torch.uint8))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._result(x, matrix.outputs, torch.float32)
        self._multiply("linear", x, matrix, out)
        return out

    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        self._multiply("linear_add", x, matrix, hidden)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._result(x, matrix.outputs // 2, self.activation_dtype)
        self._multiply("gated_linear", x, matrix, out)
        return out

    def rope_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: HeadNorms | None,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        out = self._result(qkv, heads.queries * heads.size, self.activation_dtype)
        normalising = (norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)
        self.call_native(
            "rope_store", qkv, batch.positions, batch.slots, rotations, *normalising, cache, heads.kv_quant_id, out
        )
        return out

    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        return self.attention_with_sinks(queries, heads, cache, batch, None)

    def attention_with_sinks(
        self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        return self.call_attention("attention", queries, heads, cache, batch, sinks)

    def call_attention(
        self,
        name: str,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
        *more: Tensor | int,
    ) -> Tensor:
        """`Attention` in csrc/, or an operation that adds `more` to it."""
        out = self._result(queries, queries.shape[1], self.activation_dtype)
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages)
        rule = (heads.scale, heads.soft_cap, heads.window, heads.causal)
        self.call_native(name, queries, *layout, cache, heads.size, heads.kv_quant_id, *rule, sinks, out, *more)
        return out

    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        out = self._result(product, product.shape[1] // 2, self.activation_dtype)
        self.call_native("gate", product, False, *gate, out)
        return out

    def activation(self, x: Tensor) -> Tensor:
        return x.to(self.activation_dtype).contiguous()

    def zeros(self, like: Tensor) -> Tensor:
        self.call_native("clear", out := self._result(like, like.shape[1], torch.float32))
        return out

    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self.call_native("add_normed", hidden, x, weight, eps)

    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        self.call_native("scale_by_sigmoid", x, logits)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.call_native("soft_cap", x, cap)

    def scale_columns(self, x: Tensor, gains: Tensor) -> None:
        self.call_native("scale_columns", x, gains)

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> None:
        self.call_native("sigmoid_gate", x, logits)

    def squared_relu(self, product: Tensor) -> Tensor:
        self.call_native("squared_relu", product, out := self._result(product, product.shape[1], self.activation_dtype))
        return out

    def new_states(self, pages: int, rule: RecurrentLayerShape) -> Tensor:
        _check_widths(rule.key, rule.value)
        if max(rule.key, rule.value) > _MAX_HEAD or rule.taps > _MAX_TAPS:
            raise StartupError(
                f"the CPU kernels take recurrent states of up to {_MAX_HEAD} by {_MAX_HEAD}, and convolutions of up to "
                f"{_MAX_TAPS} taps; this model has {rule.key} by {rule.value}, and {rule.taps}"
            )
        return HugePageArena().tensor((pages, rule.state_size), torch.float32)

    def recur(
        self, product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        widths = (rule.conv_channels, rule.intermediate_size, rule.num_square_sum_columns)
        mixed, out, squares = (self._result(product, width, torch.float32) for width in widths)
        layout = (batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages)
        shape = (rule.heads, rule.groups, rule.key, rule.value, rule.first_head, rule.delta, rule.gate_first)
        self.call_native(
            "recur", product, *layout, *vars(own).values(), *shape, *rule.step_limits, states, mixed, out, squares
        )
        return out, squares

    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        out = self._result(x, rule.intermediate_size, self.activation_dtype)
        self.call_native("normalize_heads", x, squares, rule.value, rule.first_head, rule.together, rule.eps, out)
        return out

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
        turning = heads.queries * rotations.shape[1]
        plain, turned = (self._result(q, width, self.activation_dtype) for width in (q.shape[1] - turning, turning))
        rule = (rotations, norm.weight, norm.eps)
        self.call_native("latent_store", q, kv, batch.positions, batch.slots, *rule, cache, plain, turned)
        return plain, turned

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        if (each := matrix.outputs * matrix.inputs // x.shape[1]) % _PANEL:
            raise StartupError(f"the CPU kernels need latents and their values in multiples of {_PANEL}, not {each}")
        out = self._result(x, matrix.outputs, self.activation_dtype)
        self._multiply("linear_by_head", x, matrix, out)
        return out

    def latent_attention(
        self, queries: Tensor, turned: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        return self.chosen_attention(queries, turned, None, heads, cache, batch)

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, rotations: Tensor, top: int, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        if k.shape[1] > _MAX_HEAD:
            raise StartupError(f"the CPU kernels take an index_head_dim of up to {_MAX_HEAD}, not {k.shape[1]}")
        turned, chosen = self._result(q, q.shape[1], self.activation_dtype), self._result(q, top, torch.int32)
        layout = (batch.positions, batch.slots, batch.query_starts, batch.page_starts, batch.pages)
        self.call_native("choose_keys", q, k, weights, rotations, *layout, cache, turned, chosen)
        return chosen

    def chosen_attention(
        self, queries: Tensor, turned: Tensor, chosen: Tensor | None, heads: Heads, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        out = self._result(queries, queries.shape[1], self.activation_dtype)
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages, chosen)
        self.call_native("latent_attention", queries, turned, *layout, cache, heads.queries, heads.scale, out)
        return out

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._result(hidden, hidden.shape[1], self.activation_dtype)
        self.call_native("layer_norm", hidden, weight, bias, eps, out)
        return out

    def gelu(self, product: Tensor) -> Tensor:
        out = self._result(product, product.shape[1], self.activation_dtype)
        self.call_native("gelu", product, out)
        return out

    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        out = self._result(batch.outputs, len(POOLING_OUTPUTS) * x.shape[1], torch.float32)
        self.call_native("pool", x, batch.query_starts, out)
        return out

    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool:
        return self.new_coded_experts(cells, width, inner, None, SILU, biased=False)

    def new_biased_experts(self, cells: int, width: int, inner: int, gate: GatedActivation) -> ExpertPool:
        return self.new_coded_experts(cells, width, inner, None, gate, biased=True)

    def new_coded_experts(
        self,
        cells: int,
        width: int,
        inner: int,
        codings: tuple[QuantFormat, QuantFormat] | None,
        gate: GatedActivation,
        biased: bool,
    ) -> ExpertPool:
        _check_widths(width, inner)
        pool = ExpertPool(torch.empty(0, dtype=self.dtype), width, inner, gate, biased, codings)
        return replace(pool, data=HugePageArena().tensor((cells, sum(_cell_parts(pool))), self.dtype))

    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        width, inner, codings = pool.width, pool.inner, pool.codings or (None, None)
        parts = zip(pool.data[cell].split(_cell_parts(pool)), pool.row_sizes(), strict=False)
        first, second = (part.view(-1, line * _PANEL) for part, line in parts)
        self.fill(Matrix(first, None, 2 * inner, width, True, codings[0]), gate_up)
        self.fill(Matrix(second, None, width, inner, False, codings[1]), down)

    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        *_, first, second = pool.data[cell].split(_cell_parts(pool))
        first[:], second[: pool.width] = _in_panel_order(gate_up), down

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        if logits.shape[1] > _MAX_EXPERTS:
            raise StartupError(f"the CPU kernels take up to {_MAX_EXPERTS} experts in a layer, not {logits.shape[1]}")
        ids, weights = (self._result(logits, routing.top_k, dtype) for dtype in (torch.int32, torch.float32))
        rule = (routing.sigmoid, routing.groups, routing.top_groups, routing.best_alone)
        self.call_native("route", logits, bias, *rule, routing.normalize, routing.scale, ids, weights)
        return ids, weights

    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        slots = self._result(ids, ids.shape[1], torch.int32)
        self.call_native("place", ids, real, copies, counts, *share, slots)
        return slots

    def experts(
        self, x: Tensor, slots: Tensor, pool: ExpertPool, cells: Tensor, first: int, out: Tensor | None = None
    ) -> Tensor:
        return self.adapted_experts(x, slots, pool, cells, first, out, None)

    def adapted_experts(
        self,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        cells: Tensor,
        first: int,
        out: Tensor | None,
        updates: MoELoraBatch | None,
    ) -> Tensor:
        top_k = slots.shape[1]
        inner = self._result(slots, top_k * self.padded_width(pool.inner), self.activation_dtype)
        out = self._result(slots, top_k * pool.width, self.activation_dtype) if out is None else out
        up, down = pool.codings or (None, None)
        rounded = self._for_rounded(slots, pool.inner, down, top_k) if down and down.quantizes_activations else inner
        shape = (pool.inner, pool.biased, *pool.gate, *quant_kernel_args(up), *quant_kernel_args(down))
        plain = (x, slots, cells, first, pool.data, *shape, self._factor(x, up), inner, rounded, out)
        if updates:
            lifts = self._result(slots, top_k * 2 * pool.inner, torch.float32)
            sites = (*_spread(updates.gate_up), *_spread(updates.down))
            self.call_native("adapted_experts", *plain, *sites, updates.experts, lifts)
        else:
            self.call_native("experts", *plain)
        return out

    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        out = self._result(slots, results.shape[1] // slots.shape[1], torch.float32)
        self.call_native("combine", results, slots, weights, out)
        return out

    def new_block(self, size: int) -> Tensor:
        return new_tensor(size, self.dtype)

    def arrange_factor(self, factor: Tensor) -> Tensor:
        words: Tensor = factor.contiguous().view(torch.int32).unflatten(-2, (-1, PAD_MULTIPLE))
        return words.transpose(-1, -2).flatten(-3).view(self.dtype)

    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        self.call_native("add_updates", x, None, 0, *_spread(updates), False, out)

    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        self.call_native("add_updates", None, tokens, first, *_spread(updates), False, hidden)

    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor:
        product, out = self.linear(x, matrix), self._result(x, matrix.outputs // 2, self.activation_dtype)
        self.call_native("add_updates", x, None, 0, *_spread(updates), True, product)
        self.call_native("gate", product, True, *SILU, out)
        return out

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self.call_native("forbid", logits, rows, masks)

    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self.call_native("sample", logits, settings, keys, out)
        return out

    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        shape = (logits.shape[0], 1 + alternatives)
        logprobs, ids = torch.empty(shape, dtype=torch.float32), torch.empty(shape, dtype=torch.int32)
        self.call_native("score", logits, tokens, logprobs, ids)
        return logprobs, ids

    def call_native(self, name: str, *arguments: Tensor | float | None) -> None:
        """The arguments are the members of the operation's struct in csrc/, in order."""
        program = self._recording.program if self._recording else native.NativeProgram(self._library)
        program.add(name, self.dtype == torch.bfloat16, [self._argument(value) for value in arguments])
        if not self._recording:
            self._pool.run(program)

    def _multiply(self, name: str, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        factor = self._factor(x, matrix.coding, matrix.order, matrix.gains)
        self.call_native(name, factor, matrix.data, *quant_kernel_args(matrix.coding), matrix.bias, matrix.inputs, out)

    def _factor(
        self, x: Tensor, coding: QuantFormat | None, order: Tensor | None = None, gains: Tensor | None = None
    ) -> Tensor:
        """An activation as a product of that coding takes it."""
        if not (coding and coding.quantizes_activations):
            return x
        self.call_native(
            "round_rows", x, coding.activation_group_size, order, gains, out := self._for_rounded(x, x.shape[1], coding)
        )
        return out

    def _for_rounded(self, like: Tensor, inputs: int, coding: QuantFormat, pieces: int = 1) -> Tensor:
        size = (
            inputs
            // coding.activation_group_size
            * (coding.activation_group_size + 8)
            // self.activation_dtype.itemsize
        )  # as in csrc/rounded.h
        return self._result(like, pieces * size, self.activation_dtype)

    def _argument(self, value: Tensor | float | None) -> native.NativeArgument:
        if not isinstance(value, Tensor):
            return native.NativeArgument(number=value or 0)
        live = self._recording.row_count_address(value) if self._recording else None
        rows, cols, *_ = *value.shape, 1
        return native.NativeArgument(value.data_ptr(), live, rows, cols, value.stride(0))

    @staticmethod
    def padded_width(width: int) -> int:
        """Rows are padded to whole panels, and to an odd count of them: a stride that is a large
        power of two would put all of a tile's rows in one cache set."""
        return (math.ceil(width / _PANEL) | 1) * _PANEL

    def _result(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        padded = self.padded_width(width)
        if self._recording:
            return self._recording.new_tensor(like, padded, dtype)[:, :width]
        return torch.empty(len(like), padded, dtype=dtype)[:, :width]
