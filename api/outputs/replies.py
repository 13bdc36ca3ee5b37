"""OpenAI's reply bodies and stream chunks. A whole reply is the stream's deltas, taken once at the end."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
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
ServerSentEvents = bytes | Iterator[bytes]  # server-sent events, in pieces if they are long

_PART_NUMBERS = 1 << 18  # in the requests that are sent to a replica in one message, unless they share one prompt


class Reply(ABC):
    """Of any route that runs the model."""

    output_processor: OutputProcessor
    has_named_events = False  # each chunk is sent under its `type`, and no [DONE] follows the last
    keeps_logprobs = True  # it holds every token's logprobs until its end

    def group_requests(self) -> list[list[Request]]:
        """The requests, in sets that each stay on one replica."""
        parts: list[list[Request]] = []
        room = 0
        for choice in self.output_processor.choices.values():
            request = choice.request
            if choice.sample_index == 0:
                if room <= 0:
                    parts.append([])
                    room = _PART_NUMBERS
                room -= len(request.prompt) + len(request.grammar) // 8
            parts[-1].append(request)
            room -= 2 * len(request.sampling.logit_bias)
        return parts

    @abstractmethod
    def build_body(self) -> object:
        """Returns the reply to a call that has finished. Its long arrays are `Lazy`, and it can be read once."""

    def build_materialized_body(self) -> Any:
        """Returns `content` with all its arrays built."""
        return materialize(self.build_body())

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        return []

    def take_events(self, choice: ChoiceState) -> ServerSentEvents:
        """Takes a choice's news, and returns it as server-sent events."""
        return self.encode_events(self.take_chunks(choice))

    def encode_events(self, chunks: list[Json]) -> ServerSentEvents:
        try:
            return b"".join([b"%bdata: %b\n\n" % (self._event_name(chunk), encode_json(chunk)) for chunk in chunks])
        except ContainsLazyValueError:
            return self._event_pieces(chunks)

    def _event_pieces(self, chunks: list[Json]) -> Iterator[bytes]:
        for chunk in chunks:
            yield self._event_name(chunk) + b"data: "
            yield from iter_json_chunks(chunk)
            yield b"\n\n"

    def _event_name(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() if self.has_named_events else b""

    def build_final_chunks(self) -> list[Json]:
        return []

    def build_error_chunk(self, error: ApiError) -> Json:
        """The last chunk of a stream that fails."""
        return error.body()


class OpenAIReply(Reply):
    body_object: str
    chunk_object: str

    def __init__(self, job: OutputProcessor) -> None:
        self.output_processor = job
        self._head = {"id": job.id, "created": int(time.time()), "model": job.body.model or job.model_name}
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._event_start = b"data: %b," % encode_json(self._chunk_head)[:-1]
        self._last_usage: tuple[int, Json] | None = None  # with the job's `feeds` at the time
        # Every chunk needs these, and a pydantic model's fields are slow to read.
        self._streams = job.body.stream
        self.keeps_logprobs = not self._streams
        self._alternatives = job.body.get_num_top_logprobs()
        self._returns_ids = job.body.return_token_ids
        self._includes_usage = job.body.stream_options.include_usage
        self._updates_usage = job.body.stream_options.continuous_usage_stats

    def build_body(self) -> Json:
        reply = self._head | {"object": self.body_object}
        first, *others = self.output_processor.choices.values()
        entry = self._choice(first, reply)  # it adds to the reply what that has to say of the prompt
        choices = LazyArray(lambda: itertools.chain([entry], (self._choice(choice, {}) for choice in others)))
        return reply | {"choices": choices if others else [entry], "usage": self._usage()}

    def take_events(self, choice: ChoiceState) -> ServerSentEvents:
        """Every chunk begins with the same fields, so those are encoded only once."""
        rest: Json = {}
        rest["choices"] = [self._choice(choice, rest)]
        if self._includes_usage:
            rest["usage"] = self._usage() if self._updates_usage else None
        try:
            return self._event_start + encode_json(rest)[1:] + b"\n\n"
        except ContainsLazyValueError:
            return self._event_pieces([self._chunk_head | rest])

    def build_final_chunks(self) -> list[Json]:
        return [self._chunk_head | {"choices": [], "usage": self._usage()}] if self._includes_usage else []

    @abstractmethod
    def _content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        """Begins the choice's entry, with its index, its text and its logprobs."""

    @abstractmethod
    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        """Which of the two vLLM puts the prompt's ids and logprobs in."""

    def _choice(self, choice: ChoiceState, reply: Json) -> Json:
        delta = choice.take_delta()
        entry = self._content(choice, delta)
        entry["finish_reason"] = None
        if choice.finish_reason:
            entry["finish_reason"] = choice.chat_finish_reason
            entry["stop_reason"] = choice.stop_reason
            entry["weight_versions"] = choice.weight_versions
        if self._returns_ids:
            entry["token_ids"] = delta.tokens
        if delta.is_first:
            self._prompt_holder(reply, entry).update(self._about_prompt(choice.prompt))
        return entry

    def _about_prompt(self, prompt: TokenizedPrompt) -> Json:
        """Returns the prompt's ids and logprobs, as far as they were asked for."""
        fields: Json = {"prompt_token_ids": prompt.tokens} if self._returns_ids else {}
        count = self.output_processor.body.prompt_logprobs
        if count is not None:

            def ranked() -> Iterator[Json | None]:
                for token, score in zip(prompt.tokens, prompt.iter_logprobs(0), strict=True):
                    yield self._ranked(token, score, count) if score else None

            fields["prompt_logprobs"] = build_array(ranked, len(prompt.tokens), count + 1)
        return fields

    def _ranked(self, token: int, score: Logprob, count: int) -> Json:
        top = [(other, logprob, rank) for rank, (other, logprob) in enumerate(score.top_logprobs[:count], 1)]
        return {
            str(other): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": self.output_processor.vocabulary.token_text(other),
            }
            for other, logprob, rank in [(token, score.logprob, score.rank), *top]
        }

    def _usage(self) -> Json:
        """Counting goes through all the choices, so the events of one lot of outputs share a count."""
        if not self._last_usage or self._last_usage[0] != self.output_processor.num_output_batches:
            self._last_usage = self.output_processor.num_output_batches, self._count_usage()
        return self._last_usage[1]

    def _count_usage(self) -> Json:
        """A prompt counts once for its `n` choices, and as cached only as far as none of them computed it."""
        choices, n = list(self.output_processor.choices.values()), self.output_processor.body.n
        groups = [choices[first : first + n] for first in range(0, len(choices), n)]
        prompt = sum(len(group[0].prompt.tokens) for group in groups)
        cached = sum(min((c.start_info.cached_tokens for c in group if c.start_info), default=0) for group in groups)
        generated = sum(choice.num_output_tokens for choice in choices)
        reasons = choices[0].prompt.parse_options and choices[0].prompt.parse_options.reasoning_format
        details = (
            {"completion_tokens_details": {"reasoning_tokens": sum(c.num_reasoning_tokens for c in choices)}}
            if reasons
            else {}
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            **details,
        }


