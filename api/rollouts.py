"""SGLang's `/generate`: its body, as completions, and its reply."""

import itertools
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shoal.api import pieces
from shoal.api.constraints import Constraints
from shoal.api.errors import ApiError, quoted
from shoal.api.frontend import Frontend
from shoal.api.job import Choice, Job, Prompt
from shoal.api.parsing import validate
from shoal.api.replies import Json, Reply
from shoal.api.schemas import MAX_CHOICES, Alternatives, CompletionBody, ForModel, ImageUrl, Schema
from shoal.engine.request import Request, Score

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


class CustomParams(Schema):
    return_top_p_token_ids: bool = False


class Item(Schema):
    """One prompt. In a batch, each of these fields may be a list with a value for each prompt."""

    rid: Rid | None = None
    sampling_params: dict[str, Any] = Field({})
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1, lt=2**31)
    top_logprobs_num: Alternatives = 0
    lora_path: str | None = None
    image_data: str | list[str] | None = None


class GenerateBody(ForModel):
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
class _Asked:
    item: Item
    rid: str


class GenerateReply(Reply):
    """Each chunk of a stream holds all of its choice so far."""

    def __init__(self, frontend: Frontend, content: dict[str, Any], history: list[int] | None = None) -> None:
        """`history` comes before each prompt."""
        self._history, self._in_session = history or [], history is not None
        self._grammars: dict[tuple[int, ...], str] = {}  # so that a batch's one schema is worked on once
        own = {key: value for key, value in content.items() if key in Item.model_fields and value is not None}
        self._body = body = validate(GenerateBody, {key: value for key, value in content.items() if key not in own})
        if body.return_routed_experts and not frontend.card.spec.mixture:
            raise ApiError("return_routed_experts needs a mixture of experts, and this model is dense")
        given = body.text if body.input_ids is None else body.input_ids
        batch = isinstance(given, list) and bool(given) and (body.text is not None or isinstance(given[0], list))
        prompts: list[Any] = list(given or ()) if batch else [given]
        if any(images) if isinstance(images := own.pop("image_data", None), list) else images:
            each = batch and isinstance(images, list)  # or else a list is one prompt's
            own["image_data"] = images if each else [images] * len(prompts)
        if uneven := [key for key, value in own.items() if isinstance(value, list) and len(value) != len(prompts)]:
            raise ApiError(f"{uneven[0]} must have one value, or one for each of the {len(prompts)} prompts")

        self._asked: dict[Choice, _Asked] = {}
        jobs: list[Job] = []
        for index, prompt in enumerate(prompts):
            item = validate(Item, {key: v[index] if isinstance(v, list) else v for key, v in own.items()})
            jobs.append(self._job(frontend, prompt, item, jobs[-1].logprobs if jobs else 0))
            for nth, choice in enumerate(jobs[-1].choices.values()):
                rid = item.rid or uuid.uuid4().hex
                if item.rid and batch and not isinstance(own["rid"], list):
                    rid += f"_{index}"
                if item.rid and jobs[-1].body.n > 1:
                    rid += f"_{nth}"
                choice.index, choice.rids = len(self._asked), {rid, item.rid or rid}
                self._asked[choice] = _Asked(item, rid)
            if len(self._asked) > MAX_CHOICES:
                raise ApiError(f"prompts times n is over the limit of {MAX_CHOICES}")
        self.job = replace(jobs[0], choices={choice.request.id: choice for choice in self._asked})
        self._many = batch or len(self._asked) > 1

    def parts(self) -> list[list[Request]]:
        """Each prompt may go to another replica."""
        return [list(own) for _, own in itertools.groupby(self.job.requests(), lambda request: id(request.prompt))]

    def content(self) -> Json | pieces.Lazy:
        if self._many:
            return pieces.Lazy(lambda: map(self._result, self._asked))
        (choice,) = self._asked
        return self._result(choice)

    def chunks(self, choice: Choice) -> list[Json]:
        return [self._result(choice) | ({"index": choice.index} if self._many else {})]

    def _job(self, frontend: Frontend, prompt: object, item: Item, logprobs_before: int) -> Job:
        body, params = self._body, {key: value for key, value in item.sampling_params.items() if value is not None}
        if not isinstance(custom := params.pop("custom_params", {}), dict):
            raise ApiError("custom_params must be an object", param="sampling_params")
        if unknown := params.keys() - _SAME - _RENAMED.keys() - _NO_EFFECT:
            raise ApiError(f"the sampling parameter {quoted(min(unknown))} is not supported", param="sampling_params")
        constraints = {name: params.pop(name, None) for name in ("json_schema", "regex", "ebnf")}
        if (which := tuple(map(id, constraints.values()))) not in self._grammars:
            self._grammars[which] = validate(Constraints, constraints).grammar()
        allowed = validate(CustomParams, custom).return_top_p_token_ids

        starts = [body.routed_experts_start_len] if body.return_routed_experts else []
        starts += [item.logprob_start_len] if item.return_logprob and item.logprob_start_len >= 0 else []
        fields = _DEFAULTS | {
            "prompt": [prompt],
            "lora_path": item.lora_path,
            "max_tokens": None if "max_new_tokens" not in item.sampling_params else frontend.card.context,
            "logprobs": item.top_logprobs_num if item.return_logprob or allowed or starts else None,
            **body.model_dump(include={"model", "stream", "priority", "cache_salt", "timeout"}),
            **{_RENAMED.get(key, key): value for key, value in params.items() if key not in _NO_EFFECT},
        }
        try:
            completion = validate(CompletionBody, fields)
        except ApiError as error:
            theirs = {ours: name for name, ours in _RENAMED.items()} | {"prompt": "text" if body.text else "input_ids"}
            name = theirs.get(error.param or "", error.param)
            raise ApiError(str(error).replace(error.param or "", name or "", 1), param=name) from None
        return frontend.job(
            "gen",
            completion,
            [self._with_images(frontend, completion.prompt[0], item.image_data)],
            _MAX_NEW_TOKENS,
            item.top_logprobs_num if starts else None,
            logprobs_before,
            self._grammars[which],
            scored_from=min(starts, default=0),
            as_sampled=True,
            report_allowed=allowed,
            report_experts=body.return_routed_experts,
        )

    def _with_images(self, frontend: Frontend, given: str | list[int], data: str | list[str] | None) -> Prompt:
        """As in SGLang, each may be bare base64. A text has one image token for each, and ids have them all."""
        if not data:
            return self._prompt(frontend, given)
        if self._in_session:
            raise ApiError("a session keeps only tokens, so it takes no image_data", param="image_data")
        listed = [data] if isinstance(data, str) else data
        urls = [ImageUrl(url=own if ":" in own[:8] else f"data:;base64,{own}") for own in listed]
        if isinstance(given, str):
            return frontend.images.in_text(given.split(frontend.images.token), urls, add_special_tokens=True)
        return frontend.images.in_tokens(given, urls)

    def _prompt(self, frontend: Frontend, given: str | list[int]) -> Prompt:
        if self._history and not given:
            return Prompt(self._history)
        return Prompt(self._history + frontend.prompt(given, add_special_tokens=not self._history, echo=False).tokens)

    def rid_of(self, choice: Choice) -> str:
        return self._asked[choice].rid

    def _result(self, choice: Choice) -> Json:
        asked, delta, prompt = self._asked[choice], choice.delta, choice.prompt
        meta: Json = {
            "id": asked.rid,
            "finish_reason": _finish(choice),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": choice.generated,
            "cached_tokens": choice.start.cached_tokens if choice.start else 0,
            "weight_version": choice.versions[-1]["version"],
            "weight_versions": choice.versions,
        }
        if choice.request.adapter:
            meta["adapter_id"] = choice.request.adapter
        if asked.item.return_logprob:
            start = asked.item.logprob_start_len if asked.item.logprob_start_len >= 0 else len(prompt.tokens)
            inputs = prompt.tokens[start:]
            meta |= self._logprobs(
                "input", inputs, lambda: itertools.chain([None], prompt.scores_from(start + 1)), asked.item
            )
            meta |= self._logprobs("output", delta.tokens, lambda: delta.scores, asked.item)
        if choice.finish_reason and choice.request.sampling.report_allowed:
            meta |= _allowed_tokens(delta.scores)
        if choice.finish_reason and self._body.return_routed_experts and choice.start:
            meta |= _routed_experts(prompt, delta.scores, self._body.routed_experts_start_len)
        ids = {"prompt_token_ids": prompt.tokens} if self._body.return_prompt_token_ids else {}
        return {"text": delta.text, "output_ids": delta.tokens, **ids, "meta_info": meta}

    def _logprobs(self, side: str, tokens: list[int], scores: Callable[[], Iterable[Score | None]], item: Item) -> Json:
        def entry(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
            return logprob, token, self.job.words.label(token) if self._body.return_text_in_logprobs else None

        def own() -> Iterator[object]:
            for token, score in zip(tokens, scores(), strict=False):
                yield entry(token, score.logprob if score else None)

        def tops() -> Iterator[object]:
            for score in itertools.islice(scores(), len(tokens)):
                yield score and [entry(*top) for top in score.top]

        fields: Json = {f"{side}_token_logprobs": pieces.array(own, len(tokens))}
        if item.top_logprobs_num:
            fields[f"{side}_top_logprobs"] = pieces.array(tops, len(tokens), item.top_logprobs_num)
        return fields


def _finish(choice: Choice) -> Json | None:
    if choice.finish_reason == "stop":
        return {"type": "stop", "matched": choice.stop_reason or choice.delta.tokens[-1]}
    if choice.finish_reason == "length":
        return {"type": "length", "length": choice.generated}
    if choice.finish_reason == "abort":
        return {"type": "abort", "message": "Aborted" if choice.start else "Abort before prefill"}
    return None


def _allowed_tokens(scores: Sequence[Score]) -> Json:
    def offsets() -> Iterator[bytes]:
        for end in itertools.accumulate((len(score.allowed) // 4 for score in scores), initial=0):
            yield struct.pack("i", end)

    return {
        "top_p_token_ids": pieces.Base64(lambda: (score.allowed for score in scores)),
        "top_p_token_offsets": pieces.Base64(offsets),
    }


def _routed_experts(prompt: Prompt, scores: Sequence[Score], start: int) -> Json:
    """Returns nothing if the prompt's rows are missing, as after an early abort."""
    if None in prompt.scores_from(max(start + 1, len(prompt.tokens) - 1)):
        return {}

    def experts() -> Iterator[bytes]:
        rows = itertools.chain(prompt.scores_from(start + 1), scores[max(0, start + 1 - len(prompt.tokens)) :])
        return (row.experts for row in rows if row)

    return {"routed_experts": pieces.Base64(experts), "routed_experts_start_len": start}
