"""Hyper-connections as calls into csrc/residual/hyper_connections.h."""

import torch
from torch import Tensor

from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.interface.hyper_connections import HyperConnectionOps, HyperWeights


class CpuHyperConnectionOps(HyperConnectionOps):
    """Runs or records each operation on a CPU backend's threads."""

    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def repeat_streams(self, hidden: Tensor, num_streams: int) -> Tensor:
        streams = self._new_result(hidden, num_streams * hidden.shape[1])
        self._runtime.call_native("repeat_streams", hidden, streams)
        return streams

    def mean_of_streams(self, streams: Tensor, num_streams: int) -> Tensor:
        out = self._new_result(streams, streams.shape[1] // num_streams)
        self._runtime.call_native("mean_of_streams", streams, out)
        return out

    def read_streams(self, streams: Tensor, weights: HyperWeights) -> tuple[Tensor, Tensor | None]:
        x = self._new_result(streams, streams.shape[1] // weights.num_streams)
        gates = self._new_result(streams, weights.num_gates) if weights.num_gates else None
        tensors = (weights.matrix, weights.bias, weights.scale)
        options = (weights.norm_eps, weights.eps, weights.sinkhorn_iters)
        self._runtime.call_native("read_streams", streams, *tensors, *options, x, gates)
        return x, gates

    def write_streams(self, streams: Tensor, result: Tensor, gates: Tensor) -> None:
        self._runtime.call_native("write_streams", streams, result, gates)

    def _new_result(self, like: Tensor, width: int) -> Tensor:
        return self._runtime._new_result(like, width, torch.float32)
