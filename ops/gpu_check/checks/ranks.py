"""The checks of two ranks that share one GPU and talk over NCCL, with no Ray. They check results, and not speed."""

import contextlib
import multiprocessing
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import read_parallel_layout
from shoal.engine.request import Request
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext
from shoal.ops.gpu_check.checks.families import SMALL_ENGINE_GIB, decoder_case
from shoal.ops.gpu_check.checks.rank_process import run_rank
from shoal.ops.gpu_check.comparison import check_same_bits, check_values
from shoal.ops.gpu_check.engines import GenerateFn, OutputsByRequest, collect_outputs

_LAYOUTS: dict[str, dict[str, Any]] = {
    "tensor-parallel": {"tensor_parallel_size": 2},
    "two stages": {"pipeline_parallel_size": 2},
    "data-parallel with spread experts": {"data_parallel_size": 2, "enable_expert_parallel": True},
}
_NCCL_GIB = 1.0  # for a rank's communicators


def rank_checks() -> Iterator[GpuCheck]:
    """Yields a check for each parallel layout."""
    for name, layout in _LAYOUTS.items():
        yield GpuCheck(f"two ranks, {name}", partial(_check_layout, layout), 75, 2 * (SMALL_ENGINE_GIB + _NCCL_GIB))


def _check_layout(layout: dict[str, Any], context: GpuCheckContext) -> str:
    case = replace(decoder_case("qwen3_moe", context), settings=layout)
    distances = []
    for dtype in case.dtypes:
        with _start_ranks(case.config(context.device, dtype), context.folder / f"store-{dtype}") as generate:
            outputs = generate(case.requests)
            distances.append(check_values(case.requests, outputs, case.oracle, dtype, case.tolerance))
            check_same_bits(generate, case.requests, outputs)
    return f"from transformers, {' and '.join(distances)}; the same bits"


@contextlib.contextmanager
def _start_ranks(config: EngineConfig, store: Path) -> Iterator[GenerateFn]:
    """Starts the ranks, and yields a function that runs requests on them."""
    context = multiprocessing.get_context("spawn")
    layout = read_parallel_layout(config)
    secret = secrets.token_bytes(32)
    connections = []
    with contextlib.ExitStack() as stack:
        for rank in range(layout.world_size):
            parent_end, child_end = context.Pipe()
            process = context.Process(target=run_rank, args=(config, rank, store, secret, child_end))
            process.start()
            child_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            connections.append(parent_end)
        yield partial(
            _generate,
            connections,
            [connection for rank, connection in enumerate(connections) if layout.is_leader(rank)],
        )


def _generate(
    connections: list[Connection], leaders: list[Connection], requests: Sequence[Request]
) -> OutputsByRequest:
    """Deals the requests to the engines' leader ranks in turn, and returns the outputs once all have finished."""
    for index, leader in enumerate(leaders):
        leader.send(list(requests[index :: len(leaders)]))
    outputs: OutputsByRequest = defaultdict(list)
    while sum(generated[-1].finish_reason is not None for generated in outputs.values()) < len(requests):
        ready = wait(connections)
        for rank, connection in enumerate(connections):
            if connection in ready:
                try:
                    collect_outputs(outputs, connection.recv())
                except (EOFError, OSError):
                    raise RuntimeError(f"rank {rank} has ended") from None
    return outputs
