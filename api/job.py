"""One call's choices, as the engine's outputs turn into text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypedDict

import msgspec

from shoal.api.dialects.reader import CallPart, Expectation, Reader, add_calls
from shoal.api.errors import ApiError
from shoal.api.schemas import GenerationBody
from shoal.api.scores import PackedScores, pack
from shoal.api.stops import SpecialStopFinder, special_stops
from shoal.api.text import TextStream
from shoal.api.vocabulary import Vocabulary
from shoal.engine.request import Image, Output, Request, Score, Start

_LOOSE_SCORES = 8  # a choice that holds more packs them


@dataclass
class Prompt:
    """Shared by its `n` choices."""

    tokens: list[int]
    echo: str = ""  # the prompt as text, if the reply is to begin with it
    offsets: Sequence[int] = ()  # of each token in `echo`
    scores: Sequence[Score] | None = None  # None until the first choice has started; empty unless asked for
    scored_from: int = 0  # the token before the first of those
    expected: Expectation | None = None  # of its replies, if they are more than content
    begun: int = 0  # of its choices
    second: int | None = None  # as in `Pooling`
    images: tuple[Image, ...] = ()

    def scores_from(self, start: int) -> Iterator[Score | None]:
        """One for each token from there on; but None for the first of all, and for all after an early abort."""
        unscored = self.scored_from + 1 - start
        known = (self.scores or ())[max(0, -unscored) :]
        scores = itertools.chain(itertools.repeat(None, unscored), known, itertools.repeat(None))
        return itertools.islice(scores, max(0, len(self.tokens) - start))


class Span(TypedDict):
    """Output tokens that one version of the weights made."""

    version: str
    start: int
    end: int


class Delta(msgspec.Struct):
    """What a choice has gained since it was last sent. A stream makes one for each token, so it is a `Struct`."""

    first: bool
    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = msgspec.field(default_factory=list)
    tokens: list[int] = msgspec.field(default_factory=list)
    scores: list[Score] | PackedScores = msgspec.field(default_factory=list)
    offsets: list[int] = msgspec.field(default_factory=list)  # of each scored token in the whole text
    aside: set[int] = msgspec.field(default_factory=set)  # places in `scores` of reasoning and of what is not shown


class Choice:
    def __init__(self, index: int, prompt: Prompt, request: Request, body: GenerationBody, words: Vocabulary) -> None:
        self.index, self.prompt, self.request = index, prompt, request
        self.nth = index % body.n
        self.start: Start | None = None
        self.generated = self.reasoned = 0  # tokens
        self.vector = b""
        self.reader = prompt.expected and Reader(prompt.expected)
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or the requested stop token
        self.rids: set[str] = set()  # that a trainer may abort it by
        self.counted = 0  # of its tokens, those that the metrics have seen
        self.counted_at = 0.0  # when they last did
        self._delta: Delta | None = Delta(first=True)
        self._body = body
        self._min_tokens = body.min_tokens
        self._bytes_of = words.bytes_of
        self._hidden = words.special if body.skip_special_tokens else frozenset()
        stops = body.stop
        keep_stop = body.include_stop_str_in_output
        self._text = TextStream(stops, keep_stop)
        self._special = special_stops(words, tuple(stops)) if stops else None
        self._stops = SpecialStopFinder(self._special, stops, keep_stop) if self._special else self._text
        self._version: str | None = None  # of the weights that made its last token
        self._version_starts: list[tuple[str, int]] = []

    def feed(self, output: Output) -> None:
        """Takes the engine's next output for this choice.

        A stop string can finish the choice before the engine does; the caller then aborts its request.
        """
        if output.error:
            raise ApiError(output.error, 400 if output.refused else 500)
        if output.start or output.finish:
            self._note_prompt(output)
        token = output.token
        if output.version != self._version and (token is not None or self._version is None):
            self._version = output.version
            self._version_starts.append((output.version, self.generated))

        delta = self.delta
        data = b""
        if token is not None:
            self.generated += 1
            delta.tokens.append(token)
            if output.score:
                if len(delta.scores) == _LOOSE_SCORES:
                    delta.scores = PackedScores(map(pack, delta.scores))
                delta.scores.append(output.score)
                delta.offsets.append(len(self.prompt.echo) + self._text.length)
            if output.finish == "stop" and token in self._body.stop_token_ids:
                self.stop_reason = token
            if self._shows(token, output.finish == "stop"):
                data = self._bytes_of(token)

        last = output.finish is not None
        text = self._text.decode(data, last)
        reasoned = self.reasoned
        reader = self.reader
        may_stop = self.generated > self._min_tokens
        special = self._special
        stop_token = None  # the text of this token, if it is special and is a stop string by itself
        stand_in = ""  # for this token, if it does not go through the reader
        if special and token in special.stand_ins:
            stop_token = special.exact.get(token) if may_stop else None
            last = last or bool(stop_token)
            if not data and (stop_token or not (reader and reader.is_reasoning)):
                stand_in = special.stand_ins[token]
            if stand_in and not stop_token and self._has_content():  # the reader may hold text that comes before it
                text += stand_in
                stand_in = ""
        if reader:
            was_reasoning = reader.is_reasoning
            said = reader.feed(text, last)
            self.reasoned += token is not None and (was_reasoning or reader.is_reasoning)
            text = said.content
            last = last or bool(said.calls)
            if special:
                said.reasoning = special.dropped(said.reasoning)
                for part in said.calls:
                    part.arguments = special.dropped(part.arguments)
            delta.reasoning += said.reasoning
            add_calls(delta.calls, said.calls)
        if output.score and (not data or self.reasoned > reasoned):
            delta.aside.add(len(delta.scores) - 1)
        stops = self._stops
        delta.text += stops.push(text + stand_in, may_stop=may_stop, last=last)

        stopped_by = stops.stopped_by or stop_token
        self.finish_reason = "stop" if stopped_by or (reader and reader.finished) else output.finish
        self.stop_reason = stopped_by or self.stop_reason

    def _has_content(self) -> bool:
        return isinstance(self._stops, SpecialStopFinder) and self._stops.has_text

    def _note_prompt(self, output: Output) -> None:
        """Keeps what a first or last output says of the prompt."""
        self.start = self.start or output.start
        self.vector = output.vector
        if self.nth == 0 and self.prompt.scores is None:
            self.prompt.scores = output.start.prompt_scores if output.start else []

    def _shows(self, token: int, ends: bool) -> bool:
        """Whether the token's text belongs in the reply. It `ends` the choice if it is a stop token."""
        if ends and not self._body.include_stop_str_in_output:
            return False
        return token not in self._hidden or bool(self.prompt.expected and token in self.prompt.expected.shown)

    @property
    def delta(self) -> Delta:
        """What it has gained since `take`. A stream that waits holds none."""
        if self._delta is None:
            self._delta = Delta(False)
        return self._delta

    @property
    def versions(self) -> list[Span]:
        """Which version of the weights made which of its tokens."""
        ends = [*(start for _, start in self._version_starts[1:]), self.generated]
        spans = zip(self._version_starts, ends, strict=False)
        return [Span(version=version, start=start, end=end) for (version, start), end in spans]

    @property
    def outcome(self) -> str | None:
        """Its finish, as a chat reply names it."""
        return (
            "tool_calls" if self.finish_reason == "stop" and self.reader and self.reader.calls else self.finish_reason
        )

    def take(self) -> Delta:
        delta = self._delta or Delta(False)
        self._delta = None
        return delta


