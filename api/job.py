"""One call's choices, as the engine's outputs turn into text."""

import itertools
from dataclasses import dataclass, field
from typing import TypedDict

from shoal.api.errors import ApiError
from shoal.api.schemas import GenerationBody
from shoal.api.text import TextStream
from shoal.api.vocabulary import Vocabulary
from shoal.engine.request import Output, Request, Score, Start


@dataclass
class Prompt:
    """Shared by its `n` choices."""

    tokens: list[int]
    echo: str = ""  # the prompt as text, if the reply is to begin with it
    offsets: list[int] = field(default_factory=list)  # of each token in `echo`
    scores: list[Score] | None = None  # None until the first choice has started; empty unless asked for
    scored_from: int = 0  # the token before the first of those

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
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token in the whole text


class Choice:
    def __init__(self, index: int, prompt: Prompt, request: Request, body: GenerationBody, words: Vocabulary) -> None:
        self.index, self.prompt, self.request = index, prompt, request
        self.start: Start | None = None
        self.generated = 0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or the requested stop token
        self.versions: list[Span] = []
        self.rids: set[str] = set()  # that a trainer may abort it by
        self._body, self._words, self._scores_prompt = body, words, index % body.n == 0
        self._text = TextStream(body.stop, body.include_stop_str_in_output)
        self.delta = Delta(first=True)

    def feed(self, output: Output) -> None:
        """A stop string can finish the choice before the engine does; the caller then aborts its request."""
        if output.error:
            raise ApiError(output.error, 500)
        body, delta, token = self._body, self.delta, output.token
        if output.start and not self.start:
            self.start = output.start
        if self._scores_prompt and self.prompt.scores is None and (output.start or output.finish):
            self.prompt.scores = output.start.prompt_scores if output.start else []
        if not self.versions or (token is not None and output.version != self.versions[-1]["version"]):
            self.versions.append(Span(version=output.version, start=self.generated, end=self.generated))
        data = b""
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
            if not hidden and (not ends or body.include_stop_str_in_output):
                data = self._words.bytes_of(token)
        delta.text += self._text.feed(data, may_stop=self.generated > body.min_tokens, last=bool(output.finish))
        self.finish_reason = "stop" if self._text.stopped_by else output.finish
        self.stop_reason = self._text.stopped_by or self.stop_reason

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
        # One that starts ahead of its prompt's first choice waits for the scores that it must repeat.
        return [self._moved.pop(key) for key, choice in list(self._moved.items()) if choice.prompt.scores is not None]
