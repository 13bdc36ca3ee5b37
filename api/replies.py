"""OpenAI's reply bodies and stream chunks. A whole reply is the stream's deltas, taken once at the end."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shoal.api.dialects.reader import CallPart
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.job import Choice, Delta, Job, Prompt
from shoal.api.pieces import PIECE_ENTRIES, HoldsLazy, Lazy, array, built, encode, pieces
from shoal.api.schemas import ChatBody
from shoal.api.vocabulary import Vocabulary
from shoal.engine.request import Request, Score

Json = dict[str, Any]
Events = bytes | Iterator[bytes]  # server-sent events, in pieces if they are long

_PART_NUMBERS = 1 << 18  # in the requests that are sent to a replica in one message, unless they share one prompt


class Reply(ABC):
    """Of any route that runs the model."""

    job: Job
    names_events = False  # each chunk is sent under its `type`, and no [DONE] follows the last
    keeps_scores = True  # it holds every token's logprobs until its end

    def parts(self) -> list[list[Request]]:
        """The requests, in sets that each stay on one replica."""
        parts: list[list[Request]] = []
        room = 0
        for choice in self.job.choices.values():
            request = choice.request
            if choice.nth == 0:
                if room <= 0:
                    parts.append([])
                    room = _PART_NUMBERS
                room -= len(request.prompt) + len(request.grammar) // 8
            parts[-1].append(request)
            room -= 2 * len(request.sampling.logit_bias)
        return parts

    @abstractmethod
    def content(self) -> object:
        """Returns the reply to a call that has finished. Its long arrays are `Lazy`, and it can be read once."""

    def whole(self) -> Any:
        """Returns `content` with all its arrays built."""
        return built(self.content())

    def chunks(self, choice: Choice) -> list[Json]:
        return []

    def events(self, choice: Choice) -> Events:
        """Takes a choice's news, and returns it as server-sent events."""
        return self.as_events(self.chunks(choice))

    def as_events(self, chunks: list[Json]) -> Events:
        try:
            return b"".join([b"%bdata: %b\n\n" % (self._event_name(chunk), encode(chunk)) for chunk in chunks])
        except HoldsLazy:
            return self._event_pieces(chunks)

    def _event_pieces(self, chunks: list[Json]) -> Iterator[bytes]:
        for chunk in chunks:
            yield self._event_name(chunk) + b"data: "
            yield from pieces(chunk)
            yield b"\n\n"

    def _event_name(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() if self.names_events else b""

    def last_chunks(self) -> list[Json]:
        return []

    def failure(self, error: ApiError) -> Json:
        """The last chunk of a stream that fails."""
        return error.body()


class OpenAiReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job) -> None:
        self.job = job
        self._head = {"id": job.id, "created": int(time.time()), "model": job.body.model or job.model}
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._event_start = b"data: %b," % encode(self._chunk_head)[:-1]
        self._last_usage: tuple[int, Json] | None = None  # with the job's `feeds` at the time
        # Every chunk needs these, and a pydantic model's fields are slow to read.
        self._streams = job.body.stream
        self.keeps_scores = not self._streams
        self._alternatives = job.body.alternatives()
        self._returns_ids = job.body.return_token_ids
        self._includes_usage = job.body.stream_options.include_usage
        self._updates_usage = job.body.stream_options.continuous_usage_stats

    def content(self) -> Json:
        reply = self._head | {"object": self.whole_object}
        first, *others = self.job.choices.values()
        entry = self._choice(first, reply)  # it adds to the reply what that has to say of the prompt
        choices = Lazy(lambda: itertools.chain([entry], (self._choice(choice, {}) for choice in others)))
        return reply | {"choices": choices if others else [entry], "usage": self._usage()}

    def events(self, choice: Choice) -> Events:
        """Every chunk begins with the same fields, so those are encoded only once."""
        rest: Json = {}
        rest["choices"] = [self._choice(choice, rest)]
        if self._includes_usage:
            rest["usage"] = self._usage() if self._updates_usage else None
        try:
            return self._event_start + encode(rest)[1:] + b"\n\n"
        except HoldsLazy:
            return self._event_pieces([self._chunk_head | rest])

    def last_chunks(self) -> list[Json]:
        return [self._chunk_head | {"choices": [], "usage": self._usage()}] if self._includes_usage else []

    @abstractmethod
    def _content(self, choice: Choice, delta: Delta) -> Json:
        """Begins the choice's entry, with its index, its text and its logprobs."""

    @abstractmethod
    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        """Which of the two vLLM puts the prompt's ids and logprobs in."""

    def _choice(self, choice: Choice, reply: Json) -> Json:
        delta = choice.take()
        entry = self._content(choice, delta)
        entry["finish_reason"] = None
        if choice.finish_reason:
            entry["finish_reason"] = choice.outcome
            entry["stop_reason"] = choice.stop_reason
            entry["weight_versions"] = choice.versions
        if self._returns_ids:
            entry["token_ids"] = delta.tokens
        if delta.first:
            self._prompt_holder(reply, entry).update(self._about_prompt(choice.prompt))
        return entry

    def _about_prompt(self, prompt: Prompt) -> Json:
        """Returns the prompt's ids and logprobs, as far as they were asked for."""
        fields: Json = {"prompt_token_ids": prompt.tokens} if self._returns_ids else {}
        count = self.job.body.prompt_logprobs
        if count is not None:

            def ranked() -> Iterator[Json | None]:
                for token, score in zip(prompt.tokens, prompt.scores_from(0), strict=True):
                    yield self._ranked(token, score, count) if score else None

            fields["prompt_logprobs"] = array(ranked, len(prompt.tokens), count + 1)
        return fields

    def _ranked(self, token: int, score: Score, count: int) -> Json:
        top = [(other, logprob, rank) for rank, (other, logprob) in enumerate(score.top[:count], 1)]
        return {
            str(other): {"logprob": logprob, "rank": rank, "decoded_token": self.job.words.label(other)}
            for other, logprob, rank in [(token, score.logprob, score.rank), *top]
        }

    def _usage(self) -> Json:
        """Counting goes through all the choices, so the events of one lot of outputs share a count."""
        if not self._last_usage or self._last_usage[0] != self.job.feeds:
            self._last_usage = self.job.feeds, self._count_usage()
        return self._last_usage[1]

    def _count_usage(self) -> Json:
        """A prompt counts once for its `n` choices, and as cached only as far as none of them computed it."""
        choices, n = list(self.job.choices.values()), self.job.body.n
        groups = [choices[first : first + n] for first in range(0, len(choices), n)]
        prompt = sum(len(group[0].prompt.tokens) for group in groups)
        cached = sum(min((c.start.cached_tokens for c in group if c.start), default=0) for group in groups)
        generated = sum(choice.generated for choice in choices)
        reasons = choices[0].prompt.expected and choices[0].prompt.expected.think
        details = (
            {"completion_tokens_details": {"reasoning_tokens": sum(c.reasoned for c in choices)}} if reasons else {}
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            **details,
        }


