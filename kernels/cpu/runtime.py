"""The CPU backend's threads, memory and calls into the native library.

An operation either runs at once or, while a forward pass is being captured, is added to a recording. A step is then one
native call, with the GIL released. A thread that waits long for another's task does that task itself, which saves 6 to
7% of a step when the gateway and the client share two cores. Threads stay on their NUMA node, and are the first to
touch the weights that they will read.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.cpu import host, native
from shoal.kernels.cpu.memory import HugePageArena, release_memory
from shoal.kernels.cpu.recording import RecordedForward
from shoal.kernels.interface.device import ForwardFn, ReplayFn
from shoal.kernels.interface.shapes import Heads

PANEL_WIDTH = 32  # outputs in one panel of a packed weight; repeated from csrc/

_Self = TypeVar("_Self", bound="CpuRuntime")


class CpuRuntime(Backend):
    """The base of `CpuBackend`, which runs native calls for it and for the CPU's collectives and long-context ops."""

    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, isa: str = "auto", threads: int | None = None) -> None:
        supported = native.supported_isas()
        if isa not in ("auto", *supported):
            raise StartupError(f"this CPU cannot run --cpu-isa {isa}; it runs: {', '.join(supported)}")
        self.isa = supported[0] if isa == "auto" else isa
        self.dtype = dtype
        self._library = native.load_library(self.isa)
        self.activation_dtype = dtype if self._library.multiplies_bf16() else torch.float32
        self._topology = host.read_cpu_topology()
        self._requested_threads = threads
        self._pool = native.NativeThreadPool(self._library, self._topology.thread_affinities(0, 1, threads))
        self._weights = HugePageArena()
        self._recording: RecordedForward | None = None  # set only while a pass is being recorded

    @property
    def num_threads(self) -> int:
        return len(self._pool.affinities)

    def assign_host_cores(self, index: int, count: int) -> str | None:
        affinities = self._topology.thread_affinities(index, count, self._requested_threads)
        if affinities != self._pool.affinities:
            self._pool = native.NativeThreadPool(self._library, affinities)
        threads = count * (self._requested_threads or 1)
        cores = self._topology.num_usable_cores
        if threads > cores:
            return f"{threads} compute threads share {cores} cores, and will slow each other"
        return None

    def twin(self: _Self) -> _Self:
        twin = copy.copy(self)
        twin._pool = native.NativeThreadPool(self._library, self._pool.affinities)
        twin._weights = HugePageArena()
        return twin

    def progress(self) -> float:
        return self._pool.progress()

    def free_memory(self) -> int:
        return host.free_memory()

    def new_zeros(self, *shape: int) -> Tensor:
        return HugePageArena().tensor(shape, self.dtype)

    def prefault(self, zeros: Tensor) -> None:
        """Touches the pages at start-up. On a virtual machine, first writes can take a sixth of a prompt's time."""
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
        """Records the operations that `work` calls, without running them. Returns a function that runs them all."""
        recording = recording or RecordedForward(native.NativeProgram(self._library))
        self._recording = recording
        try:
            result = work()
        finally:
            self._recording = None

        # The program holds raw addresses, so `work` must stay alive, and with it the tensors that it refers to.
        def run(_keep_alive: object = work) -> Tensor:
            self._pool.run(recording.program)
            return result

        return run

    def call_native(self, name: str, *arguments: Tensor | float | None) -> None:
        """Runs or records the operation `name`. The arguments are the members of its struct in csrc/, in order."""
        program = self._recording.program if self._recording else native.NativeProgram(self._library)
        program.add(name, self.dtype == torch.bfloat16, [self._to_native(value) for value in arguments])
        if not self._recording:
            self._pool.run(program)

    def call_attention(
        self,
        name: str,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
        *extra_args: Tensor | int,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """Calls `Attention` in csrc/, or an operation that derives from it and also takes `extra_args`."""
        out = self._new_result(queries, queries.shape[1], self.activation_dtype)
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages)
        options = (
            heads.size,
            heads.kv_quant_id,
            heads.scale,
            heads.soft_cap,
            heads.window,
            heads.chunked,
            heads.causal,
        )
        self.call_native(name, queries, *layout, cache, *options, sinks, lookahead, out, *extra_args)
        return out

    @staticmethod
    def padded_width(width: int) -> int:
        """Returns the stride for rows of `width` numbers, which is an odd number of whole panels.

        A stride that is a large power of two would put all of a tile's rows in one set of the processor's cache.
        """
        return (math.ceil(width / PANEL_WIDTH) | 1) * PANEL_WIDTH

    def _new_result(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Allocates an operation's output [len(like), width], with padded rows."""
        padded = self.padded_width(width)
        if self._recording:
            return self._recording.new_tensor(like, padded, dtype)[:, :width]
        return torch.empty(len(like), padded, dtype=dtype)[:, :width]

    def _to_native(self, value: Tensor | float | None) -> native.NativeArgument:
        """Describes a tensor of one or two dimensions, or a number. None stands for zero and for an absent tensor."""
        if not isinstance(value, Tensor):
            return native.NativeArgument(number=value or 0)
        row_count_address = self._recording.row_count_address(value) if self._recording else None
        shape = value.shape
        columns = shape[1] if len(shape) > 1 else 1
        return native.NativeArgument(value.data_ptr(), row_count_address, shape[0], columns, value.stride(0))