class CompletionReply(OpenAIReply):
    body_object = chunk_object = "text_completion"

    def _content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        text = choice.prompt.echo_text + delta.text if delta.is_first else delta.text
        logprobs = None if self._alternatives is None else self._logprobs(choice.prompt, delta)
        return {"index": choice.index, "text": text, "logprobs": logprobs}

    def _logprobs(self, prompt: TokenizedPrompt, delta: ChoiceDelta) -> Json:
        echoed = delta.is_first and bool(prompt.text_offsets)
        tokens = prompt.tokens + delta.tokens if echoed else delta.tokens
        entries = 1 + (self._alternatives or 0)
        label = self.output_processor.vocabulary.token_text
        if not echoed and len(tokens) * entries <= ENTRIES_PER_CHUNK:  # as for each token of a stream
            return {
                "tokens": list(map(label, tokens)),
                "token_logprobs": [score.logprob for score in delta.logprobs],
                "top_logprobs": list(map(self._top, tokens, delta.logprobs)),
                "text_offset": delta.text_offsets,
            }

        def scores() -> Iterator[Logprob | None]:
            return itertools.chain(prompt.iter_logprobs(0) if echoed else (), delta.logprobs)

        count = len(tokens)
        return {
            "tokens": build_array(lambda: map(label, tokens), count),
            "token_logprobs": build_array(lambda: (score and score.logprob for score in scores()), count),
            "top_logprobs": build_array(lambda: map(self._top, tokens, scores()), count, entries),
            "text_offset": build_array(
                lambda: itertools.chain(prompt.text_offsets if echoed else (), delta.text_offsets), count
            ),
        }

    def _top(self, token: int, score: Logprob | None) -> Json | None:
        if not score:
            return None
        label = self.output_processor.vocabulary.token_text
        top = {label(other): logprob for other, logprob in score.top_logprobs[: self._alternatives]}
        top[label(token)] = score.logprob
        return top

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatReply(OpenAIReply):
    body_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if delta.is_first else {"content": delta.text}
        if delta.reasoning:
            assert isinstance(self.output_processor.body, ChatBody)
            if self.output_processor.body.include_reasoning:
                message["reasoning_content"] = message["reasoning"] = delta.reasoning  # SGLang's name, and vLLM's
        if delta.tool_calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(self._call, delta.tool_calls))}
        logprobs = None
        if self._alternatives is not None:
            logprobs = {
                "content": format_token_logprobs(self.output_processor.vocabulary, delta.tokens, delta.logprobs)
            }
        return {"index": choice.index, "delta" if self._streams else "message": message, "logprobs": logprobs}

    def _call(self, part: ToolCallDelta) -> Json:
        place = {"index": part.index} if self._streams else {}
        return place | (format_tool_call(part) if part.id else {"function": {"arguments": part.arguments}})

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply


def format_tool_call(part: ToolCallDelta) -> Json:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def format_token_logprobs(
    words: Vocabulary, tokens: Sequence[int], scores: Sequence[Logprob]
) -> list[object] | LazyArray:
    def entry(token: int, logprob: float) -> Json:
        return {"token": words.token_text(token), "logprob": logprob, "bytes": list(words.token_bytes(token))}

    def entries() -> Iterable[Json]:
        for token, score in zip(tokens, scores, strict=True):
            yield entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top_logprobs]}

    return build_array(entries, len(tokens), 1 + len(scores[0].top_logprobs) if tokens else 1)


def create_completion_reply(frontend: Frontend, content: Json) -> CompletionReply:
    return CompletionReply(frontend.prepare_completion(content))


def create_chat_reply(frontend: Frontend, content: Json) -> ChatReply:
    return ChatReply(frontend.prepare_chat(content))
