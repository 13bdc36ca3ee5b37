"""A request's progress inside one engine."""

import copy
import time
from array import array
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from shoal.engine.gallery import Sight
from shoal.engine.guide import Guide
from shoal.engine.request import NOT_FINITE, FinishReason, Output, Request, Score, Start

if TYPE_CHECKING:
    from shoal.engine.blend import Blend

Processor = Callable[[list[int], list[int], Any], Any]  # edits a row of logits, given the prompt and the output

_NO_POSITIONS = range(0)


@dataclass(eq=False)
class Claim:
    """What can be had from outside the engine, for sequences that begin with the same tokens."""

    offloads: bool  # what they compute is stored too, and can be had again after preemption
    pages: int = 0  # leading ones that are worth bringing
    settled: bool = True  # until then, another thread is finding that out


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Sequence:
    """A request in an engine. Every step reads many fields of every running one, which slots make much faster."""

    request: Request
    context: InitVar[int]
    whole: bool = False  # as `DecoderSpec.whole`

    tokens: "array[int]" = field(init=False)
    length: int = field(init=False)  # of `tokens`, and of those that launched steps will deliver
    limit: int = field(init=False)  # the length at which it ends
    second: int = field(init=False)  # the position where the second text of a pair begins
    prompt_scores: list[Score] = field(default_factory=list)
    _awaited: int = 0  # tokens that launched steps will deliver
    _awaited_row: int = 0  # where the newest of them is among its step's samples
    _held: bool = False  # it is to get a token that no step can name before then

    adapter_slot: int | None = field(init=False)  # None while it waits for its adapter
    claim: Claim | None = None
    loading: bool = False  # it waits for pages that are being brought
    guide: Guide | None = None
    sight: Sight | None = None
    listed_from: int = field(init=False)  # the position of its first row that attends to a list of pages
    processors: list[tuple[str, Processor]] = field(default_factory=list)
    void: bool = False  # its row was launched, and its mask was then not ready in time
    refusal: str | None = None  # why it ends, in place of its next token
    origin: "Sequence | None" = None  # of a guess: the sequence as it is
    drafting: bool = False  # it is to be guessed for, which takes all its tokens on the host

    # The scheduler's and the cache's:
    computed: int = 0  # tokens whose rows have been scheduled, or need not be
    ahead: int = 0  # rows after those, of guesses, in a step that is under way
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    shared: int = 0  # this many leading pages are in the prefix index, and so are read-only
    keys: list[bytes] = field(default_factory=list)  # of the full pages, as far as they have been needed
    annex: dict[int, int] = field(default_factory=dict)  # its pages there, by the position where each ends
    offered: int = 0  # those up to this position have been offered to the index
    fork: int = 0  # where its tokens left the cached ones
    sealed: int = 0  # where it has a state that must not change, though it ends no page
    notes: dict[int, int] = field(default_factory=dict)
    blend: "Blend | None" = None
    arrival_step: int = 0
    rank: tuple[int, int] = field(init=False)
    rows_run: int = 0
    scored: int = field(init=False)  # the prompt is scored, or about to be, up to this token
    scored_until: int = field(init=False)  # the last token that is to be scored; 0 if none is
    exact: bool = True  # its KV follows from its tokens and the current weights, so others may share it

    _arrived: float = field(default_factory=time.monotonic)
    _queue_seconds: float | None = None
    _started: bool = False

    def __post_init__(self, context: int) -> None:
        request = self.request
        self.tokens = array("i", request.prompt + request.output)
        self.length = len(self.tokens)
        wanted = 0 if request.pooling else request.sampling.max_tokens
        self.limit = context if wanted is None else min(context, len(request.prompt) + wanted)
        self.second = (request.pooling and request.pooling.second) or context
        self.adapter_slot = None if request.adapter else -1
        self.listed_from = context
        self.rank = (request.priority, 0)
        self.scored = request.sampling.scored_from
        self.scored_until = 0 if request.sampling.prompt_logprobs is None else len(request.prompt) - 1

    @property
    def in_flight(self) -> bool:
        return bool(self._awaited)

    @property
    def tokens_made(self) -> int:
        """In this engine."""
        return self.length - len(self.request.prompt) - len(self.request.output)

    @property
    def blocked(self) -> bool:
        """It waits for something that no step of its own will bring."""
        if self.adapter_slot is None or (self.claim and not self.pages and not self.claim.settled):
            return True
        return self.guide is not None and self.guide.busy

    @property
    def filling(self) -> bool:
        """It has its room, and waits for what others are bringing for its next rows. So it keeps its rank."""
        if self.loading or (self.blend and (self.blend.probing or any(part.loading for part in self.blend.parts))):
            return True
        return self.sight is not None and self.sight.busy

    @property
    def parts(self) -> "list[Sequence]":
        """Sequences that hold pages on its behalf."""
        return [*self.blend.parts] if self.blend else []

    @property
    def kv_is_whole(self) -> bool:
        """Its own pages have all that it has computed, so it could go on from them alone."""
        return not self.blend

    @property
    def unsought(self) -> int:
        """Leading tokens that a store may have, though nobody has looked: those of one that was preempted."""
        return len(self.tokens) if self.rows_run else 0

    @property
    def needs_last_token(self) -> bool:
        """Its next token cannot be sampled until the host has seen the one that is still on the device."""
        return bool(self._awaited and (self.guide or self.processors))

    @property
    def ready(self) -> bool:
        """Whether it can take rows now. Whatever a sequence may wait for belongs in this test."""
        if self.computed >= self.length or self._held or (self._awaited and self.length >= self.limit):
            return False
        return not (self.filling or self.blocked)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed. Its row must run even if its KV is cached."""
        return self.scored if self.scored < self.scored_until else self.length - 1

    def score_until(self, stop: int) -> range:
        """Takes the positions before `stop` whose logits are to score the next prompt token."""
        if self.scored >= self.scored_until:
            return _NO_POSITIONS
        positions = range(self.scored, min(stop, self.scored_until))
        self.scored += len(positions)
        return positions

    def has_inputs(self, stop: int) -> bool:
        """For its next rows, up to there. If not, it is `filling` until they have come."""
        if self.blend:
            return self.blend.covers(self.computed)
        return not self.sight or self.sight.covers(range(self.computed, stop))

    def drop_inputs(self) -> None:
        """They are made again if it needs them."""
        if self.sight:
            self.sight.close()

    def next_to_run(self) -> "Sequence":
        return (self.blend and self.blend.next_part()) or self

    def reach(self, rows: int, logits: int) -> int:
        """Where its next chunk may end, within a step's budgets. A listed row costs as one with logits does."""
        stop = self.blend.reach(self.computed, rows) if self.blend else self.computed + rows
        if stop > self.length:
            stop = self.length
        if stop - self.computed <= logits and self.scored >= self.scored_until:  # enough even if each row costs one
            return stop
        return min(stop, min(self.first_needed, max(self.computed, self.listed_from)) + logits)

    def rows_until(self, stop: int) -> range | list[int]:
        return self.blend.between(self.computed, stop) if self.blend else range(self.computed, stop)

    def span(self, start: int, stop: int | None = None) -> "array[int]":
        """Tokens as a batch holds them: one that is still on the device appears as its code."""
        tokens = self.tokens[start:stop]
        if self._awaited and (stop is None or stop > len(self.tokens)):
            tokens.append(-1 - self._awaited_row)
        return tokens

    def guessed(self, token: int) -> "Sequence | None":
        """The sequence as it would be after that token, to be sampled for as any other. None if it would end there,
        or may not go that way."""
        if self.length + 1 >= self.limit or token in self.request.sampling.stop_token_ids:
            return None
        guess = copy.copy(self)
        guess.origin = self.origin or self
        guess.tokens = self.tokens + array("i", [token])
        guess.length += 1
        guess.guide = self.guide and self.guide.after(token)
        return guess if guess.guide or not self.guide else None

    def has_become(self, guess: "Sequence") -> bool:
        """If so, what was sampled for that is its own next token. Its earlier guesses must have been asked about."""
        return len(self.tokens) == len(guess.tokens) and self.tokens[-1] == guess.tokens[-1] and not self.blocked

    def expect(self, row: int | None) -> None:
        """The step that was just launched samples this sequence's next token, as its `row`-th. With None,
        the sequence waits until that token is accepted."""
        if row is None or self.void or self.drafting or (self.guide and self.guide.slow):
            self._held = True
        else:
            self._awaited += 1
            self._awaited_row = row
            self.length += 1

    def advance(self, stop: int) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrived
        if self.computed < len(self.tokens):  # the row of a token that is still on the device does not count
            self.rows_run += len(self.rows_until(min(stop, len(self.tokens))))
        self.computed = stop

    def forget_scores(self) -> None:
        """Of a prompt that is to be scored again, unless they have been sent."""
        if not self._started:
            self.prompt_scores, self.scored = [], self.request.sampling.scored_from

    def rewind(self) -> None:
        """In place of `accept`, if it is void."""
        self.void = self._held = False
        self.computed, self.ahead = min(self.computed, self.length - 1), 0

    def accept(self, token: int, score: Score | None) -> Output:
        """Takes what was sampled after the last token."""
        self._held = False
        if self._awaited:
            self._awaited -= 1
            self.length -= 1
        request = self.request
        if token < 0 and self.processors:
            self.refusal = self.refusal or "the logits processors left no token to choose"
        refusal = self.refusal or (self.guide and self.guide.error)
        if refusal:
            return Output(request.id, None, finish="error", error=refusal, refused=True)
        if token < 0:
            return Output(request.id, None, finish="error", error=NOT_FINITE)
        start = None
        if not self._started:
            self._started = True
            start = Start(max(0, len(self.tokens) - self.rows_run), self._queue_seconds or 0.0, self.prompt_scores)
        if len(self.tokens) >= self.limit:  # the prompt was only to be scored or pooled
            return Output(request.id, None, finish="stop" if request.pooling else "length", start=start)
        self.tokens.append(token)
        self.length += 1
        finish: FinishReason | None = None
        if token in request.sampling.stop_token_ids:
            finish = "stop"
        elif len(self.tokens) >= self.limit:
            finish = "length"
        elif self.guide:
            self.guide.advance(token)
        return Output(request.id, token, score, finish, start)
