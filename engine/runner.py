"""The model and its KV pool on a device: launches one step."""

import functools
import math
from array import array
from collections.abc import Callable

import numpy as np
import torch

from shoal.configs.engine import EngineConfig, StartupError
from shoal.engine import sampler
from shoal.engine.processors import Rows
from shoal.engine.request import Request, SamplingParams
from shoal.engine.sequence import Sequence
from shoal.engine.step import Chunk, Result, Step, build_step
from shoal.kernels.backend import Backend, Replay, Room
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.replay import run_eagerly
from shoal.models.card import ModelCard
from shoal.models.loader import load_model

# Turns on all that takes memory or needs compiling.
_COSTLIEST = SamplingParams(logprobs=20, top_k=2, top_p=0.5, repetition_penalty=2, presence_penalty=1)


class Runner:
    def __init__(self, config: EngineConfig, card: ModelCard, ops: Backend) -> None:
        self._ops, self._vocab_size, self._eager = ops, card.vocab_size, config.enforce_eager
        table = math.ceil(card.context / ops.page_size)
        self.capacity = Capacity(config.max_num_batched_tokens or ops.step_rows, config.max_num_seqs, table)
        self._model, self.model_hash = load_model(card, ops)
        self._in_flight = torch.zeros(self.capacity.sequences, dtype=torch.int32, device=ops.device)
        page_bytes = sum(ops.new_cache(1, heads).nbytes for heads in self._model.cache_layout)
        pool = _pool_bytes(config.kv_cache_memory_bytes, ops.kv_room(self._rehearse), table * page_bytes)
        self.pages = pool // page_bytes
        self._forward = self._with_pool(self.pages)

    def launch(self, step: Step) -> Callable[[], Result]:
        """Queues the step on the device, and gives a way to wait for its result."""
        return self._launch(self._forward, step)

    def _launch(self, forward: Replay, step: Step) -> Callable[[], Result]:
        logits = forward(step.batch)[:, : self._vocab_size]
        row, scores = len(step.sampling), []
        for chunk in step.scoring:
            following = self._ops.upload(np.asarray(chunk.seq.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]))
            alternatives = [chunk.seq.request.sampling.prompt_logprobs or 0] * len(chunk.scored)
            scores.append(sampler.score(self._ops, logits[row : row + len(chunk.scored)], following, alternatives))
            row += len(chunk.scored)
        tokens = sampler.sample(logits[: len(step.sampling)], Rows(step.sampling, self._ops, self._in_flight))
        return lambda: Result(tokens(), [wait() for wait in scores])

    def _with_pool(self, pages: int) -> Replay:
        ops, model, in_flight = self._ops, self._model, self._in_flight
        caches = [ops.new_cache(pages, heads) for heads in model.cache_layout]

        def forward(batch: Batch[torch.Tensor]) -> torch.Tensor:
            logits: torch.Tensor = model(ops.feed(batch.tokens, in_flight), batch, caches)
            return logits

        return functools.partial(run_eagerly, ops, forward) if self._eager else ops.capture(forward, self.capacity)

    def _rehearse(self) -> object:
        """Runs the largest step, a scored prompt and a long decode on a pool of one page, so that every
        kernel is compiled. Returns what holds their memory."""
        forward, capacity, context = self._with_pool(1), self.capacity, len(self._model.rotations)

        def chunk(rows: int, length: int, scored: int = 0) -> Chunk:
            seq = Sequence(Request("", [0] * length, _COSTLIEST), context)
            seq.pages = array("i", [0] * capacity.table)
            return Chunk(seq, range(length - rows, length), stored=0, scored=range(scored), samples=True)

        count = min(capacity.rows, capacity.sequences)
        heights = [min(context, (capacity.rows + i) // count) for i in range(count)]
        for chunks in ([chunk(rows, rows) for rows in heights], [chunk(2, 2, scored=1)], [chunk(1, context)]):
            self._launch(forward, build_step(chunks, self._ops.page_size))()
        return forward


def _pool_bytes(wanted: int | None, room: Room, one_context: int) -> int:
    """The pool holds at least one whole context, so every request that is accepted can finish."""
    if wanted is not None and wanted < one_context:
        raise StartupError(
            f"too little memory: one full context needs a KV pool of {one_context:,} bytes, not {wanted:,}; "
            "raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    size = wanted or max(room.usual, one_context)
    if size > room.most:
        flag = "--kv-cache-memory-bytes" if wanted else "--max-model-len"
        raise StartupError(
            f"too little memory: the KV pool needs {size >> 20} MiB and {max(room.most, 0) >> 20} MiB are free; "
            f"lower {flag}"
        )
    return size
