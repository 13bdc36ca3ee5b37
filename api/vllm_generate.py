"""vLLM's `/inference/v1/generate`, which takes and returns token ids, and SkyRL's variant with routed experts."""

import base64
import uuid
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field, StrictInt

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.frontend import Frontend
from shoal.api.outputs.output_processor import ChoiceDelta, ChoiceState
from shoal.api.outputs.replies import Json, OpenAIReply, name_token_by_id
from shoal.api.protocol.openai import CompletionBody, ModelScopedBody
from shoal.api.serialization.json_writer import ENTRIES_PER_CHUNK, build_array
from shoal.api.serialization.validation import validate_body
from shoal.api.sglang_generate import check_routes_experts, iter_routed_experts
from shoal.engine.request import Logprob

# The model's generation config supplies no defaults here.
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# The sampling parameters that mean what a completion's fields of these names do.
_COMPLETION_NAMES = {
    *_DEFAULTS,
    *("n", "max_tokens", "min_tokens", "seed", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("logprobs", "prompt_logprobs", "logprob_token_ids", "structured_outputs"),
}
# These concern only text and routed experts, which this route does not return, or vLLM's own data structures.
_NO_EFFECT = {
    *("detokenize", "spaces_between_special_tokens", "routed_experts_prompt_start", "return_token_ids"),
    *("output_kind", "flat_logprobs", "skip_clone"),
}


class TokenGenerateBody(ModelScopedBody):
    """The body of `/inference/v1/generate`."""

    token_ids: list[StrictInt] = Field(min_length=1, fail_fast=True)
    sampling_params: dict[str, Any]
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex, max_length=256)  # for `/abort_requests`
    return_token_ids: bool = False  # the prompt's, since the output's are always returned
    # These are validated as a completion's:
    stream: Any = None
    stream_options: Any = None
    priority: Any = None
    cache_salt: Any = None
    timeout: Any = None
    weight_version: Any = None

    def as_completion(self) -> CompletionBody:
        """Returns a completion with the same meaning. Raises ApiError for a sampling parameter that it lacks."""
        given = {key: value for key, value in self.sampling_params.items() if value is not None}
        if unknown := given.keys() - _COMPLETION_NAMES - _NO_EFFECT:
            raise ApiError(
                f"the sampling parameter {quote_for_error(min(unknown))} is not supported", param="sampling_params"
            )
        sampling = {key: given[key] for key in given.keys() & _COMPLETION_NAMES}
        shared = self.model_dump(exclude={"token_ids", "sampling_params", "request_id"})
        return validate_body(CompletionBody, _DEFAULTS | sampling | shared | {"prompt": [self.token_ids]})


class TokenGenerateReply(OpenAIReply):
    """The reply of `/inference/v1/generate`."""

    body_object = chunk_object = "generate"

    def __init__(self, frontend: Frontend, content: Json, **params: Any) -> None:
        """Prepares the call. `params` are further fields of `SamplingParams`."""
        body = validate_body(TokenGenerateBody, content)
        completion = body.as_completion()
        # A trainer needs the tokens that top-k and top-p allowed, to normalize its own logprobs as these are.
        truncates = (completion.top_k or 0) > 0 or completion.top_p != 1 or completion.min_p != 0
        self._returns_masks = truncates and completion.logprobs is not None and frontend.reports_processed_logprobs
        processor = frontend.prepare_requests(
            "gen",
            completion,
            [frontend.build_prompt(body.token_ids, add_special_tokens=False, echo=False)],
            None,
            completion.prompt_logprobs,
            return_allowed_tokens=self._returns_masks,
            **params,
        )
        super().__init__(processor)
        self._request_id = body.request_id
        for choice in processor.choices.values():
            choice.rids = {body.request_id}

    def _format_choice(self, choice: ChoiceState, reply: Json) -> Json:
        reply["request_id"] = self._request_id
        return super()._format_choice(choice, reply)

    def _format_content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        def entries() -> Iterator[Json]:
            return map(_format_logprob, delta.tokens, delta.logprobs)

        def masks() -> Iterator[list[int]]:
            return (array("i", score.allowed_token_ids).tolist() for score in delta.logprobs)

        count = len(delta.tokens)
        content: Json = {"index": choice.index, "token_ids": delta.tokens, "logprobs": None, "sampling_mask": None}
        if self._num_top_logprobs is not None:
            content["logprobs"] = {"content": build_array(entries, count, 2 + self._max_alternatives)}
        if self._returns_masks:
            content["sampling_mask"] = build_array(masks, count, ENTRIES_PER_CHUNK)
        return content

    def _prompt_holder(self, reply: Json, choice: Json) -> Json:
        return reply


class RoutedExpertsReply(TokenGenerateReply):
    """The reply of SkyRL's `/skyrl/v1/generate`, which adds the experts of every token but the last."""

    def __init__(self, frontend: Frontend, content: Json) -> None:
        spec = frontend.model_config.spec
        check_routes_experts(spec)
        assert spec.moe
        self._row_shape = (len(spec.layers), spec.moe.routing.top_k)
        params = content.get("sampling_params")
        if not isinstance(params, dict) or params.get("n", 1) != 1 or content.get("stream"):
            raise ApiError("this route needs sampling_params with an n of 1, and does not stream")
        # The engine reports experts with each logprob.
        with_logprobs = content | {"sampling_params": params | {"logprobs": params.get("logprobs") or 0}}
        super().__init__(frontend, with_logprobs, return_routed_experts=True, routed_experts_start=0)

    def _format_content(self, choice: ChoiceState, delta: ChoiceDelta) -> Json:
        rows = b"".join(iter_routed_experts(choice.prompt, delta.logprobs, 0))
        experts = np.frombuffer(rows, np.int32).reshape(-1, *self._row_shape)
        # SkyRL takes only the smallest of these types that holds the ids.
        compact = experts.astype(np.uint8 if experts.max(initial=0) < 256 else np.int16)
        packed = {"data": base64.b64encode(compact.tobytes()).decode(), "shape": compact.shape}
        return super()._format_content(choice, delta) | {"routed_experts": packed | {"dtype": compact.dtype.name}}


def _format_logprob(token: int, score: Logprob) -> Json:
    """Returns one position's logprobs. The sampled token also comes first among its `top_logprobs`."""
    ranks = {other: rank for rank, (other, _) in enumerate(score.top_logprobs, 1)}
    sampled = _format_token(token, score.logprob, score.rank)
    others = [_format_token(other, value, ranks.get(other)) for other, value in score.alternatives if other != token]
    return sampled | {"top_logprobs": [sampled, *others]}


def _format_token(token: int, logprob: float, rank: int | None) -> Json:
    """Names the token both as vLLM does from 0.32 on, and as it did before."""
    return {"token_id": token, "token": name_token_by_id(token), "logprob": logprob, "rank": rank}
