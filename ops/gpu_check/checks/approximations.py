"""The checks of features that change the answer: quantization, and the long-context methods.

transformers has none of them, so each is held to the engine on the reference kernels. Its distance from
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

# Each has its settings, its tolerance, and the most that it may be from transformers. A last bit can decide which way
# an activation is quantized, and weights that are all noise quantize badly.
_QUANTIZED: dict[str, tuple[dict[str, Any], float, float]] = {
    "int8 weights and KV": ({"quantization": "int8", "kv_cache_dtype": "int8"}, 0.015, 0.07),
    "fp8 weights and KV": ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.04, 0.2),
    "int4 weights": ({"quantization": "int4"}, 0.04, 0.5),
}
_SPARSE: dict[str, Any] = {"sparse_min_tokens": 128, "sparse_budget": 0.4}
_LONG_CONTEXT_TOLERANCE = 5e-3  # a last bit can decide which pages or rows are chosen


def approximation_checks() -> Iterator[GpuCheck]:
    """Lists the checks."""
    subjects = {name: partial(_quantized, *way) for name, way in _QUANTIZED.items()}
    subjects |= {f"sparse attention, {policy}": partial(_sparse, policy, {}) for policy in SPARSE_POLICIES}
    subjects["sparse attention, offloaded"] = partial(_sparse, "gsa", {"sparse_offload_bytes": 16 << 20})
    subjects["blend"] = partial(_blend)
    subjects["rerope"] = partial(_rerope)
    for name, make in subjects.items():
        yield GpuCheck(name, partial(check_model_case, make), 40, SMALL_ENGINE_GIB)


def _quantized(settings: dict[str, Any], tolerance: float, most: float, workspace: GpuCheckContext) -> ModelCheckCase:
    subject = replace(decoder_case("qwen3_moe", workspace), settings=settings, requests=mixed_requests()[:5])
    return _held_to_reference(subject, tolerance, most)


def _sparse(policy: str, more: dict[str, Any], workspace: GpuCheckContext) -> ModelCheckCase:
    settings = _SPARSE | {"sparse_attention": policy} | more
    if policy == "double":
        shape = [TINY_SHAPE[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_dim")]
        write_channel_importance(workspace.folder / "sway", np.random.default_rng(0).random(shape, np.float32))
        settings["sparse_calibration"] = str(workspace.folder / "sway")
    requests = [replace(own, sparse_from=max(len(own.prompt), _SPARSE["sparse_min_tokens"])) for own in _unscored()]
    subject = replace(decoder_case("llama", workspace), settings=settings, requests=requests)
    return _held_to_reference(subject, _LONG_CONTEXT_TOLERANCE)


def _blend(workspace: GpuCheckContext) -> ModelCheckCase:
    short, *longer = _unscored()
    blended = [replace(own, documents=((7, 190), (191, 199), (203, 480)), recompute_ratio=0.2) for own in longer]
    subject = decoder_case("llama", workspace, num_hidden_layers=4)
    subject = replace(subject, settings={"blend": True}, requests=[short, *blended])
    return _held_to_reference(subject, _LONG_CONTEXT_TOLERANCE)


def _rerope(workspace: GpuCheckContext) -> ModelCheckCase:
    subject = decoder_case("llama", workspace, max_position_embeddings=200)
    subject = replace(subject, settings={"rerope_window": 70}, requests=_unscored())
    return _held_to_reference(subject, subject.tolerance)


def _unscored() -> list[Request]:
    """Returns a short request and three long ones, none of which asks for its prompt's logprobs."""
    requests = mixed_requests()[3:]
    return [replace(own, sampling=replace(own.sampling, max_tokens=32, prompt_logprobs=None)) for own in requests]


def _held_to_reference(subject: ModelCheckCase, tolerance: float, most: float = torch.inf) -> ModelCheckCase:
    """Changes the subject's oracle. It must then be more than the tolerance from transformers, and at `most` that."""

    def verify(engine: Engine, outputs: OutputsByRequest) -> str:
        gaps = []
        for request in subject.requests:
            own = outputs[request.id]
            gaps.append(values_of(own) - subject.oracle.values(request, tokens_of(own), torch.float32))
        found = trimmed_mean_error(torch.cat(gaps))
        if not tolerance < found <= most:
            raise WrongResultError(f"it is {found:.2g} from transformers, and should be {tolerance:g} to {most:g}")
        return f"{found:.2g} from transformers"

    oracle = ReferenceOracle(subject.config("cpu", torch.float32))
    return replace(subject, oracle=oracle, tolerance=tolerance, verify=verify)