class CompletionReply(OpenAiReply):
    whole_object = chunk_object = "text_completion"

    def _content(self, choice: Choice, delta: Delta) -> Json:
        text = choice.prompt.echo + delta.text if delta.first else delta.text
        logprobs = None if self._alternatives is None else self._logprobs(choice.prompt, delta)
        return {"index": choice.index, "text": text, "logprobs": logprobs}

    def _logprobs(self, prompt: Prompt, delta: Delta) -> Json:
        echoed = delta.first and bool(prompt.offsets)
        tokens = prompt.tokens + delta.tokens if echoed else delta.tokens
        entries = 1 + (self._alternatives or 0)
        label = self.job.words.label
        if not echoed and len(tokens) * entries <= PIECE_ENTRIES:  # as for each token of a stream
            return {
                "tokens": list(map(label, tokens)),
                "token_logprobs": [score.logprob for score in delta.scores],
                "top_logprobs": list(map(self._top, tokens, delta.scores)),
                "text_offset": delta.offsets,
            }

        def scores() -> Iterator[Score | None]:
            return itertools.chain(prompt.scores_from(0) if echoed else (), delta.scores)

        count = len(tokens)
        return {
            "tokens": array(lambda: map(label, tokens), count),
            "token_logprobs": array(lambda: (score and score.logprob for score in scores()), count),
            "top_logprobs": array(lambda: map(self._top, tokens, scores()), count, entries),
            "text_offset": array(lambda: itertools.chain(prompt.offsets if echoed else (), delta.offsets), count),
        }

    def _top(self, token: int, score: Score | None) -> Json | None:
        if not score:
            return None
        label = self.job.words.label
        top = {label(other): logprob for other, logprob in score.top[: self._alternatives]}
        top[label(token)] = score.logprob
        return top

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatReply(OpenAiReply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, choice: Choice, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        if delta.reasoning:
            assert isinstance(self.job.body, ChatBody)
            if self.job.body.include_reasoning:
                message["reasoning_content"] = message["reasoning"] = delta.reasoning  # SGLang's name, and vLLM's
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(self._call, delta.calls))}
        logprobs = None
        if self._alternatives is not None:
            logprobs = {"content": token_logprobs(self.job.words, delta.tokens, delta.scores)}
        return {"index": choice.index, "delta" if self._streams else "message": message, "logprobs": logprobs}

    def _call(self, part: CallPart) -> Json:
        place = {"index": part.index} if self._streams else {}
        return place | (whole_call(part) if part.id else {"function": {"arguments": part.arguments}})

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply


def whole_call(part: CallPart) -> Json:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def token_logprobs(words: Vocabulary, tokens: Sequence[int], scores: Sequence[Score]) -> list[object] | Lazy:
    def entry(token: int, logprob: float) -> Json:
        return {"token": words.label(token), "logprob": logprob, "bytes": list(words.bytes_of(token))}

    def entries() -> Iterable[Json]:
        for token, score in zip(tokens, scores, strict=True):
            yield entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}

    return array(entries, len(tokens), 1 + len(scores[0].top) if tokens else 1)


def completion_reply(frontend: Frontend, content: Json) -> CompletionReply:
    return CompletionReply(frontend.completion(content))


def chat_reply(frontend: Frontend, content: Json) -> ChatReply:
    return ChatReply(frontend.chat(content))
