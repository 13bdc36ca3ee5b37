"""From prompts to the bodies of `/generate`, and from its replies to rollouts."""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shoal.client.http_client import Json

_CHOICES = 1024  # in one call
_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_FOR_THE_CALL = ("rid", "priority", "cache_salt", "timeout", "return_routed_experts", "lora_path")


@dataclass(frozen=True)
class Rollout:
    text: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # of each, after temperature
    versions: list[str]  # of the weights that made each
    finish_reason: str  # "stop", "length" or "abort"
    routed_experts: "array[int] | None"  # [all the tokens but the last, layers, top_k], flat
    adapter_id: str | None = None  # of the adapter's content that made it


def iter_generate_bodies(prompts: Any, options: Json) -> Iterator[Json]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    prompts = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else list(prompts)
    sampling = {_RENAMED.get(key, key): value for key, value in options.items() if key not in _FOR_THE_CALL}
    seed, n = sampling.pop("seed", None), sampling.get("n")
    step = max(1, _CHOICES // n) if isinstance(n, int) and n > 0 else _CHOICES
    for start in range(0, len(prompts), step):
        own = prompts[start : start + step]
        seeded = [sampling | {"sampling_seed": seed + start + i} for i in range(len(own))] if seed is not None else None
        yield {
            "text" if isinstance(own[0], str) else "input_ids": own,
            "sampling_params": seeded or sampling,
            "return_logprob": True,
            "return_prompt_token_ids": True,
            **{key: options[key] for key in _FOR_THE_CALL if key in options},
        }


def parse_rollout(result: Json) -> Rollout:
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
