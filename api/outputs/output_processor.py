"""One call's choices, as the engine's outputs turn into text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypedDict

import msgspec

from shoal.api.errors import ApiError
from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.outputs.packed_logprobs import PackedLogprobs, pack_logprob
from shoal.api.outputs.special_stops import SpecialStopFinder, find_special_stops
from shoal.api.parsers.streaming_parser import ParseOptions, StreamingParser, ToolCallDelta, merge_tool_call_deltas
from shoal.api.protocol.openai import GenerationBody
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.engine.request import Logprob, PrefillResult, PromptImage, Request, TokenOutput

_LOOSE_SCORES = 8  # a choice that holds more packs them


@dataclass
class TokenizedPrompt:
    """Shared by its `n` choices."""

    tokens: list[int]
    echo_text: str = ""  # the prompt as text, if the reply is to begin with it
    text_offsets: Sequence[int] = ()  # of each token in `echo`
    logprobs: Sequence[Logprob] | None = None  # None until the first choice has started; empty unless asked for
    logprobs_start: int = 0  # the token before the first of those
    parse_options: ParseOptions | None = None  # of its replies, if they are more than content
    num_started_choices: int = 0  # of its choices
    second_segment_start: int | None = None  # as in `Pooling`
    images: tuple[PromptImage, ...] = ()

    def iter_logprobs(self, start: int) -> Iterator[Logprob | None]:
        """One for each token from there on; but None for the first of all, and for all after an early abort."""
        unscored = self.logprobs_start + 1 - start
        known = (self.logprobs or ())[max(0, -unscored) :]
        scores = itertools.chain(itertools.repeat(None, unscored), known, itertools.repeat(None))
        return itertools.islice(scores, max(0, len(self.tokens) - start))


class WeightVersionSpan(TypedDict):
    """Output tokens that one version of the weights made."""

    version: str
    start: int
    end: int


class ChoiceDelta(msgspec.Struct):
    """What a choice has gained since it was last sent. A stream makes one for each token, so it is a `Struct`."""

    is_first: bool
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = msgspec.field(default_factory=list)
    tokens: list[int] = msgspec.field(default_factory=list)
    logprobs: list[Logprob] | PackedLogprobs = msgspec.field(default_factory=list)
    text_offsets: list[int] = msgspec.field(default_factory=list)  # of each scored token in the whole text
    non_content_indices: set[int] = msgspec.field(
        default_factory=set
    )  # places in `scores` of reasoning and of what is not shown


class ChoiceState:
    def __init__(
        self, index: int, prompt: TokenizedPrompt, request: Request, body: GenerationBody, words: Vocabulary
    ) -> None:
        self.index, self.prompt, self.request = index, prompt, request
        self.sample_index = index % body.n
        self.start_info: PrefillResult | None = None
        self.num_output_tokens = self.num_reasoning_tokens = 0  # tokens
        self.pooled_output = b""
        self.parser = prompt.parse_options and StreamingParser(prompt.parse_options)
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or the requested stop token
        self.rids: set[str] = set()  # that a trainer may abort it by
        self.num_recorded_tokens = 0  # of its tokens, those that the metrics have seen
        self.last_recorded_at = 0.0  # when they last did
        self._delta: ChoiceDelta | None = ChoiceDelta(is_first=True)
        self._body = body
        self._min_tokens = body.min_tokens
        self._bytes_of = words.token_bytes
        self._hidden = words.special_token_ids if body.skip_special_tokens else frozenset()
        stops = body.stop
        keep_stop = body.include_stop_str_in_output
        self._text = IncrementalDetokenizer(stops, keep_stop)
        self._special = find_special_stops(words, tuple(stops)) if stops else None
        self._stops = SpecialStopFinder(self._special, stops, keep_stop) if self._special else self._text
        self._version: str | None = None  # of the weights that made its last token
        self._version_starts: list[tuple[str, int]] = []

    def process_output(self, output: TokenOutput) -> None:
        """Takes the engine's next output for this choice.

        A stop string can finish the choice before the engine does; the caller then aborts its request.
        """
        if output.error:
            raise ApiError(output.error, 400 if output.is_client_error else 500)
        if output.prefill or output.finish_reason:
            self._note_prompt(output)
        token = output.token
        if output.weight_version != self._version and (token is not None or self._version is None):
            self._version = output.weight_version
            self._version_starts.append((output.weight_version, self.num_output_tokens))

        delta = self.delta
        data = b""
        if token is not None:
            self.num_output_tokens += 1
            delta.tokens.append(token)
            if output.logprob:
                if len(delta.logprobs) == _LOOSE_SCORES:
                    delta.logprobs = PackedLogprobs(map(pack_logprob, delta.logprobs))
                delta.logprobs.append(output.logprob)
                delta.text_offsets.append(len(self.prompt.echo_text) + self._text.length)
            if output.finish_reason == "stop" and token in self._body.stop_token_ids:
                self.stop_reason = token
            if self._shows(token, output.finish_reason == "stop"):
                data = self._bytes_of(token)

        last = output.finish_reason is not None
        text = self._text.decode(data, last)
        reasoned = self.num_reasoning_tokens
        reader = self.parser
        may_stop = self.num_output_tokens > self._min_tokens
        special = self._special
        stop_token = None  # the text of this token, if it is special and is a stop string by itself
        stand_in = ""  # for this token, if it does not go through the reader
        if special and token in special.placeholders:
            stop_token = special.stop_strings_by_token.get(token) if may_stop else None
            last = last or bool(stop_token)
            if not data and (stop_token or not (reader and reader.is_reasoning)):
                stand_in = special.placeholders[token]
            if stand_in and not stop_token and self._has_content():  # the reader may hold text that comes before it
                text += stand_in
                stand_in = ""
        if reader:
            was_reasoning = reader.is_reasoning
            said = reader.feed(text, last)
            self.num_reasoning_tokens += token is not None and (was_reasoning or reader.is_reasoning)
            text = said.content
            last = last or bool(said.tool_calls)
            if special:
                said.reasoning = special.remove_placeholders(said.reasoning)
                for part in said.tool_calls:
                    part.arguments = special.remove_placeholders(part.arguments)
            delta.reasoning += said.reasoning
            merge_tool_call_deltas(delta.tool_calls, said.tool_calls)
        if output.logprob and (not data or self.num_reasoning_tokens > reasoned):
            delta.non_content_indices.add(len(delta.logprobs) - 1)
        stops = self._stops
        delta.text += stops.push(text + stand_in, may_stop=may_stop, last=last)

        stopped_by = stops.stopped_by or stop_token
        self.finish_reason = "stop" if stopped_by or (reader and reader.is_finished) else output.finish_reason
        self.stop_reason = stopped_by or self.stop_reason

    def _has_content(self) -> bool:
        return isinstance(self._stops, SpecialStopFinder) and self._stops.has_text

    def _note_prompt(self, output: TokenOutput) -> None:
        """Keeps what a first or last output says of the prompt."""
        self.start_info = self.start_info or output.prefill
        self.pooled_output = output.pooled
        if self.sample_index == 0 and self.prompt.logprobs is None:
            self.prompt.logprobs = output.prefill.prompt_logprobs if output.prefill else []

    def _shows(self, token: int, ends: bool) -> bool:
        """Whether the token's text belongs in the reply. It `ends` the choice if it is a stop token."""
        if ends and not self._body.include_stop_str_in_output:
            return False
        return token not in self._hidden or bool(
            self.prompt.parse_options and token in self.prompt.parse_options.visible_special_token_ids
        )

    @property
    def delta(self) -> ChoiceDelta:
        """What it has gained since `take`. A stream that waits holds none."""
        if self._delta is None:
            self._delta = ChoiceDelta(False)
        return self._delta

    @property
    def weight_versions(self) -> list[WeightVersionSpan]:
        """Which version of the weights made which of its tokens."""
        ends = [*(start for _, start in self._version_starts[1:]), self.num_output_tokens]
        spans = zip(self._version_starts, ends, strict=False)
        return [WeightVersionSpan(version=version, start=start, end=end) for (version, start), end in spans]

    @property
    def chat_finish_reason(self) -> str | None:
        """Its finish, as a chat reply names it."""
        return (
            "tool_calls"
            if self.finish_reason == "stop" and self.parser and self.parser.num_tool_calls
            else self.finish_reason
        )

    def take_delta(self) -> ChoiceDelta:
        delta = self._delta or ChoiceDelta(False)
        self._delta = None
        return delta


