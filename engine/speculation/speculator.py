"""Adds guesses to a step that has been scheduled, from the rows and pages that it has left.

A guess is the sequence as it would be after some tokens, and is sampled for as any sequence is: with its penalties,
its grammar and that position's noise. What it yields counts only if the sequence then becomes just that.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from shoal.configs.engine import EngineConfig
from shoal.engine.cache.hybrid import HybridSlots
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.request import SpeculationStats
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.cost_model import AcceptanceRates, StepCostModel
from shoal.engine.speculation.drafter import Drafter, DraftToken
from shoal.engine.speculation.ngram import NgramDrafter
from shoal.engine.step import Chunk, Step
from shoal.engine.worker.runner import ModelRunner


@dataclass(eq=False)
class _DraftHistory:
    """A sequence's."""

    odds: AcceptanceRates
    position: int = 0  # of its latest guesses. Those that were not run are judged too, by the tokens that came
    guesses: list[DraftToken] = field(default_factory=list)


@dataclass(eq=False)
class _DraftChain:
    record: _DraftHistory
    tips: list[Sequence]  # the sequence, and then its guesses
    chance: float = 1.0  # that all are right


class Speculator:
    def __init__(self, drafter: Drafter | None, most: int, adapts: bool, costs: StepCostModel, apart: bool) -> None:
        """With `apart`, each guess is a chunk of its own, so that a step has one row for each and can be a graph."""
        self.drafter, self.num_accepted_tokens = drafter, 0
        self._most, self._adapts, self._costs, self._apart = most, adapts, costs, apart
        self._runs = self._tokens = 0
        self._odds, self._records = AcceptanceRates(), WeakKeyDictionary[Sequence, _DraftHistory]()

    @property
    def stats(self) -> SpeculationStats:
        return SpeculationStats(self._runs, self._tokens, self.num_accepted_tokens)

    def record_step(self, step: Step, seconds: float) -> None:
        if self.drafter and step.batch.tokens:
            self._costs.record_step(len(step.batch.tokens), len(step.batch.outputs), seconds)

    def add_draft_tokens(self, cache: KVCacheManager, chunks: list[Chunk], room: int) -> list[Chunk]:
        if not self.drafter:
            return chunks
        if foreign := cache.pop_externally_written():
            self.drafter.invalidate_pages(foreign)
        for chunk in chunks:
            chunk.seq.is_drafting = False
        decoding = [chunk.seq for chunk in chunks if chunk.samples_token and len(chunk.positions) == 1]
        # An operator's processor may keep state, and must not see what never was.
        seqs = [seq for seq in decoding if seq.num_generated_tokens and not seq.logits_processors] if room else []
        guesses = self._draft(self.drafter, cache, seqs, len(decoding), room) if seqs else {}
        longer = []
        for chunk in chunks:
            longer += self._with(cache, chunk, guesses[chunk.seq], len(chunks)) if guesses.get(chunk.seq) else [chunk]
        return longer

    def _draft(
        self, drafter: Drafter, cache: KVCacheManager, seqs: list[Sequence], rows: int, room: int
    ) -> dict[Sequence, list[Sequence]]:
        """A token for all at a time, for as long as that pays."""
        drafts = going = [_DraftChain(self._judged(seq), [seq]) for seq in seqs]
        spare, expected, spent = rows, float(rows), 0.0
        for _ in range(self._most):
            rate = expected / (self._costs.step_seconds(rows) + spent)
            price, call = (
                self._costs.min_acceptance_rate(rows, rate),
                drafter.relative_cost * self._costs.step_seconds(len(going)),
            )
            if self._adapts:
                gains = {own: own.chance * (own.record.odds.overall if call else 0.95) - price for own in going}
                going = [own for own in going if gains[own] > 0]
                if (
                    sum(gains[own] for own in going)
                    <= drafter.relative_cost * self._costs.step_seconds(len(going)) * rate
                ):
                    break
            for own in going:  # but for one whose last token is on the device, that is for the next step
                own.tips[0].is_drafting = bool(call) or own.tips[0].is_drafting
            if not (going := [own for own in going if not (call and own.tips[0].has_token_in_flight)][:room]):
                break
            spent += call
            found, going = zip(going, drafter.propose([own.tips[-1] for own in going]), strict=True), []
            for own, guess in ((own, guess) for own, guess in found if guess):
                own.record.guesses.append(guess)
                own.chance *= own.record.odds.by_confidence[guess.confidence]
                if self._adapts and own.chance <= self._costs.min_acceptance_rate(rows, rate):
                    continue
                own.tips[0].is_drafting = True
                tip = None if own.tips[0].has_token_in_flight else own.tips[-1].with_draft_token(guess.token)
                if tip and cache.allocate_draft_page(tip, spare):
                    own.tips.append(tip)
                    going.append(own)
                    rows, room, expected = rows + 1, room - 1, expected + own.chance
        return {own.tips[0]: own.tips[1:] for own in drafts}

    def _judged(self, seq: Sequence) -> _DraftHistory:
        record = self._records.get(seq) or self._records.setdefault(seq, _DraftHistory(self._odds.copy()))
        if not record.guesses:
            record.odds.recover()
        for guess, token in zip(record.guesses, seq.tokens[record.position :], strict=False):
            record.odds.record(guess.confidence, right := guess.token == token, 1 / 12)
            self._odds.record(guess.confidence, right, 1 / 128)
            if not right:
                break
        record.position, record.guesses = len(seq.tokens), []
        return record

    def _with(self, cache: KVCacheManager, chunk: Chunk, guesses: list[Sequence], spare: int) -> list[Chunk]:
        seq, first = chunk.seq, chunk.positions[0]
        places = cache.allocate_draft_slots(seq, chunk.hybrid_slots, len(guesses), spare)
        self._runs, self._tokens, guesses = (
            self._runs + bool(seq.num_draft_tokens),
            self._tokens + seq.num_draft_tokens,
            guesses[: seq.num_draft_tokens],
        )
        if not self._apart:
            return [
                replace(
                    chunk,
                    positions=range(first, first + 1 + seq.num_draft_tokens),
                    hybrid_slots=places,
                    draft_seqs=tuple(guesses),
                )
            ]
        chunks, (slots, table) = [], map(list, places or ((), ()))
        for nth, tip in enumerate((seq, *guesses)):
            own = places and HybridSlots(slots[nth : nth + 1], table[: (first + nth) // cache.page_size + 1])
            chunks.append(replace(chunk, seq=tip, positions=range(first + nth, first + nth + 1), hybrid_slots=own))
        return chunks


def create_speculator(config: EngineConfig, runner: ModelRunner) -> Speculator:
    drafter: Drafter | None = runner.drafter or (NgramDrafter() if config.speculative else None)
    spec, shard = runner.model_config.spec, runner.model.shard
    costs = StepCostModel(head_share=spec.hidden_size * len(shard.vocab) / shard.num_active_params)
    if runner.min_step_seconds:  # or a replica that joins a busy fleet would take rows for dear
        costs.record_step(1, 1, runner.min_step_seconds)
    apart = runner.backend.asynchronous and not spec.recurrent
    return Speculator(drafter, config.num_speculative_tokens, config.speculative_length == "adaptive", costs, apart)
