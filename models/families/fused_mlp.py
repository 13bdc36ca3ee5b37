"""Serves a checkpoint that holds an MLP's gate and up matrices as one, where its family publishes them apart."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.models.loading.headers import TensorHeader
from shoal.models.spec import DecoderSpec, MLPNames


def with_stored_mlp_layout(spec: DecoderSpec, headers: Mapping[str, TensorHeader]) -> DecoderSpec:
    """Returns the spec with `gate_up_proj` for the dense MLP and the shared expert, where the checkpoint has that."""

    def stored(names: MLPNames) -> MLPNames:
        fused = names.gate.replace("gate_proj", "gate_up_proj")
        layers = map(spec.layer_name, range(len(spec.layers)))
        if fused != names.gate and any(f"{layer}.{fused}.weight" in headers for layer in layers):
            return replace(names, gate=fused, up=fused)
        return names

    moe = spec.moe
    if moe and moe.shared_names:
        moe = replace(moe, shared_names=stored(moe.shared_names))
    return replace(spec, block=replace(spec.block, mlp=stored(spec.block.mlp)), moe=moe)
