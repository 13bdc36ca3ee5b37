"""Builds the bodies of `/generate` from prompts, and rollouts from its replies."""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shoal.client.http_client import Json

_MAX_CHOICES_PER_CALL = 1024
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
# The options that are not sampling parameters.
_TOP_LEVEL_OPTIONS = ("rid", "priority", "cache_salt", "timeout", "return_routed_experts", "lora_path")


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


def iter_generate_bodies(prompts: Any, options: Json) -> Iterator[Json]:
    """Yields the `/generate` bodies for one prompt or a batch. With a `seed`, prompt i is sampled with seed + i."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    is_single = isinstance(prompts, str) or (prompts and isinstance(prompts[0], int))
    prompts = [prompts] if is_single else list(prompts)
    sampling = {_SGLANG_NAMES.get(key, key): value for key, value in options.items() if key not in _TOP_LEVEL_OPTIONS}
    seed = sampling.pop("seed", None)
    n = sampling.get("n")
    batch_size = max(1, _MAX_CHOICES_PER_CALL // n) if isinstance(n, int) and n > 0 else _MAX_CHOICES_PER_CALL
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        seeded = None
        if seed is not None:
            seeded = [sampling | {"sampling_seed": seed + start + i} for i in range(len(batch))]
        yield {
            "text" if isinstance(batch[0], str) else "input_ids": batch,
            "sampling_params": seeded or sampling,
            "return_logprob": True,
            "return_prompt_token_ids": True,
            **{key: options[key] for key in _TOP_LEVEL_OPTIONS if key in options},
        }


def parse_rollout(result: Json) -> Rollout:
    """Converts one result of `/generate` to a rollout."""
    meta = result["meta_info"]
    return Rollout(
        text=result["text"],
        prompt_token_ids=result["prompt_token_ids"],
        token_ids=result["output_ids"],
        logprobs=[logprob for logprob, *_ in meta["output_token_logprobs"]],
        versions=[span["version"] for span in meta["weight_versions"] for _ in range(span["start"], span["end"])],
        finish_reason=meta["finish_reason"]["type"],
        routed_experts=array("i", base64.b64decode(meta["routed_experts"])) if "routed_experts" in meta else None,
        adapter_id=meta.get("adapter_id"),
    )
