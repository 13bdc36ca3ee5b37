"""The bytes that a model holds, from which the floors of its steps follow."""

from dataclasses import dataclass

import torch

from shoal.engine.engine import Engine
from shoal.models.decoder import Decoder
from shoal.models.spec import DecoderSpec

BFLOAT16_BYTES = 2

_KV_SCALE_BYTES = 8  # a quantized head has a float32 scale for a token's key, and one for its value
_FIRST_FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class ModelFootprint:
    """What a model's steps read, and how fast its layers can multiply."""

    spec: DecoderSpec
    dense_bytes: int  # the weights that every step reads: the head, and the layers without their routed experts
    expert_bytes: int  # all the routed experts
    kv_bytes_per_token: int
    uses_fp8_units: bool = False  # whether the layers' products run on FP8 tensor cores


def kv_bytes(spec: DecoderSpec, tokens: int, quantized: bool = False) -> int:
    """Returns the size of that many tokens' keys and values."""
    elements = spec.kv_elements_per_head
    head_bytes = elements + _KV_SCALE_BYTES if quantized else elements * BFLOAT16_BYTES
    return tokens * len(spec.layers) * spec.num_kv_heads * head_bytes


def bfloat16_footprint(spec: DecoderSpec) -> ModelFootprint:
    """Returns the footprint that the model has with nothing quantized."""
    dense_params = sum(map(spec.num_active_params, spec.layers)) + spec.vocab_size * spec.hidden_size
    expert_params = 0
    if spec.moe:
        params_per_expert = len(spec.moe_layers) * spec.num_expert_params(spec.moe.intermediate_size)  # in all layers
        dense_params -= spec.moe.routing.top_k * params_per_expert
        expert_params = spec.moe.num_experts * params_per_expert
    return ModelFootprint(spec, dense_params * BFLOAT16_BYTES, expert_params * BFLOAT16_BYTES, kv_bytes(spec, 1))


def loaded_footprint(engine: Engine) -> ModelFootprint:
    """Returns the footprint of an engine's model, from the tensors that it holds."""
    model = engine.runner.model
    assert isinstance(model, Decoder)
    spec = model.shard.spec
    plan = model.quant_plan
    expert_bytes = model.expert_store.pool.data.nbytes if model.expert_store else 0
    unread_bytes = 0 if spec.has_tied_embeddings else model.embedding_and_head.embedding.matrix.data.nbytes
    is_fp8 = "fp8" in {plan.weight_kind, *(form.kind for form in plan.quant_forms.values())}
    has_fp8_units = engine.backend.device.type == "cuda" and torch.cuda.get_device_capability() >= _FIRST_FP8_CAPABILITY
    return ModelFootprint(
        spec,
        dense_bytes=model.weight_bytes() - expert_bytes - unread_bytes,
        expert_bytes=expert_bytes,
        kv_bytes_per_token=kv_bytes(spec, 1, quantized=bool(plan.kv_cache_kind)),
        uses_fp8_units=is_fp8 and has_fp8_units,
    )
