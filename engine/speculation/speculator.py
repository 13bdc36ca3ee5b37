"""Adds guesses to a step that has been scheduled, from the rows and pages that it has left.

A guess is the sequence as it would be after some tokens, and is sampled for as any sequence is: with its penalties,
its grammar and that position's noise. What it yields counts only if the sequence then becomes just that.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from shoal.configs.engine import EngineConfig
from shoal.engine.annex import Places
from shoal.engine.cache import PageCache
from shoal.engine.request import Drafts
from shoal.engine.runner import Runner
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.drafter import Drafter, Guess
from shoal.engine.speculation.ngram import NgramDrafter
from shoal.engine.speculation.pacing import Costs, Odds
from shoal.engine.step import Chunk, Step


@dataclass(eq=False)
class _Record:
    """A sequence's."""

    odds: Odds
    position: int = 0  # of its latest guesses. Those that were not run are judged too, by the tokens that came
    guesses: list[Guess] = field(default_factory=list)


@dataclass(eq=False)
class _Draft:
    record: _Record
    tips: list[Sequence]  # the sequence, and then its guesses
    chance: float = 1.0  # that all are right


class Speculator:
    def __init__(self, drafter: Drafter | None, most: int, adapts: bool, costs: Costs, apart: bool) -> None:
        """With `apart`, each guess is a chunk of its own, so that a step has one row for each and can be a graph."""
        self.drafter, self.accepted = drafter, 0
        self._most, self._adapts, self._costs, self._apart = most, adapts, costs, apart
        self._runs = self._tokens = 0
        self._odds, self._records = Odds(), WeakKeyDictionary[Sequence, _Record]()

    @property
    def drafts(self) -> Drafts:
        return Drafts(self._runs, self._tokens, self.accepted)

    def note_step(self, step: Step, seconds: float) -> None:
        if self.drafter and step.batch.tokens:
            self._costs.note_step(len(step.batch.tokens), len(step.batch.outputs), seconds)

    def lengthen(self, cache: PageCache, chunks: list[Chunk], room: int) -> list[Chunk]:
        if not self.drafter:
            return chunks
        if foreign := cache.take_foreign():
            self.drafter.wipe(foreign)
        for chunk in chunks:
            chunk.seq.drafting = False
        decoding = [chunk.seq for chunk in chunks if chunk.samples and len(chunk.positions) == 1]
        # An operator's processor may keep state, and must not see what never was.
        seqs = [seq for seq in decoding if seq.tokens_made and not seq.processors] if room else []
        guesses = self._draft(self.drafter, cache, seqs, len(decoding), room) if seqs else {}
        longer = []
        for chunk in chunks:
            longer += self._with(cache, chunk, guesses[chunk.seq], len(chunks)) if guesses.get(chunk.seq) else [chunk]
        return longer

    def _draft(
        self, drafter: Drafter, cache: PageCache, seqs: list[Sequence], rows: int, room: int
    ) -> dict[Sequence, list[Sequence]]:
        """A token for all at a time, for as long as that pays."""
        drafts = going = [_Draft(self._judged(seq), [seq]) for seq in seqs]
        spare, expected, spent = rows, float(rows), 0.0
        for _ in range(self._most):
            rate = expected / (self._costs.seconds(rows) + spent)
            price, call = self._costs.price(rows, rate), drafter.share * self._costs.seconds(len(going))
            if self._adapts:
                gains = {own: own.chance * (own.record.odds.overall if call else 0.95) - price for own in going}
                going = [own for own in going if gains[own] > 0]
                if sum(gains[own] for own in going) <= drafter.share * self._costs.seconds(len(going)) * rate:
                    break
            for own in going:  # but for one whose last token is on the device, that is for the next step
                own.tips[0].drafting = bool(call) or own.tips[0].drafting
            if not (going := [own for own in going if not (call and own.tips[0].in_flight)][:room]):
                break
            spent += call
            found, going = zip(going, drafter.guess([own.tips[-1] for own in going]), strict=True), []
            for own, guess in ((own, guess) for own, guess in found if guess):
                own.record.guesses.append(guess)
                own.chance *= own.record.odds.by_level[guess.confidence]
                if self._adapts and own.chance <= self._costs.price(rows, rate):
                    continue
                own.tips[0].drafting = True
                tip = None if own.tips[0].in_flight else own.tips[-1].guessed(guess.token)
                if tip and cache.reserve_ahead(tip, spare):
                    own.tips.append(tip)
                    going.append(own)
                    rows, room, expected = rows + 1, room - 1, expected + own.chance
        return {own.tips[0]: own.tips[1:] for own in drafts}

    def _judged(self, seq: Sequence) -> _Record:
        record = self._records.get(seq) or self._records.setdefault(seq, _Record(self._odds.copy()))
        if not record.guesses:
            record.odds.recover()
        for guess, token in zip(record.guesses, seq.tokens[record.position :], strict=False):
            record.odds.note(guess.confidence, right := guess.token == token, 1 / 12)
            self._odds.note(guess.confidence, right, 1 / 128)
            if not right:
                break
        record.position, record.guesses = len(seq.tokens), []
        return record

    def _with(self, cache: PageCache, chunk: Chunk, guesses: list[Sequence], spare: int) -> list[Chunk]:
        seq, first = chunk.seq, chunk.positions[0]
        places = cache.advance_ahead(seq, chunk.annex, len(guesses), spare)
        self._runs, self._tokens, guesses = self._runs + bool(seq.ahead), self._tokens + seq.ahead, guesses[: seq.ahead]
        if not self._apart:
            return [replace(chunk, positions=range(first, first + 1 + seq.ahead), annex=places, guesses=tuple(guesses))]
        chunks, (slots, table) = [], map(list, places or ((), ()))
        for nth, tip in enumerate((seq, *guesses)):
            own = places and Places(slots[nth : nth + 1], table[: (first + nth) // cache.page_size + 1])
            chunks.append(replace(chunk, seq=tip, positions=range(first + nth, first + nth + 1), annex=own))
        return chunks


def new_speculator(config: EngineConfig, runner: Runner) -> Speculator:
    drafter: Drafter | None = runner.drafter or (NgramDrafter() if config.speculative else None)
    spec, shard = runner.card.spec, runner.model.shard
    costs = Costs(head_share=spec.width * len(shard.vocab) / shard.active_weights)
    if runner.least_step_seconds:  # or a replica that joins a busy fleet would take rows for dear
        costs.note_step(1, 1, runner.least_step_seconds)
    apart = runner.ops.asynchronous and not spec.recurrent
    return Speculator(drafter, config.num_speculative_tokens, config.speculative_length == "adaptive", costs, apart)
