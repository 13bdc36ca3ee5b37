"""Builds OpenAI's reply bodies and stream chunks.

Both are formatted from a choice's `ChoiceDelta`. A reply that is not streamed takes one delta, with all the output, at
the end.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.output_processor import ChoiceDelta, ChoiceState, OutputProcessor, TokenizedPrompt
from shoal.api.parsers.streaming_parser import ToolCallDelta
from shoal.api.protocol.openai import ChatBody
from shoal.api.serialization.json_writer import (
    ENTRIES_PER_CHUNK,
    ContainsLazyValueError,
    LazyArray,
    build_array,
    encode_json,
    iter_json_chunks,
    materialize,
)
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.engine.request import Logprob, Request

Json = dict[str, Any]
ServerSentEvents = bytes | Iterator[bytes]  # long events come as an iterator of pieces

# The rough size limit of a group of requests, which is sent as one message. It is counted in numbers, such as token ids
# and logit biases. One prompt's choices always stay in one group, even if that exceeds the limit.
_NUMBERS_PER_GROUP = 1 << 18


class Reply(ABC):
    """Formats the output of one call to a route that runs the model, as a whole body or as a stream."""

    output_processor: OutputProcessor
    has_named_events = False  # if so, each chunk is sent under its `type`, and no [DONE] follows the last
    keeps_logprobs = True  # whether every token's logprobs are held until the call ends

    def group_requests(self) -> list[list[Request]]:
        """Returns the requests, in groups that each go to one engine."""
        groups: list[list[Request]] = []
        room = 0
        for choice in self.output_processor.choices.values():
            request = choice.request
            if choice.sample_index == 0:
                if room <= 0:
                    groups.append([])
                    room = _NUMBERS_PER_GROUP
                room -= len(request.prompt) + len(request.grammar) // 8
            groups[-1].append(request)
            room -= 2 * len(request.sampling.logit_bias)
        return groups

    @abstractmethod
    def build_body(self) -> object:
        """Returns the reply to a call that has finished. Its long arrays are `LazyArray`s, and it can be read once."""

    def build_materialized_body(self) -> Any:
        """Returns the result of `build_body` with all its arrays built."""
        return materialize(self.build_body())

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        """Takes a choice's new output, and returns it as stream chunks."""
        return []

    def take_events(self, choice: ChoiceState) -> ServerSentEvents:
        """Takes a choice's new output, and returns it as server-sent events."""
        return self.encode_events(self.take_chunks(choice))

    def encode_events(self, chunks: list[Json]) -> ServerSentEvents:
        """Encodes stream chunks as server-sent events."""
        try:
            return b"".join([b"%bdata: %b\n\n" % (self._event_name(chunk), encode_json(chunk)) for chunk in chunks])
        except ContainsLazyValueError:
            return self._iter_event_chunks(chunks)

    def _iter_event_chunks(self, chunks: list[Json]) -> Iterator[bytes]:
        for chunk in chunks:
            yield self._event_name(chunk) + b"data: "
            yield from iter_json_chunks(chunk)
            yield b"\n\n"

    def _event_name(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() if self.has_named_events else b""

    def build_final_chunks(self) -> list[Json]:
        """Returns the chunks that end a stream, once every choice has finished."""
        return []

    def build_error_chunk(self, error: ApiError) -> Json:
        """Returns the last chunk of a stream that fails."""
        return error.body()


class OpenAIReply(Reply):
    """The parts that completion and chat replies share."""

    body_object: str  # the `object` field of a whole reply
    chunk_object: str  # the `object` field of a stream chunk

    def __init__(self, processor: OutputProcessor) -> None:
        self.output_processor = processor
        self._common_fields = {
            "id": processor.id,
            "created": int(time.time()),
            "model": processor.body.model or processor.model_name,
        }
        self._chunk_fields = self._common_fields | {"object": self.chunk_object}
        self._event_start = b"data: %b," % encode_json(self._chunk_fields)[:-1]
        # The usage as it was last counted, after the value that `num_output_batches` had then.
        self._last_usage: tuple[int, Json] | None = None
        # The next values are copied from the body, since every chunk needs them and pydantic's fields are slow to read.
        self._streams = processor.body.stream
        self.keeps_logprobs = not self._streams
        self._num_top_logprobs = processor.body.get_num_top_logprobs()
        self._max_alternatives = processor.max_alternatives
        self._returns_ids = processor.body.return_token_ids
        names_by_id = processor.body.return_tokens_as_token_ids
        self._token_text = name_token_by_id if names_by_id else processor.vocabulary.token_text
        self._includes_usage = processor.body.stream_options.include_usage
        self._updates_usage = processor.body.stream_options.continuous_usage_stats

    def build_body(self) -> Json:
        reply = self._common_fields | {"object": self.body_object}
        first, *others = self.output_processor.choices.values()
        entry = self._format_choice(first, reply)  # this also adds a chat's prompt fields to `reply`
        choices = LazyArray(lambda: itertools.chain([entry], (self._format_choice(choice, {}) for choice in others)))
        return reply | {"choices": choices if others else [entry], "usage": self._get_usage()}

    def take_events(self, choice: ChoiceState) -> ServerSentEvents:
        """Takes a choice's new output as one event. The fields that every chunk begins with are encoded only once."""
        rest: Json = {}
        rest["choices"] = [self._format_choice(choice, rest)]
        if self._includes_usage:
            rest["usage"] = self._get_usage() if self._updates_usage else None
        try:
            return self._event_start + encode_json(rest)[1:] + b"\n\n"
        except ContainsLazyValueError:
            return self._iter_event_chunks([self._chunk_fields | rest])

    def build_final_chunks(self) -> list[Json]:
        return [self._chunk_fields | {"choices": [], "usage": self._get_usage()}] if self._includes_usage else []

    @abstractmethod
    def _format_content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        """Returns the first fields of the choice's entry in `choices`: its index, its text and its logprobs."""

    @abstractmethod
    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        """Returns the object in which vLLM puts the prompt's ids and logprobs: the reply or the choice."""

    def _format_choice(self, choice: ChoiceState, reply: Json) -> Json:
        """Takes a choice's new output, and returns its entry in `choices`."""
        delta = choice.take_delta()
        entry = self._format_content(choice, delta)
        entry["finish_reason"] = None
        if choice.finish_reason:
            entry["finish_reason"] = choice.chat_finish_reason
            entry["stop_reason"] = choice.stop_reason
            entry["weight_versions"] = choice.weight_versions
        if self._returns_ids:
            entry["token_ids"] = delta.tokens
        if delta.is_first:
            self._prompt_holder(reply, entry).update(self._format_prompt_fields(choice.prompt))
        return entry

    def _format_prompt_fields(self, prompt: TokenizedPrompt) -> Json:
        """Returns the prompt's ids and logprobs, as far as they were asked for."""
        fields: Json = {"prompt_token_ids": prompt.tokens} if self._returns_ids else {}
        count = self.output_processor.body.prompt_logprobs
        if count is not None:

            def ranked() -> Iterator[Json | None]:
                for token, score in zip(prompt.tokens, prompt.iter_logprobs(0), strict=True):
                    yield self._format_ranked_logprobs(token, score, count) if score else None

            fields["prompt_logprobs"] = build_array(ranked, len(prompt.tokens), self._max_alternatives + 1)
        return fields

    def _format_ranked_logprobs(self, token: int, score: Logprob, count: int) -> Json:
        """Returns one entry of vLLM's `prompt_logprobs`: the token and the top `count` tokens, by id."""
        top = [(other, logprob, rank) for rank, (other, logprob) in enumerate(_leading(score.top_logprobs, count), 1)]
        return {
            str(other): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": self.output_processor.vocabulary.token_text(other),
            }
            for other, logprob, rank in [(token, score.logprob, score.rank), *top]
        }

    def _get_usage(self) -> Json:
        """Returns the usage. Counting reads every choice, so the events of one batch of outputs share a count."""
        if not self._last_usage or self._last_usage[0] != self.output_processor.num_output_batches:
            self._last_usage = self.output_processor.num_output_batches, self._count_usage()
        return self._last_usage[1]

    def _count_usage(self) -> Json:
        """Counts the tokens.

        A prompt counts once for its `n` choices. Its cached tokens are the fewest that any of those choices found
        cached.
        """
        choices = list(self.output_processor.choices.values())
        n = self.output_processor.body.n
        groups = [choices[first : first + n] for first in range(0, len(choices), n)]
        prompt = sum(len(group[0].prompt.tokens) for group in groups)
        cached = sum(
            min((c.prefill_result.cached_tokens for c in group if c.prefill_result), default=0) for group in groups
        )
        generated = sum(choice.num_output_tokens for choice in choices)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        parse_options = choices[0].prompt.parse_options
        if parse_options and parse_options.reasoning_format:
            reasoning_tokens = sum(choice.num_reasoning_tokens for choice in choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


class CompletionReply(OpenAIReply):
    """The reply of `/v1/completions`."""

    body_object = chunk_object = "text_completion"

    def _format_content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        text = choice.prompt.echo_text + delta.text if delta.is_first else delta.text
        logprobs = None if self._num_top_logprobs is None else self._format_logprobs(choice.prompt, delta)
        return {"index": choice.index, "text": text, "logprobs": logprobs}

    def _format_logprobs(self, prompt: TokenizedPrompt, delta: ChoiceDelta) -> Json:
        echoed = delta.is_first and bool(prompt.text_offsets)
        tokens = prompt.tokens + delta.tokens if echoed else delta.tokens
        entries = 1 + self._max_alternatives
        token_text = self._token_text
        # A small delta, such as a stream makes for each token, is built as plain lists. A large one is lazy.
        if not echoed and len(tokens) * entries <= ENTRIES_PER_CHUNK:
            return {
                "tokens": list(map(token_text, tokens)),
                "token_logprobs": [score.logprob for score in delta.logprobs],
                "top_logprobs": list(map(self._format_top_logprobs, tokens, delta.logprobs)),
                "text_offset": delta.text_offsets,
            }

        def scores() -> Iterator[Logprob | None]:
            return itertools.chain(prompt.iter_logprobs(0) if echoed else (), delta.logprobs)

        count = len(tokens)
        return {
            "tokens": build_array(lambda: map(token_text, tokens), count),
            "token_logprobs": build_array(lambda: (score and score.logprob for score in scores()), count),
            "top_logprobs": build_array(lambda: map(self._format_top_logprobs, tokens, scores()), count, entries),
            "text_offset": build_array(
                lambda: itertools.chain(prompt.text_offsets if echoed else (), delta.text_offsets), count
            ),
        }

    def _format_top_logprobs(self, token: int, score: Logprob | None) -> Json | None:
        if not score:
            return None
        token_text = self._token_text
        alternatives = score.token_id_logprobs or _leading(score.top_logprobs, self._num_top_logprobs or 0)
        top = {token_text(other): logprob for other, logprob in alternatives}
        top[token_text(token)] = score.logprob
        return top

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatReply(OpenAIReply):
    """The reply of `/v1/chat/completions`."""

    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _format_content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if delta.is_first else {"content": delta.text}
        if delta.reasoning:
            assert isinstance(self.output_processor.body, ChatBody)
            if self.output_processor.body.include_reasoning:
                message["reasoning_content"] = message["reasoning"] = delta.reasoning  # SGLang's name, and vLLM's
        if delta.tool_calls:
            message |= {
                "content": delta.text or None,
                "tool_calls": list(map(self._format_call_delta, delta.tool_calls)),
            }
        logprobs = None
        if self._num_top_logprobs is not None:
            vocabulary = self.output_processor.vocabulary
            logprobs = {"content": format_token_logprobs(vocabulary, delta.tokens, delta.logprobs, self._token_text)}
        return {"index": choice.index, "delta" if self._streams else "message": message, "logprobs": logprobs}

    def _format_call_delta(self, part: ToolCallDelta) -> Json:
        index_field = {"index": part.index} if self._streams else {}
        return index_field | (format_tool_call(part) if part.id else {"function": {"arguments": part.arguments}})

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply


def _leading(top_logprobs: list[tuple[int, float]], count: int) -> list[tuple[int, float]]:
    """Returns the first `count` top logprobs, or all of them for -1."""
    return top_logprobs if count == -1 else top_logprobs[:count]


def format_tool_call(part: ToolCallDelta) -> Json:
    """Returns a tool call, or the first delta of one, in OpenAI's form."""
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def name_token_by_id(token: int) -> str:
    """Returns what stands for a token's text under vLLM's `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def format_token_logprobs(
    vocabulary: Vocabulary,
    tokens: Sequence[int],
    scores: Sequence[Logprob],
    token_text: Callable[[int], str] | None = None,
) -> list[object] | LazyArray:
    """Returns a chat reply's `logprobs.content` for these tokens. `token_text` replaces the vocabulary's."""
    text_of = token_text or vocabulary.token_text

    def entry(token: int, logprob: float) -> Json:
        return {"token": text_of(token), "logprob": logprob, "bytes": list(vocabulary.token_bytes(token))}

    def entries() -> Iterable[Json]:
        for token, score in zip(tokens, scores, strict=True):
            yield entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.alternatives]}

    return build_array(entries, len(tokens), 1 + len(scores[0].alternatives) if tokens else 1)


def create_completion_reply(frontend: Frontend, content: Json) -> CompletionReply:
    """Prepares a `/v1/completions` call."""
    return CompletionReply(frontend.prepare_completion(content))


def create_chat_reply(frontend: Frontend, content: Json) -> ChatReply:
    """Prepares a `/v1/chat/completions` call."""
    return ChatReply(frontend.prepare_chat(content))
