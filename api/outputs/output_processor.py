"""Turns the engine's outputs into the text, reasoning and tool calls of one call's choices."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypedDict

import msgspec

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.outputs.packed_logprobs import PackedLogprobs, pack_logprob
from shoal.api.outputs.special_stops import SpecialStopFinder, find_special_stops
from shoal.api.parsers.streaming_parser import ParseOptions, StreamingParser, ToolCallDelta, merge_tool_call_deltas
from shoal.api.protocol.openai import GenerationBody
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.engine.request import Logprob, PrefillResult, PromptImage, Request, TokenOutput

_MAX_UNPACKED_LOGPROBS = 8  # a `ChoiceDelta` with more logprobs than this holds them as `PackedLogprobs`


@dataclass
class TokenizedPrompt:
    """A prompt's tokens, and the state that its `n` choices share."""

    tokens: list[int]
    echo_text: str = ""  # the prompt as text, if the reply is to begin with it
    text_offsets: Sequence[int] = ()  # where each token begins in `echo_text`
    logprobs: Sequence[Logprob] | None = None  # None until the first choice has started; empty unless asked for
    logprobs_start: int = 0  # the index of the token before the first one in `logprobs`
    parse_options: ParseOptions | None = None  # None if its replies are plain content
    num_started_choices: int = 0  # how many of its choices have had output released; see `_release_in_order`
    second_segment_start: int | None = None  # where a pair's second text begins; see `PoolingParams`
    images: tuple[PromptImage, ...] = ()

    def iter_logprobs(self, start: int) -> Iterator[Logprob | None]:
        """Yields the logprob of each token from `start` on, or None where there is none: for the first token, and after
        an early abort.
        """
        num_missing = self.logprobs_start + 1 - start
        known = (self.logprobs or ())[max(0, -num_missing) :]
        logprobs = itertools.chain(itertools.repeat(None, num_missing), known, itertools.repeat(None))
        return itertools.islice(logprobs, max(0, len(self.tokens) - start))


class WeightVersionSpan(TypedDict):
    """A range of output tokens that one version of the weights generated."""

    version: str
    start: int
    end: int


class ChoiceDelta(msgspec.Struct):
    """What a choice has gained since it was last sent.

    A streamed reply makes one for each token, so it is a `Struct`, which is faster to create than a dataclass.
    """

    is_first: bool
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = msgspec.field(default_factory=list)
    tokens: list[int] = msgspec.field(default_factory=list)
    logprobs: list[Logprob] | PackedLogprobs = msgspec.field(default_factory=list)
    # Where each token with a logprob begins in the whole text.
    text_offsets: list[int] = msgspec.field(default_factory=list)
    # The indices in `logprobs` of reasoning tokens and hidden tokens.
    non_content_indices: set[int] = msgspec.field(default_factory=set)


