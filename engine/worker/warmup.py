"""The steps that a rank runs at start-up, on a pool of one page, so that every kernel is compiled and the memory
that steps take is known."""

import math
from array import array
from dataclasses import dataclass

from shoal.engine.cache.hybrid import HybridSlots
from shoal.engine.request import Request, SamplingParams
from shoal.engine.sequence import Sequence
from shoal.engine.step import BlendProbe, Chunk, Step, build_step
from shoal.kernels.batch import BlendSources, Capacity
from shoal.models.config import ModelConfig

# Turns on all that takes memory or needs compiling.
_COSTLIEST = SamplingParams(logprobs=20, top_k=2, top_p=0.5, repetition_penalty=2, presence_penalty=1)


@dataclass(frozen=True)
class Warmup:
    model_config: ModelConfig
    capacity: Capacity
    page_size: int

    def steps(self) -> list[Step]:
        """The largest and its halves, which may each take other tiles, then a scored prompt and a long decode."""
        context, longest = self.model_config.max_model_len, self._longest
        most_rows = self.capacity.rows
        steps = [self._crowd(most_rows >> halvings) for halvings in range(most_rows.bit_length())]
        scored = self._chunk(2, 2, scored=0 if self.model_config.spec.pooler else 1)
        steps += [[scored], [self._chunk(1, context)]]
        if self.model_config.spec.recurrent:  # a long chunk has kernels of its own, from a state and from none
            steps += [[self._chunk(longest, longest + before)] for before in (0, 1)]
        return [build_step(chunks, self.page_size) for chunks in steps]

    def blend_probe_steps(self) -> list[Step]:
        if not self.model_config.long_context.blend:
            return []
        first, chunk = array("i", [0]) * self._longest, self._chunk(self._longest, self._longest)
        return [
            Step(
                build_step([chunk], self.page_size).batch,
                [],
                [],
                blend_probe=BlendProbe(BlendSources(first, first), _ignore),
            )
        ]

    def smallest_step(self) -> Step:
        return build_step([self._chunk(1, 2)], self.page_size)

    def draft_batches(self) -> list[list[Sequence]]:
        """For a drafter to guess for: a long sequence, a short one, and the most that a step takes."""
        return [[self._chunk(1, n).seq for n in own] for own in ([max(2, self._longest)], [2], [2] * self._most)]

    @property
    def _most(self) -> int:
        return min(self.capacity.rows, self.capacity.sequences)

    @property
    def _longest(self) -> int:
        return min(self.capacity.rows, self.model_config.max_model_len - 1)

    def _crowd(self, rows: int) -> list[Chunk]:
        """Spreads the rows over as many prompts as a step takes."""
        count = min(rows, self.capacity.sequences)
        heights = [min(self.model_config.max_model_len, (rows + i) // count) for i in range(count)]
        return [self._chunk(height, height) for height in heights]

    def _chunk(self, rows: int, length: int, scored: int = 0) -> Chunk:
        seq = Sequence(Request("", [0] * length, _COSTLIEST), self.model_config.max_model_len)
        seq.pages = array("i", [0] * self.capacity.table)
        annex = HybridSlots([-1] * (rows - 1) + [0], seq.pages[: math.ceil(length / self.page_size)])
        return Chunk(seq, range(length - rows, length), 0, range(scored), samples_token=True, hybrid_slots=annex)


def _ignore(_: list[float]) -> None:
    pass