@dataclass(slots=True)
class OutputProcessor:
    id: str
    model_name: str
    body: GenerationBody
    vocabulary: Vocabulary
    choices: dict[str, ChoiceState] = field(default_factory=dict)  # by request id; each prompt's `n` are adjacent
    num_prompt_logprobs: int = 0  # that its prompts will get, with their alternatives
    num_output_batches: int = 0  # how often it has taken outputs
    _held: set[ChoiceState] = field(default_factory=set)  # they have news, and wait for an earlier choice to begin

    def requests(self) -> list[Request]:
        return [choice.request for choice in self.choices.values()]

    def process_outputs(self, outputs: list[TokenOutput]) -> list[ChoiceState]:
        """Returns the choices that have news. Outputs that were under way when a choice stopped are dropped."""
        self.num_output_batches += 1
        moved: dict[ChoiceState, None] = {}
        for output in outputs:
            choice = self.choices[output.id]
            if not choice.finish_reason:
                choice.process_output(output)
                moved[choice] = None
        return self._in_order(moved) if len(self.choices) > 1 else [*moved]

    def _in_order(self, moved: Iterable[ChoiceState]) -> list[ChoiceState]:
        """Holds choices back so that those of a prompt begin in order. The first has the scores that all repeat, and
        OpenAI's client counts on it."""
        self._held.update(moved)
        ready = []
        for choice in sorted(self._held, key=attrgetter("index")):
            if choice.sample_index <= choice.prompt.num_started_choices:
                choice.prompt.num_started_choices = max(choice.prompt.num_started_choices, choice.sample_index + 1)
                ready.append(choice)
        self._held.difference_update(ready)
        return ready
