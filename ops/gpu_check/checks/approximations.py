"""The checks of features that change the answer: a quantized KV cache, and the long-context methods.

transformers has none of them, so each is compared with the engine on the reference kernels. Its distance from
transformers then shows that it was in effect, and that it did no more harm than it should.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shoal.engine.engine import Engine
from shoal.engine.request import Request
from shoal.models.long_context.channels import write_channel_importance
from shoal.models.long_context.policies import SPARSE_POLICIES
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, WrongResultError
from shoal.ops.gpu_check.checks.families import SMALL_ENGINE_GIB, decoder_case
from shoal.ops.gpu_check.comparison import trimmed_mean_error
from shoal.ops.gpu_check.engines import OutputsByRequest, tokens_of, values_of
from shoal.ops.gpu_check.model_case import ModelCheckCase, check_model_case, mixed_requests
from shoal.ops.gpu_check.oracles import ReferenceOracle
from shoal.ops.seeded.shapes import TINY_SHAPE

# Each has its tolerance, and the most that it may be from transformers. A last bit can decide which way a key or a
# value is rounded.
_QUANTIZED_KV = {"int8": (0.003, 0.04), "fp8": (0.015, 0.15)}
_KV_FAMILIES = {"KV": "llama", "latent KV": "deepseek_v3"}
_SPARSE: dict[str, Any] = {"sparse_min_tokens": 128, "sparse_budget": 0.4}
_LONG_CONTEXT_TOLERANCE = 5e-3  # a last bit can decide which pages or tokens are chosen


def approximation_checks() -> Iterator[GpuCheck]:
    """Yields a check for each format of the KV cache, ordinary and latent, and for each long-context method."""
    builders = {
        f"{kind} {cache}": partial(_quantized_kv, kind, family)
        for kind in _QUANTIZED_KV
        for cache, family in _KV_FAMILIES.items()
    }
    builders |= {f"sparse attention, {policy}": partial(_sparse, policy, {}) for policy in SPARSE_POLICIES}
    builders["sparse attention, offloaded"] = partial(_sparse, "gsa", {"sparse_offload_bytes": 16 << 20})
    builders["blend"] = partial(_blend)
    builders["rerope"] = partial(_rerope)
    for name, build_case in builders.items():
        yield GpuCheck(name, partial(check_model_case, build_case), 40, SMALL_ENGINE_GIB)


def _quantized_kv(kind: str, family: str, context: GpuCheckContext) -> ModelCheckCase:
    case = replace(decoder_case(family, context), settings={"kv_cache_dtype": kind}, requests=mixed_requests()[:5])
    return _with_reference_oracle(case, *_QUANTIZED_KV[kind])


def _sparse(policy: str, extra_settings: dict[str, Any], context: GpuCheckContext) -> ModelCheckCase:
    settings = _SPARSE | {"sparse_attention": policy} | extra_settings
    if policy == "double":
        shape = [TINY_SHAPE[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_dim")]
        write_channel_importance(
            context.folder / "channel_importance", np.random.default_rng(0).random(shape, np.float32)
        )
        settings["sparse_calibration"] = str(context.folder / "channel_importance")
    requests = [
        replace(request, sparse_from=max(len(request.prompt), _SPARSE["sparse_min_tokens"]))
        for request in _requests_without_prompt_logprobs()
    ]
    case = replace(decoder_case("llama", context), settings=settings, requests=requests)
    return _with_reference_oracle(case, _LONG_CONTEXT_TOLERANCE)


def _blend(context: GpuCheckContext) -> ModelCheckCase:
    short, *longer = _requests_without_prompt_logprobs()
    blended = [
        replace(request, documents=((7, 190), (191, 199), (203, 480)), recompute_ratio=0.2) for request in longer
    ]
    case = decoder_case("llama", context, num_hidden_layers=4)
    case = replace(case, settings={"blend": True}, requests=[short, *blended])
    return _with_reference_oracle(case, _LONG_CONTEXT_TOLERANCE)


def _rerope(context: GpuCheckContext) -> ModelCheckCase:
    case = decoder_case("llama", context, max_position_embeddings=200)
    case = replace(case, settings={"rerope_window": 70}, requests=_requests_without_prompt_logprobs())
    return _with_reference_oracle(case, case.tolerance)


def _requests_without_prompt_logprobs() -> list[Request]:
    """Returns a short request and three long ones, none of which asks for its prompt's logprobs."""
    requests = mixed_requests()[3:]
    return [
        replace(request, sampling=replace(request.sampling, max_tokens=32, prompt_logprobs=None))
        for request in requests
    ]


def _with_reference_oracle(case: ModelCheckCase, tolerance: float, max_distance: float = torch.inf) -> ModelCheckCase:
    """Returns the case with the reference kernels as its oracle.

    Its distance from transformers must then be above `tolerance`, and at most `max_distance`.
    """

    def verify(engine: Engine, outputs: OutputsByRequest) -> str:
        gaps = []
        for request in case.requests:
            generated = outputs[request.id]
            expected = case.oracle.values(request, tokens_of(generated), torch.float32)
            gaps.append(values_of(generated) - expected)
        distance = trimmed_mean_error(torch.cat(gaps))
        if not tolerance < distance <= max_distance:
            raise WrongResultError(
                f"it is {distance:.2g} from transformers, and should be {tolerance:g} to {max_distance:g}"
            )
        return f"{distance:.2g} from transformers"

    oracle = ReferenceOracle(case.config("cpu", torch.float32))
    return replace(case, oracle=oracle, tolerance=tolerance, verify=verify)
