"""The heaviest legal call of each route, for the models that `isolation.py` serves."""

import base64
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

from PIL import Image

from shoal.api.logprob_limits import MAX_PROMPT_LOGPROBS
from shoal.api.protocol.openai import MAX_CHOICES, MAX_DETOKENIZE_TOKENS, MAX_MESSAGES, MAX_N
from shoal.api.rpc.messages import pb
from shoal.configs.settings import DEFAULT_MAX_LOGPROBS

MAX_MODEL_LEN = 8192
BODY_BYTES = 31 << 20  # just under the default limit
TEXT_CHARACTERS = 1 << 20  # the longest single text

Json = dict[str, Any]


@dataclass(frozen=True)
class HeavyRequest:
    """A costly but legal request to one route of one model."""

    model: str
    route: str  # a path, or the name of a gRPC method
    make_fields: Callable[[], Json]

    @property
    def is_grpc(self) -> bool:
        return not self.route.startswith("/")

    def body(self) -> bytes:
        """Returns the serialized request: protobuf for gRPC, and otherwise JSON."""
        fields = self.make_fields() | {"model": self.model}
        if self.is_grpc:
            return bytes(getattr(pb, f"{self.route}Request")(**fields).SerializeToString())
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def _prose(characters: int) -> str:
    """Returns English text of that length, in which JSON has nothing to escape."""
    text = " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())
    text = text.replace('"', "").replace("\\", "")
    return (text * (1 + characters // len(text)))[:characters]


def _texts() -> list[str]:
    return [_prose(BODY_BYTES // MAX_CHOICES)] * MAX_CHOICES


def _ids(count: int) -> list[int]:
    """Returns token ids of three digits, the shortest for which Python allocates an object."""
    return [300 + number % 700 for number in range(count)]


def _id_lists() -> list[list[int]]:
    return [_ids(BODY_BYTES // MAX_CHOICES // 4)] * MAX_CHOICES


def _scored_prompt(stream: bool) -> Json:
    length = MAX_PROMPT_LOGPROBS // MAX_N // (DEFAULT_MAX_LOGPROBS + 1)
    return {
        "prompt": _ids(length),
        "n": MAX_N,
        "max_tokens": 1,
        "prompt_logprobs": DEFAULT_MAX_LOGPROBS,
        "stream": stream,
    }


def _scored_batch() -> Json:
    count = MAX_PROMPT_LOGPROBS // (MAX_MODEL_LEN - 2) // (DEFAULT_MAX_LOGPROBS + 1)
    scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": DEFAULT_MAX_LOGPROBS}
    return {"input_ids": [_ids(MAX_MODEL_LEN - 2)] * count, "sampling_params": {"max_new_tokens": 1}, **scores}


def _long_chat() -> Json:
    """Returns a chat whose output has as many logprobs as a prompt may have. Only the context limits an output."""
    tokens = MAX_PROMPT_LOGPROBS // MAX_N // (DEFAULT_MAX_LOGPROBS + 1)
    scores = {"logprobs": True, "top_logprobs": DEFAULT_MAX_LOGPROBS}
    return {
        "messages": [{"role": "user", "content": "Hi"}],
        "n": MAX_N,
        "max_tokens": tokens,
        "ignore_eos": True,
        **scores,
    }


def _many_messages() -> Json:
    """Returns the longest allowed conversation, padded with fields that the chat template ignores."""
    message = {"role": "user", "content": "Hi", "notes": [{"text": _prose(20)}] * 50}
    return {"messages": [message] * MAX_MESSAGES, "return_token_strs": True}


def _long_response() -> Json:
    tool = {"type": "function", "name": "look", "description": _prose(BODY_BYTES)}
    scores = {"top_logprobs": DEFAULT_MAX_LOGPROBS, "include": ["message.output_text.logprobs"]}
    return {"input": "Hi", "tools": [tool], "tool_choice": "none", "max_output_tokens": 1000, "stream": True, **scores}


def _large_images() -> Json:
    file = io.BytesIO()
    Image.new("RGBA", (7000, 7000), (10, 20, 30, 40)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}] * 10
    return {"messages": [{"role": "user", "content": parts}]}


def _with_truncation(**fields: object) -> Json:
    return {"truncate_prompt_tokens": 64, **fields}


def _grpc_stream() -> Json:
    return {
        "prompt_token_ids": _ids(MAX_MODEL_LEN - 65),
        "n": MAX_N,
        "max_tokens": 64,
        "ignore_eos": True,
        "logprobs": True,
    }


HEAVY_REQUESTS = {
    "scores-streamed": HeavyRequest("text", "/v1/completions", lambda: _scored_prompt(stream=True)),
    "scores": HeavyRequest("text", "/v1/completions", lambda: _scored_prompt(stream=False)),
    "echo": HeavyRequest("text", "/v1/completions", lambda: {"prompt": _texts(), "echo": True, "max_tokens": 1}),
    "ids": HeavyRequest(
        "text", "/v1/completions", lambda: {"prompt": _id_lists(), "max_tokens": 1, "return_token_ids": True}
    ),
    "chat": HeavyRequest("text", "/v1/chat/completions", _long_chat),
    "responses": HeavyRequest("text", "/v1/responses", _long_response),
    "generate": HeavyRequest("text", "/generate", _scored_batch),
    "tokenize": HeavyRequest(
        "text", "/tokenize", lambda: {"prompt": "世" * TEXT_CHARACTERS, "return_token_strs": True}
    ),
    "messages": HeavyRequest("text", "/tokenize", _many_messages),
    "detokenize": HeavyRequest("text", "/detokenize", lambda: {"tokens": _ids(MAX_DETOKENIZE_TOKENS)}),
    "images": HeavyRequest("vision", "/tokenize", _large_images),
    "embeddings": HeavyRequest("vectors", "/v1/embeddings", lambda: _with_truncation(input=_id_lists())),
    "pooling": HeavyRequest("vectors", "/pooling", lambda: _with_truncation(input=[_ids(BODY_BYTES // 4)])),
    "classify": HeavyRequest("classifier", "/classify", lambda: _with_truncation(input=_id_lists())),
    "rerank": HeavyRequest("vectors", "/v1/rerank", lambda: _with_truncation(query="Why?", documents=_texts())),
    "score": HeavyRequest(
        "text", "/v1/score", lambda: {"query": _ids(2000), "items": [[1]] * 1024, "label_token_ids": [5, 6]}
    ),
    "grpc-generate": HeavyRequest("text", "Generate", _grpc_stream),
    "grpc-embed": HeavyRequest("vectors", "Embed", lambda: _with_truncation(input=_texts())),
}
