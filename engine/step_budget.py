"""How much work one step may still take, and how much of it a chunk uses.

A step has two budgets. The first is of tokens. The model's *attention breakeven* is the position at which a token's
attention costs as much as its matrix products. A prompt's token counts as one up to there, and beyond it in proportion
to its position, so a step at the end of a long context takes no longer than one at the breakeven. The second is of rows
of logits. Each chunk takes at least one, and a token that attends sparsely costs as much as a row of logits.
"""

import math

from shoal.engine.sequence import Sequence
from shoal.engine.step import Chunk
from shoal.engine.step_cost import MIN_CHUNK_TOKENS


class StepBudget:
    """The tokens and rows of logits that are left in the step being scheduled."""

    __slots__ = ("_attention_breakeven", "num_logits", "num_tokens")

    def __init__(self, num_tokens: int, num_logits: int, breakeven_position: int) -> None:
        self.num_tokens = num_tokens
        self.num_logits = num_logits
        self._attention_breakeven = breakeven_position

    @property
    def num_spare_samples(self) -> int:
        """The number of further tokens that would fit, each with its row of logits."""
        return min(self.num_tokens, self.num_logits)

    def plan_chunk(self, seq: Sequence, max_chunk_tokens: int | None) -> tuple[int | None, float]:
        """Returns where the sequence's next chunk ends, and how many tokens each of its tokens counts as.

        The end is None if the sequence's next tokens cannot be split and are too many for what is left.
        """
        num_tokens = self.num_tokens
        if seq.needs_single_chunk:
            return (self._chunk_end(seq, num_tokens) if seq.num_tokens <= num_tokens else None), 1.0
        stop = self._chunk_end(seq, min(num_tokens, max_chunk_tokens) if max_chunk_tokens else num_tokens)
        weight = 1.0
        if stop > self._attention_breakeven and stop - seq.num_computed_tokens > 1:
            weight = stop / self._attention_breakeven
            num_affordable = max(MIN_CHUNK_TOKENS, math.ceil(num_tokens / weight))
            stop = min(stop, self._chunk_end(seq, num_affordable))
        span = seq.span_cut_by(stop)
        return self._chunk_end_at_span(seq, span) if span else stop, weight

    def spend(self, chunk: Chunk, stop: int, weight: float) -> None:
        """Deducts a chunk, given the end and the weight that `plan_chunk` returned for it."""
        if weight == 1.0:
            self.num_tokens -= len(chunk.positions)
        else:
            self.num_tokens -= min(self.num_tokens, math.ceil(weight * len(chunk.positions)))
        num_logits = len(chunk.prompt_logprob_positions) + chunk.samples_token or 1
        sparse_start = chunk.seq.inputs.sparse_start
        if stop > sparse_start:
            num_logits = max(num_logits, stop - max(chunk.positions[0], sparse_start))
        self.num_logits -= num_logits

    def _chunk_end_at_span(self, seq: Sequence, span: range) -> int | None:
        """Returns where a chunk ends that would have cut a bidirectional span: before it, or else after it.

        It ends within the span only for lack of rows of logits. The rest then runs too; see `stop_at_span_end`.
        """
        start = seq.num_computed_tokens
        if start < span.start:
            return span.start
        return self._chunk_end(seq, span.stop - start) if span.stop - start <= self.num_tokens else None

    def _chunk_end(self, seq: Sequence, num_tokens: int) -> int:
        """Returns where a chunk of at most `num_tokens` tokens ends, within the rows of logits that are left."""
        start = seq.num_computed_tokens
        stop = seq.prefill_plan.position_after(start, num_tokens) if seq.prefill_plan else start + num_tokens
        if stop > seq.num_tokens:
            stop = seq.num_tokens
        logprobs = seq.prompt_logprobs
        if stop - start <= self.num_logits and logprobs.position >= logprobs.end:
            return stop  # it fits even if every token costs a row
        first_costly_position = min(seq.first_logits_position, max(start, seq.inputs.sparse_start))
        return min(stop, first_costly_position + self.num_logits)
