"""The CUDA backend in Triton's interpreter, with graphs that behave as CUDA's do.

A capture notes each kernel's launch and each torch operation, with the very tensors and numbers that they were given.
A replay repeats those and runs no other Python, so whatever a pass took from the host stays as it was at the capture.
"""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.runtime.launch import launch
from shoal.kernels.cuda.runtime.target import INTERPRETER
from shoal.kernels.cuda.runtime.tuning import FirstChoiceTuner
from tests.support.fakes.triton_interpreter import emulate_tensor_cores

_NEEDS_THE_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
_UNWRITTEN = {"empty", "empty_like", "new_empty", "empty_strided"}


def _spoil(tensor):
    """Memory from a graph's pool holds whatever an earlier graph left there."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else 100)


def _repeat(operation, arguments, options, results):
    for kept, fresh in zip(tree_leaves(results), tree_leaves(operation(*arguments, **options)), strict=True):
        if isinstance(kept, torch.Tensor) and kept is not fresh:
            kept.copy_(fresh)
        elif hasattr(fresh, "wait"):  # a collective
            fresh.wait()


class _FakeGraphCapture(TorchDispatchMode):
    def __init__(self, final):
        super().__init__()
        self.final = final
        self.nodes = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        assert name not in _NEEDS_THE_HOST, f"a graph cannot hold {name}"
        if name.startswith("index") and isinstance(arguments[1], list | tuple):
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "a mask needs the host"
        results = operation(*arguments, **options or {})
        if name in _UNWRITTEN:
            results.zero_()  # no kernel runs in a capture, and a torch operation may take its result for indices
            self.nodes.append(functools.partial(_spoil, results))
        elif not operation.is_view:
            self.nodes.append(functools.partial(_repeat, operation, arguments, options or {}, results))
        return results


def graph_launch_stats(runner):
    """Gives how many graphs were replayed, and the names of the kernels that were launched outside any."""
    return runner.backend.replays, runner.backend.launched_alone


class FakeGraphBackend(TritonBackend):
    """It takes the H200's tiles with no trial, so that a test of bits is a test of those."""

    default_max_num_batched_tokens = 128  # each of its graphs keeps all its tensors

    def __init__(self, dtype, target=INTERPRETER):
        super().__init__(dtype, "cpu", launch=self._launch_or_note, target=target, tuner=FirstChoiceTuner())
        emulate_tensor_cores()  # for a rank, whose process has read no conftest
        self.replays = 0
        self.launched_alone = set()  # the kernels that ran outside any graph
        self._capture = None

    def _launch_or_note(self, kernel, *arguments, **options):
        if self._capture:
            self._capture.nodes.append(functools.partial(launch, kernel, *arguments, **options))
        else:
            self.launched_alone.add(kernel.__name__)
            launch(kernel, *arguments, **options)

    def upload(self, values):
        assert not (self._capture and self._capture.final), "a graph would upload the same values at every replay"
        return super().upload(values)

    def new_recorder(self):
        def record(work):
            # The first stands for the pass that comes before a capture. Its kernels are left out, to save time.
            for final in (False, True):
                self._capture = _FakeGraphCapture(final)
                with self._capture:
                    result = work()
            nodes = self._capture.nodes
            self._capture = None

            def replay():
                self.replays += 1
                for node in nodes:
                    node()
                return result

            return replay

        return record
