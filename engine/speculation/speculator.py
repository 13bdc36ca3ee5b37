"""Adds draft tokens to a step that has been scheduled, out of the budget and the pages that are left.

A *draft sequence* is a copy of a sequence as it would be after some draft tokens. It is sampled for like any other,
with its penalties, its grammar and that position's noise. Its sample counts only if the real sequence then produces
exactly those tokens. A sequence keeps a page that was taken for draft tokens until it grows into it.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from shoal.configs.engine import EngineConfig
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.cache.pool import HybridSlots
from shoal.engine.request import SpeculationStats
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.cost_model import AcceptanceRates, StepCostModel
from shoal.engine.speculation.drafter import Drafter, DraftToken
from shoal.engine.speculation.ngram import NgramDrafter
from shoal.engine.step import Chunk, Step
from shoal.engine.worker.runner import ModelRunner

_FREE_DRAFTER_RATE = 0.95  # the acceptance rate assumed for a drafter that costs nothing, so that it is always asked


@dataclass(eq=False)
class _DraftHistory:
    """One sequence's acceptance rates, and its latest draft tokens."""

    rates: AcceptanceRates
    position: int = 0  # the position of the first of `draft_tokens`
    draft_tokens: list[DraftToken] = field(default_factory=list)  # with any that were not worth verifying


@dataclass(eq=False)
class _DraftChain:
    """The draft tokens that one sequence has gained so far in the step being built."""

    seq: Sequence
    history: _DraftHistory
    draft_seqs: list[Sequence] = field(default_factory=list)  # each has one more draft token than the one before
    probability: float = 1.0  # the chance that all the draft tokens are accepted

    @property
    def last_seq(self) -> Sequence:
        return self.draft_seqs[-1] if self.draft_seqs else self.seq


