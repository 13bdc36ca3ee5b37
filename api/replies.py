"""OpenAI's reply bodies and stream chunks. A whole reply is the stream's deltas, taken once at the end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from shoal.api.dialects.reader import CallPart
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.job import Choice, Delta, Job, Prompt
from shoal.api.schemas import ChatBody
from shoal.api.vocabulary import Vocabulary
from shoal.engine.request import Request, Score

Json = dict[str, Any]


class Reply(ABC):
    """Of any route that runs the model."""

    job: Job
    names_events = False  # each chunk is sent under its `type`, and no [DONE] follows the last

    def parts(self) -> list[list[Request]]:
        """The requests, in sets that each stay on one replica."""
        return [self.job.requests()]

    @abstractmethod
    def whole(self) -> object: ...

    def chunks(self, choice: Choice) -> list[Json]:
        return []

    def events(self, choice: Choice) -> bytes:
        """Takes a choice's news, and returns it as server-sent events."""
        return b"".join(map(self.event, self.chunks(choice)))

    def event(self, chunk: Json) -> bytes:
        name = f"event: {chunk['type']}\n".encode() if self.names_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(chunk))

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
        self._event_start = self.event(self._chunk_head).removesuffix(b"}\n\n") + b","
        # Every chunk needs these, and a pydantic model's fields are slow to read.
        self._streams = job.body.stream
        self._alternatives = job.body.alternatives()
        self._returns_ids = job.body.return_token_ids
        self._includes_usage = job.body.stream_options.include_usage
        self._updates_usage = job.body.stream_options.continuous_usage_stats

    def whole(self) -> Json:
        reply = self._head | {"object": self.whole_object}
        choices = [self._choice(choice, reply) for choice in self.job.choices.values()]
        return reply | {"choices": choices, "usage": self._usage()}

    def events(self, choice: Choice) -> bytes:
        """Every chunk begins with the same fields, so those are encoded only once."""
        rest: Json = {}
        rest["choices"] = [self._choice(choice, rest)]
        if self._includes_usage:
            rest["usage"] = self._usage() if self._updates_usage else None
        return self._event_start + msgspec.json.encode(rest)[1:] + b"\n\n"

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
            scored = zip(prompt.tokens, prompt.scores_from(0), strict=True)
            fields["prompt_logprobs"] = [score and self._ranked(token, score, count) for token, score in scored]
        return fields

    def _ranked(self, token: int, score: Score, count: int) -> Json:
        top = [(other, logprob, rank) for rank, (other, logprob) in enumerate(score.top[:count], 1)]
        return {
            str(other): {"logprob": logprob, "rank": rank, "decoded_token": self.job.words.label(other)}
            for other, logprob, rank in [(token, score.logprob, score.rank), *top]
        }

    def _usage(self) -> Json:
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
        tokens = delta.tokens
        offsets = delta.offsets
        scores: Sequence[Score | None] = delta.scores
        if delta.first and prompt.offsets:
            tokens = prompt.tokens + tokens
            offsets = prompt.offsets + offsets
            scores = [*prompt.scores_from(0), *scores]
        label = self.job.words.label
        labels = []
        logprobs = []
        tops = []
        for token, score in zip(tokens, scores, strict=True):
            labels.append(label(token))
            top = None
            if score:
                top = {label(other): logprob for other, logprob in score.top[: self._alternatives]}
                top[labels[-1]] = score.logprob
            logprobs.append(score and score.logprob)
            tops.append(top)
        return {"tokens": labels, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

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
        logprobs = None if self._alternatives is None else {"content": token_logprobs(self.job.words, delta)}
        return {"index": choice.index, "delta" if self._streams else "message": message, "logprobs": logprobs}

    def _call(self, part: CallPart) -> Json:
        place = {"index": part.index} if self._streams else {}
        return place | (whole_call(part) if part.id else {"function": {"arguments": part.arguments}})

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply


def whole_call(part: CallPart) -> Json:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def token_logprobs(words: Vocabulary, delta: Delta) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        return {"token": words.label(token), "logprob": logprob, "bytes": list(words.bytes_of(token))}

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
        for token, score in zip(delta.tokens, delta.scores, strict=True)
    ]


def completion_reply(frontend: Frontend, content: Json) -> CompletionReply:
    return CompletionReply(frontend.completion(content))


def chat_reply(frontend: Frontend, content: Json) -> ChatReply:
    return ChatReply(frontend.chat(content))
