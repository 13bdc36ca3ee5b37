"""Builds the dummy steps that a rank runs at start-up, on a pool of one page.

Running them compiles every kernel, and shows how much memory a step takes.
"""

import math
from array import array
from dataclasses import dataclass

from shoal.engine.cache.pool import HybridSlots
from shoal.engine.request import Request, SamplingParams
from shoal.engine.sequence import Sequence
from shoal.engine.step import BlendProbe, Chunk, Step, build_step
from shoal.kernels.batch import BlendSources, Capacity
from shoal.models.config import ModelConfig

# These settings turn on every part of sampling that takes memory or needs compiling.
_COSTLIEST_SAMPLING = SamplingParams(
    logprobs=20, logprob_token_ids=(0,), top_k=2, top_p=0.5, repetition_penalty=2, presence_penalty=1
)


@dataclass(frozen=True)
class Warmup:
    """Makes dummy steps and sequences for one model and one size of step."""

    model_config: ModelConfig
    capacity: Capacity
    page_size: int

    def steps(self) -> list[Step]:
        """Returns the largest step and its halvings, then a step with prompt logprobs and a decode at full context.

        The halvings are there because each size may use other kernel tiles.
        """
        max_model_len = self.model_config.max_model_len
        max_chunk_tokens = self._max_chunk_tokens
        max_num_tokens = self.capacity.rows
        steps = [self._prompt_chunks(max_num_tokens >> halvings) for halvings in range(max_num_tokens.bit_length())]
        scored = self._chunk(2, 2, num_prompt_logprobs=0 if self.model_config.spec.pooler else 1)
        steps += [[scored], [self._chunk(1, max_model_len)]]
        if self.model_config.spec.recurrent:  # a long chunk has kernels of its own, from a state and from none
            steps += [[self._chunk(max_chunk_tokens, max_chunk_tokens + before)] for before in (0, 1)]
        return [build_step(chunks, self.page_size) for chunks in steps]

    def blend_probe_steps(self) -> list[Step]:
        """Returns the largest Blend probe, or nothing without `--blend`."""
        if not self.model_config.long_context.blend:
            return []
        num_tokens = self._max_chunk_tokens
        zeros = array("i", [0]) * num_tokens
        batch = build_step([self._chunk(num_tokens, num_tokens)], self.page_size).batch
        return [Step(batch, [], [], blend_probe=BlendProbe(BlendSources(zeros, zeros), _ignore))]

    def smallest_step(self) -> Step:
        """Returns a step that decodes one token."""
        return build_step([self._chunk(1, 2)], self.page_size)

    def draft_batches(self) -> list[list[Sequence]]:
        """Returns batches for a drafter: one long sequence, one short one, and as many as a step takes."""
        batches = ([max(2, self._max_chunk_tokens)], [2], [2] * self._max_num_seqs)
        return [[self._chunk(1, length).seq for length in lengths] for lengths in batches]

    @property
    def _max_num_seqs(self) -> int:
        return min(self.capacity.rows, self.capacity.sequences)

    @property
    def _max_chunk_tokens(self) -> int:
        return min(self.capacity.rows, self.model_config.max_model_len - 1)

    def _prompt_chunks(self, num_tokens: int) -> list[Chunk]:
        """Spreads the tokens over as many prompts as a step takes."""
        num_seqs = min(num_tokens, self.capacity.sequences)
        lengths = [min(self.model_config.max_model_len, (num_tokens + i) // num_seqs) for i in range(num_seqs)]
        return [self._chunk(length, length) for length in lengths]

    def _chunk(self, num_tokens: int, length: int, num_prompt_logprobs: int = 0) -> Chunk:
        """Returns a chunk with the last `num_tokens` of a dummy sequence of that length, whose pages are all page 0."""
        seq = Sequence(Request("", [0] * length, _COSTLIEST_SAMPLING), self.model_config.max_model_len)
        seq.kv.pages = array("i", [0] * self.capacity.table)
        hybrid_slots = HybridSlots([-1] * (num_tokens - 1) + [0], seq.kv.pages[: math.ceil(length / self.page_size)])
        return Chunk(
            seq,
            range(length - num_tokens, length),
            0,
            range(num_prompt_logprobs),
            samples_token=True,
            hybrid_slots=hybrid_slots,
        )


def _ignore(_: list[float]) -> None:
    pass