class Speculator:
    """Decides which sequences get draft tokens in each step, and how many. With no drafter it does nothing."""

    def __init__(
        self,
        drafter: Drafter | None,
        max_draft_tokens: int,
        is_adaptive: bool,
        costs: StepCostModel,
        separate_chunks: bool,
    ) -> None:
        """With `separate_chunks`, each draft token is a chunk, so the step looks like decode and can run as a graph."""
        self.drafter = drafter
        self.num_accepted_tokens = 0
        self._max_draft_tokens = max_draft_tokens
        self._is_adaptive = is_adaptive
        self._costs = costs
        self._separate_chunks = separate_chunks
        self._num_drafts = 0
        self._num_draft_tokens = 0
        self._rates = AcceptanceRates()  # over all sequences; a new one starts from these
        self._histories = WeakKeyDictionary[Sequence, _DraftHistory]()

    @property
    def stats(self) -> SpeculationStats:
        return SpeculationStats(self._num_drafts, self._num_draft_tokens, self.num_accepted_tokens)

    def record_step(self, step: Step, seconds: float) -> None:
        """Gives a finished step's time to the cost model."""
        if self.drafter and step.batch.tokens:
            self._costs.record_step(len(step.batch.tokens), len(step.batch.outputs), seconds)

    def add_draft_tokens(self, cache: KVCacheManager, chunks: list[Chunk], budget: int) -> list[Chunk]:
        """Returns a step's chunks with at most `budget` draft tokens added to those that decode."""
        if not self.drafter:
            return chunks
        if overwritten_pages := cache.pop_externally_written():
            self.drafter.invalidate_pages(overwritten_pages)
        for chunk in chunks:
            chunk.seq.draft.is_active = False
        if not budget:
            return chunks
        decoding = [chunk.seq for chunk in chunks if chunk.samples_token and len(chunk.positions) == 1]
        # A custom logits processor may keep state, so it must not see tokens that may be rejected.
        seqs = [seq for seq in decoding if seq.num_generated_tokens and not seq.constraints.logits_processors]
        if not seqs:
            return chunks
        drafts = self._draft(self.drafter, cache, seqs, len(decoding), budget)
        extended = []
        for chunk in chunks:
            if draft_seqs := drafts.get(chunk.seq):
                extended += self._extend_chunk(cache, chunk, draft_seqs, len(chunks))
            else:
                extended.append(chunk)
        return extended

    def _draft(
        self, drafter: Drafter, cache: KVCacheManager, seqs: list[Sequence], num_decoding: int, budget: int
    ) -> dict[Sequence, list[Sequence]]:
        """Drafts in rounds of one token for each sequence, for as long as that pays. Returns the draft sequences."""
        chains = [_DraftChain(seq, self._update_history(seq)) for seq in seqs]
        growing = chains
        num_tokens = num_decoding  # in the step, with the draft tokens so far
        expected_outputs = float(num_decoding)
        drafting_seconds = 0.0
        for _ in range(self._max_draft_tokens):
            tokens_per_second = expected_outputs / (self._costs.step_seconds(num_tokens) + drafting_seconds)
            round_seconds = drafter.relative_cost * self._costs.step_seconds(len(growing))
            if self._is_adaptive:
                growing = self._worth_a_round(drafter, growing, num_tokens, tokens_per_second)
            if round_seconds:  # a drafter that runs a model needs a sequence's last token, so some must wait a step
                for chain in growing:
                    chain.seq.draft.is_active = True
                growing = [chain for chain in growing if not chain.seq.has_token_in_flight]
            proposing = growing[:budget]
            if not proposing:
                break
            drafting_seconds += round_seconds
            draft_tokens = drafter.propose([chain.last_seq for chain in proposing])
            growing = []
            for chain, draft_token in zip(proposing, draft_tokens, strict=True):
                if not draft_token:
                    continue
                chain.history.draft_tokens.append(draft_token)
                chain.probability *= chain.history.rates.by_confidence[draft_token.confidence]
                if self._is_adaptive and chain.probability <= self._costs.min_acceptance_rate(
                    num_tokens, tokens_per_second
                ):
                    continue
                chain.seq.draft.is_active = True
                if chain.seq.has_token_in_flight:
                    continue
                draft_seq = chain.last_seq.with_draft_token(draft_token.token)
                if draft_seq and cache.allocate_draft_page(draft_seq, num_spare=num_decoding):
                    chain.draft_seqs.append(draft_seq)
                    growing.append(chain)
                    num_tokens += 1
                    budget -= 1
                    expected_outputs += chain.probability
        return {chain.seq: chain.draft_seqs for chain in chains}

    def _worth_a_round(
        self, drafter: Drafter, chains: list[_DraftChain], num_tokens: int, tokens_per_second: float
    ) -> list[_DraftChain]:
        """Returns the chains whose next token is expected to pay, or none if together they would not pay the call."""
        min_rate = self._costs.min_acceptance_rate(num_tokens, tokens_per_second)
        gains = {}
        for chain in chains:
            rate = chain.history.rates.overall if drafter.relative_cost else _FREE_DRAFTER_RATE
            gain = chain.probability * rate - min_rate
            if gain > 0:
                gains[chain] = gain
        cost_in_tokens = drafter.relative_cost * self._costs.step_seconds(len(gains)) * tokens_per_second
        return list(gains) if sum(gains.values()) > cost_in_tokens else []

    def _update_history(self, seq: Sequence) -> _DraftHistory:
        """Scores the sequence's latest draft tokens against the tokens that came, and returns its history."""
        history = self._histories.get(seq)
        if not history:
            history = self._histories[seq] = _DraftHistory(self._rates.copy())
        if not history.draft_tokens:
            history.rates.recover()
        for draft_token, token in zip(history.draft_tokens, seq.tokens[history.position :], strict=False):
            is_accepted = draft_token.token == token
            history.rates.record(draft_token.confidence, is_accepted, 1 / 12)
            self._rates.record(draft_token.confidence, is_accepted, 1 / 128)
            if not is_accepted:
                break
        history.position = len(seq.tokens)
        history.draft_tokens = []
        return history

    def _extend_chunk(
        self, cache: KVCacheManager, chunk: Chunk, draft_seqs: list[Sequence], num_spare: int
    ) -> list[Chunk]:
        """Returns the chunks that verify a decode chunk's draft tokens, as far as the cache has room for them."""
        seq = chunk.seq
        start = chunk.positions[0]
        hybrid = cache.allocate_draft_slots(seq, chunk.hybrid_slots, len(draft_seqs), num_spare)
        draft_seqs = draft_seqs[: seq.kv.num_draft_tokens]
        if draft_seqs:
            self._num_drafts += 1
            self._num_draft_tokens += len(draft_seqs)
        if not self._separate_chunks:
            positions = range(start, start + 1 + len(draft_seqs))
            return [replace(chunk, positions=positions, hybrid_slots=hybrid, draft_seqs=tuple(draft_seqs))]
        slots, page_table = map(list, hybrid or ((), ()))
        chunks = []
        for offset, chunk_seq in enumerate((seq, *draft_seqs)):
            position = start + offset
            token_slots = None
            if hybrid:
                token_slots = HybridSlots(slots[offset : offset + 1], page_table[: position // cache.page_size + 1])
            positions = range(position, position + 1)
            chunks.append(replace(chunk, seq=chunk_seq, positions=positions, hybrid_slots=token_slots))
        return chunks


def create_speculator(config: EngineConfig, runner: ModelRunner) -> Speculator:
    """Returns the speculator that the settings ask for. Without speculative decoding, it has no drafter."""
    drafter: Drafter | None = runner.drafter
    if not drafter and config.speculative:
        drafter = NgramDrafter()
    spec = runner.model_config.spec
    shard = runner.model.shard
    costs = StepCostModel(lm_head_share=spec.hidden_size * len(shard.vocab) / shard.num_active_params)
    if runner.min_step_seconds:  # a replica that joins a busy fleet sees no small step, and would overprice tokens
        costs.record_step(1, 1, runner.min_step_seconds)
    return Speculator(
        drafter,
        max_draft_tokens=config.num_speculative_tokens,
        is_adaptive=config.speculative_length == "adaptive",
        costs=costs,
        separate_chunks=runner.backend.asynchronous and not spec.recurrent,
    )
