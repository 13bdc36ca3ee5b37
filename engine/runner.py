"""The model and its KV pool on a device: runs one step."""

import math

from shoal.configs.engine import POOL_SHARE, EngineConfig, StartupError
from shoal.engine import sampler
from shoal.engine.request import Score
from shoal.engine.step import Step
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.models.card import ModelCard
from shoal.models.loader import load_model


class Runner:
    def __init__(self, config: EngineConfig, card: ModelCard, ops: Backend) -> None:
        self.ops = ops
        self._vocab_size = card.vocab_size
        model, self.model_hash = load_model(card, ops)
        page_bytes = sum(ops.new_cache(1, heads).nbytes for heads in model.cache_layout)
        table = math.ceil(card.context / ops.page_size)
        self.pages = _pool_pages(config.kv_cache_memory_bytes, ops.free_memory(), page_bytes, table)
        caches = [ops.new_cache(self.pages, heads) for heads in model.cache_layout]

        rows, seqs = config.max_num_batched_tokens, config.max_num_seqs
        capacity = Batch(rows, rows, rows, seqs + 1, seqs + 1, pages=seqs * table, outputs=seqs)
        self._forward = ops.capture(lambda batch: model(batch, caches), capacity)

    def run(self, step: Step) -> list[tuple[int, Score | None]]:
        """A token for each of `step.sampling`. Prompt scores go straight to their sequences."""
        logits = self._forward(step.batch)[:, : self._vocab_size]
        row = len(step.sampling)
        for chunk in step.scoring:
            seq, count = chunk.seq, len(chunk.scored)
            following = seq.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]
            alternatives = [seq.request.sampling.prompt_logprobs or 0] * count
            seq.prompt_scores += sampler.score(self.ops, logits[row : row + count], following, alternatives)
            row += count
        return sampler.sample(self.ops, logits[: len(step.sampling)], step.sampling) if step.sampling else []


def _pool_pages(wanted: int | None, free: int, page_bytes: int, context_pages: int) -> int:
    """The pool holds at least one whole context, so every request that is accepted can finish."""
    least = context_pages * page_bytes
    if wanted is not None and wanted < least:
        raise StartupError(
            f"too little memory: one full context needs a KV pool of {least:,} bytes, not {wanted:,}; "
            "raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    size = wanted or max(free // POOL_SHARE, least)
    if size > free:
        flag = "--kv-cache-memory-bytes" if wanted else "--max-model-len"
        raise StartupError(
            f"too little memory: the KV pool needs {size >> 20} MiB and {free >> 20} MiB are free; lower {flag}"
        )
    return size // page_bytes
