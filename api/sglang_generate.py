"""Serves SGLang's `/generate`, by converting its body to completions and formatting their output."""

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
    ChatBody,
    CompletionBody,
    Conversation,
    ImageUrl,
    ModelScopedBody,
    NumTopLogprobs,
    StrictSchema,
    TokenIds,
)
from shoal.api.serialization import json_writer
from shoal.api.serialization.validation import validate_body
from shoal.engine.request import Logprob, Request
from shoal.models.spec.decoder import DecoderSpec

Rid = Annotated[str, Field(min_length=1, max_length=1024)]

# A completion's name for each sampling parameter that SGLang names differently.
_COMPLETION_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
# The model's generation config is not used here, since a trainer must know what it samples from.
_DEFAULTS = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_SAME_NAMES = {"n", "stop", "stop_token_ids", "frequency_penalty", "presence_penalty", "logit_bias", "ignore_eos"}
_SAME_NAMES |= {"skip_special_tokens", "json_schema", "regex", "ebnf", "logits_processors", *_DEFAULTS}
_NO_EFFECT = {"spaces_between_special_tokens"}  # as with any tokenizer.json in transformers
_DEFAULT_MAX_NEW_TOKENS = 128
# The options for which one prompt's value is itself a list, each with the depth of its lists.
_LIST_DEPTHS = {"token_ids_logprob": 1, "prompt_logprob_token_ids": 2}


class GenerateCustomParams(StrictSchema):
    """The `custom_params` of `sampling_params`."""

    return_top_p_token_ids: bool = False


class GeneratePromptOptions(StrictSchema):
    """The options of one prompt. In a batch, each of these fields may be a list with a value for each prompt."""

    rid: Rid | None = None
    sampling_params: dict[str, Any] = Field({})
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1, lt=2**31)
    top_logprobs_num: NumTopLogprobs = 0
    token_ids_logprob: TokenIds = Field([])
    # vLLM's field. It takes the place of `token_ids_logprob` for the prompt, with a row for each token that is scored.
    prompt_logprob_token_ids: list[TokenIds] = Field([], fail_fast=True)
    lora_path: str | None = None
    image_data: str | list[str] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.token_ids_logprob and not self.return_logprob:
            raise ValueError("token_ids_logprob needs return_logprob")
        if self.prompt_logprob_token_ids and not self.scores_prompt:
            raise ValueError("prompt_logprob_token_ids needs return_logprob and logprob_start_len")
        return self

    @property
    def scores_prompt(self) -> bool:
        return self.return_logprob and self.logprob_start_len >= 0

    @property
    def prompt_id_rows(self) -> tuple[tuple[int, ...], ...]:
        """The value of `SamplingParams.prompt_logprob_token_ids`."""
        rows = self.prompt_logprob_token_ids or [self.token_ids_logprob]
        return tuple(map(tuple, rows)) if self.scores_prompt and any(rows) else ()


class GenerateBody(ModelScopedBody):
    """The fields of `/generate` that apply to the whole call."""

    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    messages: list[Any] | None = None  # one chat or a batch, which SGLang's own route does not take
    stream: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = Field(0, ge=0, lt=2**31)
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_hidden_states: Literal[False] = False
    priority: Any = None  # these four are validated as a completion's
    cache_salt: Any = None
    timeout: Any = None
    weight_version: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(given is not None for given in (self.text, self.input_ids, self.messages)) != 1:
            raise ValueError("give either text or input_ids, or else messages")
        return self


@dataclass(frozen=True)
class _GenerateChoiceInfo:
    """The options of a choice's prompt, and the choice's id in the reply."""

    item: GeneratePromptOptions
    rid: str


