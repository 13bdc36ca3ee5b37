"""SGLang's `/generate`: its body, as completions, and its reply."""

import itertools
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.frontend import Frontend
from shoal.api.grammar.constraints import StructuredOutputFields
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor, TokenizedPrompt
from shoal.api.outputs.replies import Json, Reply
from shoal.api.protocol.openai import (
    MAX_CHOICES,
    CompletionBody,
    ImageUrl,
    ModelScopedBody,
    NumTopLogprobs,
    StrictSchema,
)
from shoal.api.serialization import json_writer
from shoal.api.serialization.validation import validate_body
from shoal.engine.request import Logprob, Request

Rid = Annotated[str, Field(min_length=1, max_length=1024)]

# SGLang's names for a completion's fields.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
# The model's generation config has no say here: a trainer must know what it samples from.
_DEFAULTS = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_SAME = {"n", "stop", "stop_token_ids", "frequency_penalty", "presence_penalty", "logit_bias", "ignore_eos"}
_SAME |= {"skip_special_tokens", "json_schema", "regex", "ebnf", "logits_processors", *_DEFAULTS}
_NO_EFFECT = {"spaces_between_special_tokens"}  # as with any tokenizer.json in transformers
_MAX_NEW_TOKENS = 128


class GenerateCustomParams(StrictSchema):
    return_top_p_token_ids: bool = False


class GeneratePromptOptions(StrictSchema):
    """One prompt. In a batch, each of these fields may be a list with a value for each prompt."""

    rid: Rid | None = None
    sampling_params: dict[str, Any] = Field({})
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1, lt=2**31)
    top_logprobs_num: NumTopLogprobs = 0
    lora_path: str | None = None
    image_data: str | list[str] | None = None


class GenerateBody(ModelScopedBody):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    stream: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = Field(0, ge=0, lt=2**31)
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_hidden_states: Literal[False] = False
    priority: Any = None  # these three are a completion's
    cache_salt: Any = None
    timeout: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("give either text or input_ids")
        return self


@dataclass(frozen=True)
class _GenerateChoiceInfo:
    item: GeneratePromptOptions
    rid: str


