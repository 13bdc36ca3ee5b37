"""One call's choices, as the engine's outputs turn into text."""

import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypedDict

from shoal.api.dialects.reader import CallPart, Expectation, Reader, add_calls
from shoal.api.errors import ApiError
from shoal.api.schemas import GenerationBody
from shoal.api.text import TextStream
from shoal.api.vocabulary import Vocabulary
from shoal.engine.request import Image, Output, Request, Score, Start


@dataclass
class Prompt:
    """Shared by its `n` choices."""

    tokens: list[int]
    echo: str = ""  # the prompt as text, if the reply is to begin with it
    offsets: list[int] = field(default_factory=list)  # of each token in `echo`
    scores: list[Score] | None = None  # None until the first choice has started; empty unless asked for
    scored_from: int = 0  # the token before the first of those
    expected: Expectation | None = None  # of its replies, if they are more than content
    begun: int = 0  # of its choices
    second: int | None = None  # as in `Pooling`
    images: tuple[Image, ...] = ()

    def scores_from(self, start: int) -> list[Score | None]:
        """One for each token from there on; but None for the first of all, and for all after an early abort."""
        known = [*itertools.repeat(None, self.scored_from + 1), *(self.scores or ())]
        return [*known, *itertools.repeat(None, len(self.tokens) - len(known))][start : len(self.tokens)]


class Span(TypedDict):
    """Output tokens that one version of the weights made."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class Delta:
    """What a choice has gained since it was last sent."""

    first: bool
    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token in the whole text
    aside: set[int] = field(default_factory=set)  # places in `tokens` of reasoning and of what is not shown


class Choice:
    def __init__(self, index: int, prompt: Prompt, request: Request, body: GenerationBody, words: Vocabulary) -> None:
        self.index, self.prompt, self.request = index, prompt, request
        self.start: Start | None = None
        self.generated = self.reasoned = 0  # tokens
        self.vector = b""
        self.reader = prompt.expected and Reader(prompt.expected)
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or the requested stop token
        self.versions: list[Span] = []
        self.rids: set[str] = set()  # that a trainer may abort it by
        self._body, self._words, self.nth = body, words, index % body.n
        self._text = TextStream(body.stop, body.include_stop_str_in_output)
        self.delta = Delta(first=True)

    def feed(self, output: Output) -> None:
        """A stop string can finish the choice before the engine does; the caller then aborts its request."""
        if output.error:
            raise ApiError(output.error, 400 if output.refused else 500)
        body, delta, token = self._body, self.delta, output.token
        if output.start and not self.start:
            self.start = output.start
        if self.nth == 0 and self.prompt.scores is None and (output.start or output.finish):
            self.prompt.scores = output.start.prompt_scores if output.start else []
        if not self.versions or (token is not None and output.version != self.versions[-1]["version"]):
            self.versions.append(Span(version=output.version, start=self.generated, end=self.generated))
        data, self.vector = b"", output.vector
        if token is not None:
            self.generated = self.versions[-1]["end"] = self.generated + 1
            delta.tokens.append(token)
            delta.offsets.append(len(self.prompt.echo) + self._text.length)
            if output.score:
                delta.scores.append(output.score)
            ends = output.finish == "stop"
            if ends and token in body.stop_token_ids:
                self.stop_reason = token
            hidden = body.skip_special_tokens and token in self._words.special
            hidden &= not (self.prompt.expected and token in self.prompt.expected.shown)
            if not hidden and (not ends or body.include_stop_str_in_output):
                data = self._words.bytes_of(token)
        text, reasoned = self._text.decode(data, last := bool(output.finish)), self.reasoned
        if reader := self.reader:
            reasoning, said = reader.is_reasoning, reader.feed(text, last)
            self.reasoned += token is not None and (reasoning or reader.is_reasoning)
            text, last = said.content, last or bool(said.calls)
            delta.reasoning += said.reasoning
            add_calls(delta.calls, said.calls)
        if token is not None and (not data or self.reasoned > reasoned):
            delta.aside.add(len(delta.tokens) - 1)
        delta.text += self._text.push(text, may_stop=self.generated > body.min_tokens, last=last)
        self.finish_reason = "stop" if self._text.stopped_by or (reader and reader.finished) else output.finish
        self.stop_reason = self._text.stopped_by or self.stop_reason

    @property
    def outcome(self) -> str | None:
        """Its finish, as a chat reply names it."""
        return (
            "tool_calls" if self.finish_reason == "stop" and self.reader and self.reader.calls else self.finish_reason
        )

    def take(self) -> Delta:
        delta, self.delta = self.delta, Delta(first=False)
        return delta


@dataclass
class Job:
    id: str
    model: str
    body: GenerationBody
    words: Vocabulary
    choices: dict[str, Choice] = field(default_factory=dict)  # by request id; each prompt's `n` are adjacent
    logprobs: int = 0  # that its prompts will get, with their alternatives
    _moved: dict[str, Choice] = field(default_factory=dict)

    def requests(self) -> list[Request]:
        return [choice.request for choice in self.choices.values()]

    def feed(self, outputs: list[Output]) -> list[Choice]:
        """Returns the choices that have news. Outputs that were under way when a choice stopped are dropped."""
        for output in outputs:
            choice = self.choices[output.id]
            if not choice.finish_reason:
                choice.feed(output)
                self._moved[output.id] = choice
        # A prompt's choices begin in order: the first has the scores that all repeat, and OpenAI's client counts on it.
        moved = []
        for choice in sorted(self._moved.values(), key=attrgetter("index")):
            if choice.nth <= choice.prompt.begun:
                choice.prompt.begun = max(choice.prompt.begun, choice.nth + 1)
                moved.append(self._moved.pop(choice.request.id))
        return moved