class GenerateReply(Reply):
    """The reply of `/generate`. Each chunk of a stream holds all of its choice's output so far."""

    def __init__(self, frontend: Frontend, content: dict[str, Any], history: list[int] | None = None) -> None:
        """Prepares the call. In a session, `history` is the tokens that come before each prompt."""
        self._history = history or []
        self._in_session = history is not None
        self._grammars: dict[tuple[int, ...], str] = {}  # so that a batch's one schema is worked on once
        options = {
            key: value
            for key, value in content.items()
            if key in GeneratePromptOptions.model_fields and value is not None
        }
        chat_fields = Conversation.model_fields.keys() - {"messages"} if content.get("messages") else set()
        self._chat_options = {key: content[key] for key in chat_fields & content.keys()}
        others = {key: value for key, value in content.items() if key not in options and key not in chat_fields}
        body = validate_body(GenerateBody, others)
        self._body = body
        if body.return_routed_experts:
            check_routes_experts(frontend.model_config.spec)
        if body.messages is not None and (self._in_session or options.get("image_data")):
            raise ApiError("messages go with neither a session nor image_data", param="messages")
        given = next(value for value in (body.text, body.input_ids, body.messages) if value is not None)
        is_batch = isinstance(given, list) and bool(given) and (body.text is not None or isinstance(given[0], list))
        prompts: list[Any] = list(given) if is_batch else [given]

        self._choice_info: dict[ChoiceState, _GenerateChoiceInfo] = {}
        processors: list[OutputProcessor] = []
        shares_rid = is_batch and not isinstance(options.get("rid"), list)
        for index, item in enumerate(_iter_prompt_options(options, len(prompts), is_batch)):
            logprobs_before = processors[-1].num_prompt_logprobs if processors else 0
            processors.append(self._prepare_prompt(frontend, prompts[index], item, logprobs_before))
            self._add_choices(processors[-1], item, f"_{index}" if shares_rid else "")
        choices = {choice.request.id: choice for choice in self._choice_info}
        self.output_processor = replace(processors[0], choices=choices)
        self._returns_list = is_batch or len(choices) > 1

    def _add_choices(self, processor: OutputProcessor, item: GeneratePromptOptions, rid_suffix: str) -> None:
        """Numbers one prompt's choices within the whole call, and gives each a distinct rid."""
        for sample_index, choice in enumerate(processor.choices.values()):
            rid = item.rid + rid_suffix if item.rid else uuid.uuid4().hex
            if item.rid and processor.body.n > 1:
                rid += f"_{sample_index}"
            choice.index = len(self._choice_info)
            choice.rids = {rid, item.rid or rid}
            self._choice_info[choice] = _GenerateChoiceInfo(item, rid)
        if len(self._choice_info) > MAX_CHOICES:
            raise ApiError(f"prompts times n is over the limit of {MAX_CHOICES}")

    def group_requests(self) -> list[list[Request]]:
        """Returns one group for each prompt, so that each may go to another replica."""
        by_prompt = itertools.groupby(self.output_processor.requests(), lambda request: id(request.prompt))
        return [list(requests) for _, requests in by_prompt]

    def build_body(self) -> Json | json_writer.LazyArray:
        if self._returns_list:
            return json_writer.LazyArray(lambda: map(self._format_result, self._choice_info))
        (choice,) = self._choice_info
        return self._format_result(choice)

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        return [self._format_result(choice) | ({"index": choice.index} if self._returns_list else {})]

    def _prepare_prompt(
        self, frontend: Frontend, prompt: object, item: GeneratePromptOptions, logprobs_before: int
    ) -> OutputProcessor:
        """Prepares one prompt's requests, as a completion or a chat with the same sampling parameters."""
        body = self._body
        params = {key: value for key, value in item.sampling_params.items() if value is not None}
        custom = params.pop("custom_params", {})
        if not isinstance(custom, dict):
            raise ApiError("custom_params must be an object", param="sampling_params")
        if unknown := params.keys() - _SAME_NAMES - _COMPLETION_NAMES.keys() - _NO_EFFECT:
            raise ApiError(
                f"the sampling parameter {quote_for_error(min(unknown))} is not supported", param="sampling_params"
            )
        constraints = {name: params.pop(name, None) for name in ("json_schema", "regex", "ebnf")}
        grammar_key = tuple(map(id, constraints.values()))
        if grammar_key not in self._grammars:
            self._grammars[grammar_key] = validate_body(StructuredOutputFields, constraints).build_grammar()
        returns_allowed_tokens = validate_body(GenerateCustomParams, custom).return_top_p_token_ids

        has_logprobs = item.return_logprob or returns_allowed_tokens or body.return_routed_experts
        fields = _DEFAULTS | {
            "lora_path": item.lora_path,
            "max_tokens": None if "max_new_tokens" not in item.sampling_params else frontend.model_config.max_model_len,
            **body.model_dump(include={"model", "stream", "priority", "cache_salt", "timeout", "weight_version"}),
            **{_COMPLETION_NAMES.get(key, key): value for key, value in params.items() if key not in _NO_EFFECT},
        }
        try:
            completion: CompletionBody | ChatBody
            if body.messages is None:
                completion = validate_body(CompletionBody, fields | {"prompt": [prompt]})
            else:
                completion = validate_body(ChatBody, fields | self._chat_options | {"messages": prompt})
        except ApiError as error:
            sglang_names = {completion_name: name for name, completion_name in _COMPLETION_NAMES.items()} | {
                "prompt": "text" if body.text else "input_ids"
            }
            name = sglang_names.get(error.param or "", error.param)
            raise ApiError(str(error).replace(error.param or "", name or "", 1), param=name) from None
        if isinstance(completion, ChatBody):
            tokenized, _ = frontend.build_chat_prompt(completion)
        else:
            tokenized = self._build_prompt(frontend, completion.prompt[0], item.image_data)
        return frontend.prepare_requests(
            "gen",
            completion,
            [tokenized],
            _DEFAULT_MAX_NEW_TOKENS,
            item.top_logprobs_num if item.scores_prompt else None,
            logprobs_before,
            self._grammars[grammar_key],
            logprobs=item.top_logprobs_num if has_logprobs else None,
            logprob_token_ids=tuple(item.token_ids_logprob),
            prompt_logprobs_start=max(0, item.logprob_start_len),
            prompt_logprob_token_ids=item.prompt_id_rows,
            # SGLang's logprobs have one meaning, whatever `--logprobs-mode` is.
            processed_logprobs=True,
            truncated_logprobs=False,
            return_logits=False,
            return_allowed_tokens=returns_allowed_tokens,
            return_routed_experts=body.return_routed_experts,
            routed_experts_start=body.routed_experts_start_len if body.return_routed_experts else None,
        )

    def _build_prompt(
        self, frontend: Frontend, given: str | list[int], data: str | list[str] | None
    ) -> TokenizedPrompt:
        """Builds a prompt with its images, if it has any.

        As in SGLang, an image may be bare base64. A text has one image token for each image, and token ids have all of
        each image's tokens.
        """
        if not data:
            return self._build_text_prompt(frontend, given)
        if self._in_session:
            raise ApiError("a session keeps only tokens, so it takes no image_data", param="image_data")
        listed = [data] if isinstance(data, str) else data
        urls = [ImageUrl(url=image if ":" in image[:8] else f"data:;base64,{image}") for image in listed]
        if isinstance(given, str):
            return frontend.image_prompts.build_from_text(
                given.split(frontend.image_prompts.image_token), urls, add_special_tokens=True
            )
        return frontend.image_prompts.build_from_tokens(given, urls)

    def _build_text_prompt(self, frontend: Frontend, given: str | list[int]) -> TokenizedPrompt:
        if self._history and not given:
            return TokenizedPrompt(self._history)
        return TokenizedPrompt(
            self._history + frontend.build_prompt(given, add_special_tokens=not self._history, echo=False).tokens
        )

    def get_rid(self, choice: ChoiceState) -> str:
        """Returns the id under which the reply lists a choice."""
        return self._choice_info[choice].rid

    def _format_result(self, choice: ChoiceState) -> Json:
        info = self._choice_info[choice]
        delta = choice.delta
        prompt = choice.prompt
        meta: Json = {
            "id": info.rid,
            "finish_reason": _format_finish_reason(choice),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": choice.num_output_tokens,
            "cached_tokens": choice.prefill_result.cached_tokens if choice.prefill_result else 0,
            "weight_version": choice.weight_versions[-1]["version"],
            "weight_versions": choice.weight_versions,
        }
        if choice.request.adapter:
            meta["adapter_id"] = choice.request.adapter
        if info.item.return_logprob:
            start = info.item.logprob_start_len if info.item.logprob_start_len >= 0 else len(prompt.tokens)
            inputs = prompt.tokens[start:]
            meta |= self._format_logprobs(
                "input", inputs, lambda: itertools.chain([None], prompt.iter_logprobs(start + 1)), info.item
            )
            meta |= self._format_logprobs("output", delta.tokens, lambda: delta.logprobs, info.item)
        if choice.finish_reason and choice.request.sampling.return_allowed_tokens:
            meta |= _format_allowed_tokens(delta.logprobs)
        if choice.finish_reason and self._body.return_routed_experts and choice.prefill_result:
            meta |= _format_routed_experts(prompt, delta.logprobs, self._body.routed_experts_start_len)
        ids = {"prompt_token_ids": prompt.tokens} if self._body.return_prompt_token_ids else {}
        return {"text": delta.text, "output_ids": delta.tokens, **ids, "meta_info": meta}

    def _format_logprobs(
        self, side: str, tokens: list[int], scores: Callable[[], Iterable[Logprob | None]], item: GeneratePromptOptions
    ) -> Json:
        """Returns the logprob fields of `meta_info` for one side, "input" or "output"."""

        def entry(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
            if self._body.return_text_in_logprobs:
                return logprob, token, self.output_processor.vocabulary.token_text(token)
            return logprob, token, None

        def token_entries() -> Iterator[object]:
            for token, score in zip(tokens, scores(), strict=False):
                yield entry(token, score.logprob if score else None)

        def list_array(pairs_of: Callable[[Logprob], list[tuple[int, float]]], width: int) -> object:
            """Returns each position's entries for one of the lists in a `Logprob`."""

            def lists() -> Iterator[object]:
                for score in itertools.islice(scores(), len(tokens)):
                    yield score and [entry(*pair) for pair in pairs_of(score)]

            return json_writer.build_array(lists, len(tokens), width)

        fields: Json = {f"{side}_token_logprobs": json_writer.build_array(token_entries, len(tokens))}
        if num_top := item.top_logprobs_num:
            width = json_writer.ENTRIES_PER_CHUNK if num_top == -1 else num_top
            fields[f"{side}_top_logprobs"] = list_array(lambda score: score.top_logprobs, width)
        id_rows = item.prompt_logprob_token_ids if side == "input" else []
        if num_ids := max(map(len, id_rows), default=len(item.token_ids_logprob)):
            fields[f"{side}_token_ids_logprobs"] = list_array(lambda score: score.token_id_logprobs, num_ids)
        return fields


def _iter_prompt_options(options: Json, num_prompts: int, is_batch: bool) -> Iterator[GeneratePromptOptions]:
    """Yields each prompt's options. An option that is a list has a value for each prompt."""
    options = dict(options)
    images = options.pop("image_data", None)
    has_images = any(images) if isinstance(images, list) else bool(images)
    if has_images:
        is_per_prompt = is_batch and isinstance(images, list)  # outside a batch, a list is one prompt's images
        options["image_data"] = images if is_per_prompt else [images] * num_prompts
    for key, depth in _LIST_DEPTHS.items():
        if key in options and not (is_batch and _is_deeper(options[key], depth)):
            options[key] = [options[key]] * num_prompts
    for key, value in options.items():
        if isinstance(value, list) and len(value) != num_prompts:
            raise ApiError(f"{key} must have one value, or one for each of the {num_prompts} prompts")
    for index in range(num_prompts):
        values = {key: value[index] if isinstance(value, list) else value for key, value in options.items()}
        yield validate_body(GeneratePromptOptions, values)


def _is_deeper(value: object, depth: int) -> bool:
    """Returns whether `value` has more than `depth` levels of lists."""
    return isinstance(value, list) and (depth == 0 or any(_is_deeper(member, depth - 1) for member in value))


def _format_finish_reason(choice: ChoiceState) -> Json | None:
    if choice.finish_reason == "stop":
        return {"type": "stop", "matched": choice.stop_reason or choice.delta.tokens[-1]}
    if choice.finish_reason == "length":
        return {"type": "length", "length": choice.num_output_tokens}
    if choice.finish_reason == "abort":
        return {"type": "abort", "message": "Aborted" if choice.prefill_result else "Abort before prefill"}
    return None


def _format_allowed_tokens(scores: Sequence[Logprob]) -> Json:
    """Returns the ids that sampling allowed at each step, end to end, and each step's offset, as base64 of int32."""

    def offsets() -> Iterator[bytes]:
        for end in itertools.accumulate((len(score.allowed_token_ids) // 4 for score in scores), initial=0):
            yield struct.pack("i", end)

    return {
        "top_p_token_ids": json_writer.LazyBase64(lambda: (score.allowed_token_ids for score in scores)),
        "top_p_token_offsets": json_writer.LazyBase64(offsets),
    }


def check_routes_experts(spec: DecoderSpec) -> None:
    """Raises ApiError unless the model can report its routed experts."""
    if not spec.is_native:
        raise ApiError("return_routed_experts needs a native model, and transformers runs this one")
    if not spec.moe:
        raise ApiError("return_routed_experts needs a mixture of experts, and this model is dense")


def iter_routed_experts(prompt: TokenizedPrompt, scores: Sequence[Logprob], start: int) -> Iterator[bytes]:
    """Yields the routed experts of each token from `start` on, but the last."""
    rows = itertools.chain(prompt.iter_logprobs(start + 1), scores[max(0, start + 1 - len(prompt.tokens)) :])
    return (row.routed_experts for row in rows if row)


def _format_routed_experts(prompt: TokenizedPrompt, scores: Sequence[Logprob], start: int) -> Json:
    """Returns the routed experts of each token from `start` on, or nothing if an abort lost the prompt's."""
    if None in prompt.iter_logprobs(max(start + 1, len(prompt.tokens) - 1)):
        return {}
    experts = json_writer.LazyBase64(lambda: iter_routed_experts(prompt, scores, start))
    return {"routed_experts": experts, "routed_experts_start_len": start}