class ChoiceState:
    """The output so far of one choice, which is one engine request."""

    def __init__(
        self, index: int, prompt: TokenizedPrompt, request: Request, body: GenerationBody, vocabulary: Vocabulary
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self.sample_index = index % body.n  # which of its prompt's `n` choices it is
        self.prefill_result: PrefillResult | None = None
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.pooled_output = b""
        self.parser = prompt.parse_options and StreamingParser(prompt.parse_options)
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None  # the stop string or the requested stop token
        self.rids: set[str] = set()  # the request ids (SGLang's `rid`) by which a client may abort this choice
        self.num_recorded_tokens = 0  # the output tokens that the metrics have counted
        self.last_recorded_at = 0.0  # when the metrics last counted any
        self._delta: ChoiceDelta | None = ChoiceDelta(is_first=True)
        self._body = body
        self._min_tokens = body.min_tokens
        self._token_bytes = vocabulary.token_bytes
        self._hidden_token_ids = vocabulary.special_token_ids if body.skip_special_tokens else frozenset()
        stops = body.stop
        keep_stop = body.include_stop_str_in_output
        self._detokenizer = IncrementalDetokenizer(stops, keep_stop)
        self._special_stops = find_special_stops(vocabulary, tuple(stops)) if stops else None
        self._stop_finder = (
            SpecialStopFinder(self._special_stops, stops, keep_stop) if self._special_stops else self._detokenizer
        )
        self._version: str | None = None  # the weight version of its last token
        self._version_starts: list[tuple[str, int]] = []  # each version, and the index of its first token

    def process_output(self, output: TokenOutput) -> None:
        """Takes the engine's next output for this choice.

        A stop string can finish the choice before the engine does; the caller then aborts its request.
        """
        if output.error:
            raise ApiError(output.error, 400 if output.is_client_error else 500)
        if output.prefill or output.finish_reason:
            self._record_prompt_results(output)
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
                if len(delta.logprobs) == _MAX_UNPACKED_LOGPROBS:
                    delta.logprobs = PackedLogprobs(map(pack_logprob, delta.logprobs))
                delta.logprobs.append(output.logprob)
                delta.text_offsets.append(len(self.prompt.echo_text) + self._detokenizer.length)
            if output.finish_reason == "stop" and token in self._body.stop_token_ids:
                self.stop_reason = token
            if self._is_visible(token, output.finish_reason == "stop"):
                data = self._token_bytes(token)

        last = output.finish_reason is not None
        text = self._detokenizer.decode(data, last)
        reasoning_tokens_before = self.num_reasoning_tokens
        parser = self.parser
        may_stop = self.num_output_tokens > self._min_tokens
        # `special` is set if a stop string contains special tokens. The reply's text leaves those out, so a placeholder
        # character stands for each of them while stops are searched for; see `special_stops.py`.
        special = self._special_stops
        stop_token = None  # the text of this token, if it is special and is a stop string by itself
        placeholder = ""  # stands for this token, if it does not go through the parser
        if special and token in special.placeholders:
            stop_token = special.stop_strings_by_token.get(token) if may_stop else None
            last = last or bool(stop_token)
            if not data and (stop_token or not (parser and parser.is_reasoning)):
                placeholder = special.placeholders[token]
            # The parser may be holding back earlier text. So the placeholder goes through it too, to stay in order.
            if placeholder and not stop_token and self._has_content():
                text += placeholder
                placeholder = ""
        if parser:
            was_reasoning = parser.is_reasoning
            parsed = parser.feed(text, last)
            self.num_reasoning_tokens += token is not None and (was_reasoning or parser.is_reasoning)
            text = parsed.content
            last = last or bool(parsed.tool_calls)
            if special:
                parsed.reasoning = special.remove_placeholders(parsed.reasoning)
                for part in parsed.tool_calls:
                    part.arguments = special.remove_placeholders(part.arguments)
            delta.reasoning += parsed.reasoning
            merge_tool_call_deltas(delta.tool_calls, parsed.tool_calls)
        if output.logprob and (not data or self.num_reasoning_tokens > reasoning_tokens_before):
            delta.non_content_indices.add(len(delta.logprobs) - 1)
        stops = self._stop_finder
        delta.text += stops.push(text + placeholder, may_stop=may_stop, last=last)

        stopped_by = stops.stopped_by or stop_token
        self.finish_reason = "stop" if stopped_by or (parser and parser.is_finished) else output.finish_reason
        self.stop_reason = stopped_by or self.stop_reason

    def _has_content(self) -> bool:
        return isinstance(self._stop_finder, SpecialStopFinder) and self._stop_finder.has_text

    def _record_prompt_results(self, output: TokenOutput) -> None:
        """Keeps the prefill's result, the pooled vector and the prompt logprobs, from a first or last output."""
        self.prefill_result = self.prefill_result or output.prefill
        self.pooled_output = output.pooled
        if self.sample_index == 0 and self.prompt.logprobs is None:
            self.prompt.logprobs = output.prefill.prompt_logprobs if output.prefill else []

    def _is_visible(self, token: int, is_stop_token: bool) -> bool:
        """Returns whether the token's text belongs in the reply."""
        if is_stop_token and not self._body.include_stop_str_in_output:
            return False
        return token not in self._hidden_token_ids or bool(
            self.prompt.parse_options and token in self.prompt.parse_options.visible_special_token_ids
        )

    @property
    def delta(self) -> ChoiceDelta:
        """The output since the last `take_delta`. It is created on demand, so an idle choice holds no delta."""
        if self._delta is None:
            self._delta = ChoiceDelta(False)
        return self._delta

    @property
    def weight_versions(self) -> list[WeightVersionSpan]:
        """The weight version that generated each range of its tokens."""
        ends = [*(start for _, start in self._version_starts[1:]), self.num_output_tokens]
        spans = zip(self._version_starts, ends, strict=False)
        return [WeightVersionSpan(version=version, start=start, end=end) for (version, start), end in spans]

    @property
    def chat_finish_reason(self) -> str | None:
        """The finish reason as a chat reply names it, which is "tool_calls" if it stopped after a call."""
        if self.finish_reason == "stop" and self.parser and self.parser.num_tool_calls:
            return "tool_calls"
        return self.finish_reason

    def take_delta(self) -> ChoiceDelta:
        """Returns the output since the last call, and forgets it."""
        delta = self._delta or ChoiceDelta(False)
        self._delta = None
        return delta


@dataclass(slots=True)
class OutputProcessor:
    """Holds one call's choices, and passes each engine output to its choice."""

    id: str
    model_name: str
    body: GenerationBody
    vocabulary: Vocabulary
    choices: dict[str, ChoiceState] = field(default_factory=dict)  # by request id; each prompt's `n` are adjacent
    num_prompt_logprobs: int = 0  # the prompt logprobs that the reply will hold, top logprobs included
    num_output_batches: int = 0  # the number of calls to `process_outputs`
    _held: set[ChoiceState] = field(default_factory=set)  # choices with output that wait for an earlier choice to begin

    def requests(self) -> list[Request]:
        """Returns the engine request of each choice."""
        return [choice.request for choice in self.choices.values()]

    @property
    def max_alternatives(self) -> int:
        """The most logprobs that any position reports beside its own token's."""
        return max((choice.request.sampling.max_alternatives for choice in self.choices.values()), default=0)

    def process_outputs(self, outputs: list[TokenOutput]) -> list[ChoiceState]:
        """Returns the choices that have new output. Outputs that were under way when a choice stopped are dropped."""
        self.num_output_batches += 1
        updated: dict[ChoiceState, None] = {}
        for output in outputs:
            choice = self.choices[output.id]
            if output.finish_reason == "abort":
                self._check_weight_version(output.weight_version)
            if not choice.finish_reason:
                choice.process_output(output)
                updated[choice] = None
        return self._release_in_order(updated) if len(self.choices) > 1 else [*updated]

    def _check_weight_version(self, served: str) -> None:
        """Raises a 409 if the call is pinned to a version other than `served`, and has no output to return."""
        pinned = self.body.weight_version
        if pinned not in (None, served) and not any(choice.prefill_result for choice in self.choices.values()):
            message = f"the call needs weight version {quote_for_error(pinned)}, and {served!r} is served"
            raise ApiError(message, 409, param="weight_version", code="weight_version_mismatch")

    def _release_in_order(self, updated: Iterable[ChoiceState]) -> list[ChoiceState]:
        """Holds choices back so that those of a prompt begin in order.

        Only a prompt's first choice computes the prompt logprobs, which the other choices' replies repeat. OpenAI's
        client also relies on this order. Returns the choices whose output may be sent now.
        """
        self._held.update(updated)
        ready = []
        for choice in sorted(self._held, key=attrgetter("index")):
            if choice.sample_index <= choice.prompt.num_started_choices:
                choice.prompt.num_started_choices = max(choice.prompt.num_started_choices, choice.sample_index + 1)
                ready.append(choice)
        self._held.difference_update(ready)
        return ready