@dataclass(slots=True)
class Job:
    id: str
    model: str
    body: GenerationBody
    words: Vocabulary
    choices: dict[str, Choice] = field(default_factory=dict)  # by request id; each prompt's `n` are adjacent
    logprobs: int = 0  # that its prompts will get, with their alternatives
    feeds: int = 0  # how often it has taken outputs
    _held: set[Choice] = field(default_factory=set)  # they have news, and wait for an earlier choice to begin

    def requests(self) -> list[Request]:
        return [choice.request for choice in self.choices.values()]

    def feed(self, outputs: list[Output]) -> list[Choice]:
        """Returns the choices that have news. Outputs that were under way when a choice stopped are dropped."""
        self.feeds += 1
        moved: dict[Choice, None] = {}
        for output in outputs:
            choice = self.choices[output.id]
            if not choice.finish_reason:
                choice.feed(output)
                moved[choice] = None
        return self._in_order(moved) if len(self.choices) > 1 else [*moved]

    def _in_order(self, moved: Iterable[Choice]) -> list[Choice]:
        """Holds choices back so that those of a prompt begin in order. The first has the scores that all repeat, and
        OpenAI's client counts on it."""
        self._held.update(moved)
        ready = []
        for choice in sorted(self._held, key=attrgetter("index")):
            if choice.nth <= choice.prompt.begun:
                choice.prompt.begun = max(choice.prompt.begun, choice.nth + 1)
                ready.append(choice)
        self._held.difference_update(ready)
        return ready