class GenerateReply(Reply):
    """Each chunk of a stream holds all of its choice so far."""

    def __init__(self, frontend: Frontend, content: dict[str, Any], history: list[int] | None = None) -> None:
        """`history` comes before each prompt."""
        self._history, self._in_session = history or [], history is not None
        self._grammars: dict[tuple[int, ...], str] = {}  # so that a batch's one schema is worked on once
        own = {
            key: value
            for key, value in content.items()
            if key in GeneratePromptOptions.model_fields and value is not None
        }
        self._body = body = validate_body(
            GenerateBody, {key: value for key, value in content.items() if key not in own}
        )
        if body.return_routed_experts and not frontend.model_config.spec.moe:
            raise ApiError("return_routed_experts needs a mixture of experts, and this model is dense")
        given = body.text if body.input_ids is None else body.input_ids
        batch = isinstance(given, list) and bool(given) and (body.text is not None or isinstance(given[0], list))
        prompts: list[Any] = list(given or ()) if batch else [given]
        if any(images) if isinstance(images := own.pop("image_data", None), list) else images:
            each = batch and isinstance(images, list)  # or else a list is one prompt's
            own["image_data"] = images if each else [images] * len(prompts)
        if uneven := [key for key, value in own.items() if isinstance(value, list) and len(value) != len(prompts)]:
            raise ApiError(f"{uneven[0]} must have one value, or one for each of the {len(prompts)} prompts")

        self._asked: dict[ChoiceState, _GenerateChoiceInfo] = {}
        jobs: list[OutputProcessor] = []
        for index, prompt in enumerate(prompts):
            item = validate_body(
                GeneratePromptOptions, {key: v[index] if isinstance(v, list) else v for key, v in own.items()}
            )
            jobs.append(self._job(frontend, prompt, item, jobs[-1].num_prompt_logprobs if jobs else 0))
            for nth, choice in enumerate(jobs[-1].choices.values()):
                rid = item.rid or uuid.uuid4().hex
                if item.rid and batch and not isinstance(own["rid"], list):
                    rid += f"_{index}"
                if item.rid and jobs[-1].body.n > 1:
                    rid += f"_{nth}"
                choice.index, choice.rids = len(self._asked), {rid, item.rid or rid}
                self._asked[choice] = _GenerateChoiceInfo(item, rid)
            if len(self._asked) > MAX_CHOICES:
                raise ApiError(f"prompts times n is over the limit of {MAX_CHOICES}")
        self.output_processor = replace(jobs[0], choices={choice.request.id: choice for choice in self._asked})
        self._many = batch or len(self._asked) > 1

    def group_requests(self) -> list[list[Request]]:
        """Each prompt may go to another replica."""
        return [
            list(own)
            for _, own in itertools.groupby(self.output_processor.requests(), lambda request: id(request.prompt))
        ]

    def build_body(self) -> Json | json_writer.LazyArray:
        if self._many:
            return json_writer.LazyArray(lambda: map(self._result, self._asked))
        (choice,) = self._asked
        return self._result(choice)

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        return [self._result(choice) | ({"index": choice.index} if self._many else {})]

    def _job(
        self, frontend: Frontend, prompt: object, item: GeneratePromptOptions, logprobs_before: int
    ) -> OutputProcessor:
        body, params = self._body, {key: value for key, value in item.sampling_params.items() if value is not None}
        if not isinstance(custom := params.pop("custom_params", {}), dict):
            raise ApiError("custom_params must be an object", param="sampling_params")
        if unknown := params.keys() - _SAME - _RENAMED.keys() - _NO_EFFECT:
            raise ApiError(
                f"the sampling parameter {quote_for_error(min(unknown))} is not supported", param="sampling_params"
            )
        constraints = {name: params.pop(name, None) for name in ("json_schema", "regex", "ebnf")}
        if (which := tuple(map(id, constraints.values()))) not in self._grammars:
            self._grammars[which] = validate_body(StructuredOutputFields, constraints).build_grammar()
        allowed = validate_body(GenerateCustomParams, custom).return_top_p_token_ids

        starts = [body.routed_experts_start_len] if body.return_routed_experts else []
        starts += [item.logprob_start_len] if item.return_logprob and item.logprob_start_len >= 0 else []
        fields = _DEFAULTS | {
            "prompt": [prompt],
            "lora_path": item.lora_path,
            "max_tokens": None if "max_new_tokens" not in item.sampling_params else frontend.model_config.max_model_len,
            "logprobs": item.top_logprobs_num if item.return_logprob or allowed or starts else None,
            **body.model_dump(include={"model", "stream", "priority", "cache_salt", "timeout"}),
            **{_RENAMED.get(key, key): value for key, value in params.items() if key not in _NO_EFFECT},
        }
        try:
            completion = validate_body(CompletionBody, fields)
        except ApiError as error:
            theirs = {ours: name for name, ours in _RENAMED.items()} | {"prompt": "text" if body.text else "input_ids"}
            name = theirs.get(error.param or "", error.param)
            raise ApiError(str(error).replace(error.param or "", name or "", 1), param=name) from None
        return frontend.prepare_requests(
            "gen",
            completion,
            [self._with_images(frontend, completion.prompt[0], item.image_data)],
            _MAX_NEW_TOKENS,
            item.top_logprobs_num if starts else None,
            logprobs_before,
            self._grammars[which],
            prompt_logprobs_start=min(starts, default=0),
            processed_logprobs=True,
            return_allowed_tokens=allowed,
            return_routed_experts=body.return_routed_experts,
        )

    def _with_images(self, frontend: Frontend, given: str | list[int], data: str | list[str] | None) -> TokenizedPrompt:
        """As in SGLang, each may be bare base64. A text has one image token for each, and ids have them all."""
        if not data:
            return self._prompt(frontend, given)
        if self._in_session:
            raise ApiError("a session keeps only tokens, so it takes no image_data", param="image_data")
        listed = [data] if isinstance(data, str) else data
        urls = [ImageUrl(url=own if ":" in own[:8] else f"data:;base64,{own}") for own in listed]
        if isinstance(given, str):
            return frontend.image_prompts.build_from_text(
                given.split(frontend.image_prompts.image_token), urls, add_special_tokens=True
            )
        return frontend.image_prompts.build_from_tokens(given, urls)

    def _prompt(self, frontend: Frontend, given: str | list[int]) -> TokenizedPrompt:
        if self._history and not given:
            return TokenizedPrompt(self._history)
        return TokenizedPrompt(
            self._history + frontend.build_prompt(given, add_special_tokens=not self._history, echo=False).tokens
        )

    def get_rid(self, choice: ChoiceState) -> str:
        return self._asked[choice].rid

    def _result(self, choice: ChoiceState) -> Json:
        asked, delta, prompt = self._asked[choice], choice.delta, choice.prompt
        meta: Json = {
            "id": asked.rid,
            "finish_reason": _finish(choice),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": choice.num_output_tokens,
            "cached_tokens": choice.start_info.cached_tokens if choice.start_info else 0,
            "weight_version": choice.weight_versions[-1]["version"],
            "weight_versions": choice.weight_versions,
        }
        if choice.request.adapter:
            meta["adapter_id"] = choice.request.adapter
        if asked.item.return_logprob:
            start = asked.item.logprob_start_len if asked.item.logprob_start_len >= 0 else len(prompt.tokens)
            inputs = prompt.tokens[start:]
            meta |= self._logprobs(
                "input", inputs, lambda: itertools.chain([None], prompt.iter_logprobs(start + 1)), asked.item
            )
            meta |= self._logprobs("output", delta.tokens, lambda: delta.logprobs, asked.item)
        if choice.finish_reason and choice.request.sampling.return_allowed_tokens:
            meta |= _allowed_tokens(delta.logprobs)
        if choice.finish_reason and self._body.return_routed_experts and choice.start_info:
            meta |= _routed_experts(prompt, delta.logprobs, self._body.routed_experts_start_len)
        ids = {"prompt_token_ids": prompt.tokens} if self._body.return_prompt_token_ids else {}
        return {"text": delta.text, "output_ids": delta.tokens, **ids, "meta_info": meta}

    def _logprobs(
        self, side: str, tokens: list[int], scores: Callable[[], Iterable[Logprob | None]], item: GeneratePromptOptions
    ) -> Json:
        def entry(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
            return (
                logprob,
                token,
                self.output_processor.vocabulary.token_text(token) if self._body.return_text_in_logprobs else None,
            )

        def own() -> Iterator[object]:
            for token, score in zip(tokens, scores(), strict=False):
                yield entry(token, score.logprob if score else None)

        def tops() -> Iterator[object]:
            for score in itertools.islice(scores(), len(tokens)):
                yield score and [entry(*top) for top in score.top_logprobs]

        fields: Json = {f"{side}_token_logprobs": json_writer.build_array(own, len(tokens))}
        if item.top_logprobs_num:
            fields[f"{side}_top_logprobs"] = json_writer.build_array(tops, len(tokens), item.top_logprobs_num)
        return fields


def _finish(choice: ChoiceState) -> Json | None:
    if choice.finish_reason == "stop":
        return {"type": "stop", "matched": choice.stop_reason or choice.delta.tokens[-1]}
    if choice.finish_reason == "length":
        return {"type": "length", "length": choice.num_output_tokens}
    if choice.finish_reason == "abort":
        return {"type": "abort", "message": "Aborted" if choice.start_info else "Abort before prefill"}
    return None


def _allowed_tokens(scores: Sequence[Logprob]) -> Json:
    def offsets() -> Iterator[bytes]:
        for end in itertools.accumulate((len(score.allowed_token_ids) // 4 for score in scores), initial=0):
            yield struct.pack("i", end)

    return {
        "top_p_token_ids": json_writer.LazyBase64(lambda: (score.allowed_token_ids for score in scores)),
        "top_p_token_offsets": json_writer.LazyBase64(offsets),
    }


def _routed_experts(prompt: TokenizedPrompt, scores: Sequence[Logprob], start: int) -> Json:
    """Returns nothing if the prompt's rows are missing, as after an early abort."""
    if None in prompt.iter_logprobs(max(start + 1, len(prompt.tokens) - 1)):
        return {}

    def experts() -> Iterator[bytes]:
        rows = itertools.chain(prompt.iter_logprobs(start + 1), scores[max(0, start + 1 - len(prompt.tokens)) :])
        return (row.routed_experts for row in rows if row)

    return {"routed_experts": json_writer.LazyBase64(experts), "routed_experts_start_len": start}
