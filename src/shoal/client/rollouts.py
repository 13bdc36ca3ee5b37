"""Builds the bodies of `/generate` from prompts, and rollouts from its replies."""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shoal.client.http_client import Json
from shoal.client.images import encode_chat_images, encode_prompt_images

_MAX_CHOICES_PER_CALL = 1024
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
# The options that go into the body as they are.
_TOP_LEVEL_OPTIONS = {"rid", "priority", "cache_salt", "timeout", "lora_path", "weight_version", "logprob_start_len"}
_TOP_LEVEL_OPTIONS |= {"return_routed_experts", "routed_experts_start_len"}
_TOP_LEVEL_OPTIONS |= {"tools", "documents", "chat_template_kwargs", "reasoning_effort"}
_TOP_LEVEL_OPTIONS |= {"add_generation_prompt", "continue_final_message"}
_CONVERTED_OPTIONS = {"seed", "images", "top_logprobs", "prompt_logprobs", "logprob_token_ids"}
_CONVERTED_OPTIONS |= {"prompt_logprob_token_ids"}

LogprobsById = dict[int, float]


@dataclass(frozen=True)
class Rollout:
    """One sampled continuation of a prompt, with what a trainer needs to learn from it."""

    text: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # each output token's logprob, after temperature
    versions: list[str]  # the weight version that generated each output token
    finish_reason: str  # "stop", "length" or "abort"
    routed_experts: "array[int] | None"  # [all the tokens but the last, layers, top_k], flat
    adapter_id: str | None = None  # the content id of the LoRA adapter that generated it
    # The rest are None unless they were asked for. These two have an entry for each output token.
    top_logprobs: list[LogprobsById] | None = None  # best first
    token_id_logprobs: list[LogprobsById] | None = None
    # These have one for each prompt token after the one at `logprob_start_len`, or none after an early abort.
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[LogprobsById] | None = None
    prompt_token_id_logprobs: list[LogprobsById] | None = None


class RolloutBatch:
    """The prompts and options of one `generate` or `chat`, which may take several calls of `/generate`."""

    def __init__(self, field: str, prompts: list[Any], is_single: bool, options: Json) -> None:
        """`field` is the body's name for the prompts. If `is_single`, the caller gave one prompt rather than a list."""
        self._field = field
        self._prompts = prompts
        self._options = options
        self._num_top = options.get("top_logprobs") or 0
        self._num_prompt_top = options.get("prompt_logprobs") or 0
        self._per_prompt: dict[str, list[Any]] = {}  # the body's fields that have a value for each prompt
        for name in ("images", "prompt_logprob_token_ids"):
            if options.get(name) is not None:
                values = [options[name]] if is_single else list(options[name])
                if len(values) != len(prompts):
                    raise ValueError(f"{name} needs one entry for each of the {len(prompts)} prompts")
                self._per_prompt[name] = values
        if "images" in self._per_prompt:
            self._per_prompt["image_data"] = list(map(encode_prompt_images, self._per_prompt.pop("images")))

    @classmethod
    def from_prompts(cls, prompts: Any, options: Json) -> "RolloutBatch":
        """Takes one prompt or a batch. A prompt is a text or token ids."""
        if hasattr(prompts, "tolist"):
            prompts = prompts.tolist()
        is_single = isinstance(prompts, str) or bool(prompts and isinstance(prompts[0], int))
        prompts = [prompts] if is_single else list(prompts)
        return cls("text" if prompts and isinstance(prompts[0], str) else "input_ids", prompts, is_single, options)

    @classmethod
    def from_chats(cls, chats: Any, options: Json) -> "RolloutBatch":
        """Takes one list of messages, or a batch of them."""
        is_single = bool(chats) and isinstance(chats[0], dict)
        return cls("messages", list(map(encode_chat_images, [chats] if is_single else chats)), is_single, options)

    def iter_bodies(self) -> Iterator[Json]:
        """Yields the body of each call. With a `seed`, prompt i is sampled with seed + i."""
        sampling = {
            _SGLANG_NAMES.get(key, key): value
            for key, value in self._options.items()
            if key not in _TOP_LEVEL_OPTIONS and key not in _CONVERTED_OPTIONS
        }
        seed = self._options.get("seed")
        n = sampling.get("n")
        batch_size = max(1, _MAX_CHOICES_PER_CALL // n) if isinstance(n, int) and n > 0 else _MAX_CHOICES_PER_CALL
        for start in range(0, len(self._prompts), batch_size):
            batch = self._prompts[start : start + batch_size]
            seeded = None
            if seed is not None:
                seeded = [sampling | {"sampling_seed": seed + start + i} for i in range(len(batch))]
            yield {
                self._field: batch,
                "sampling_params": seeded or sampling,
                "return_prompt_token_ids": True,
                **self._logprob_fields(),
                **{key: values[start : start + batch_size] for key, values in self._per_prompt.items()},
                **{
                    key: value
                    for key, value in self._options.items()
                    if key in _TOP_LEVEL_OPTIONS and value is not None
                },
            }

    def parse(self, result: Json) -> Rollout:
        """Converts one result of `/generate` to a rollout."""
        meta = result["meta_info"]
        prompt_logprobs = None
        if self._scores_prompt:
            prompt_logprobs = [logprob for logprob, *_ in meta["input_token_logprobs"] if logprob is not None]
        return Rollout(
            text=result["text"],
            prompt_token_ids=result["prompt_token_ids"],
            token_ids=result["output_ids"],
            logprobs=[logprob for logprob, *_ in meta["output_token_logprobs"]],
            versions=[span["version"] for span in meta["weight_versions"] for _ in range(span["start"], span["end"])],
            finish_reason=meta["finish_reason"]["type"],
            routed_experts=array("i", base64.b64decode(meta["routed_experts"])) if "routed_experts" in meta else None,
            adapter_id=meta.get("adapter_id"),
            top_logprobs=_by_id(meta.get("output_top_logprobs"), self._num_top),
            token_id_logprobs=_by_id(meta.get("output_token_ids_logprobs")),
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=_by_id(meta.get("input_top_logprobs"), self._num_prompt_top),
            prompt_token_id_logprobs=_by_id(meta.get("input_token_ids_logprobs")) if self._scores_prompt else None,
        )

    @property
    def _scores_prompt(self) -> bool:
        names = ("prompt_logprobs", "logprob_start_len", "prompt_logprob_token_ids")
        return any(self._options.get(name) is not None for name in names)

    def _logprob_fields(self) -> Json:
        fields: Json = {"return_logprob": True}
        # The route has one count for the prompt and the output, so `parse` cuts the other side's lists short.
        counts = (self._num_top, self._num_prompt_top)
        if any(counts):
            fields["top_logprobs_num"] = min(counts) if min(counts) < 0 else max(counts)
        if self._scores_prompt:
            fields["logprob_start_len"] = 0
        if self._options.get("logprob_token_ids") is not None:
            fields["token_ids_logprob"] = self._options["logprob_token_ids"]
        return fields


def _by_id(positions: list[Any] | None, count: int = -1) -> list[LogprobsById] | None:
    """Converts the first `count` entries, or all for -1, of each position that was scored."""
    if positions is None or not count:
        return None
    stop = None if count == -1 else count
    return [{token: logprob for logprob, token, _ in entries[:stop]} for entries in positions if entries is not None]
