"""The names that a trainer may give a model's tensors: the checkpoint's, and those that transformers uses in memory."""

import itertools
from dataclasses import dataclass

from shoal.models.config import ModelConfig

LM_HEAD_WEIGHT = "lm_head.weight"


@dataclass(frozen=True)
class WeightTarget:
    """What a tensor that a trainer sends must look like, and which of the checkpoint's tensors it replaces."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the checkpoint's tensors that it is made of, end to end
    rows: tuple[int, ...] = ()  # if set, it is only these rows of its one part


def list_weight_targets(model_config: ModelConfig) -> dict[str, WeightTarget]:
    """Returns the target of every name under which a weight update or an adapter may refer to a tensor."""
    targets = _under_stored_prefixes(model_config)
    for stored, alias in model_config.spec.names.prefix_aliases:
        targets = {
            alias + name.removeprefix(stored): target for name, target in targets.items() if name.startswith(stored)
        } | targets
    return targets


def _joined_convolution_targets(stored: dict[str, WeightTarget]) -> dict[str, WeightTarget]:
    """Returns a `conv1d` for each layer of Kimi delta attention, which stores one each for queries, keys and values."""
    targets = {}
    for name, target in stored.items():
        if name.endswith(".q_conv1d.weight"):
            parts = tuple(name.replace(".q_conv1d.", f".{letter}_conv1d.") for letter in "qkv")
            shape = (3 * target.shape[0], *target.shape[1:])
            targets[name.replace(".q_conv1d.", ".conv1d.")] = WeightTarget(shape, parts)
    return targets


def _fused_mlp_targets(stored: dict[str, WeightTarget]) -> dict[str, WeightTarget]:
    """Returns a `gate_up_proj` for each MLP or shared expert that is stored in two matrices, as in MiniMax M3."""
    targets = {}
    for gate, target in stored.items():
        if gate.endswith(("mlp.gate_proj.weight", "shared_experts.gate_proj.weight")):
            shape = (2 * target.shape[0], *target.shape[1:])
            parts = (gate, gate.replace("gate_proj", "up_proj"))
            targets[gate.replace("gate_proj", "gate_up_proj")] = WeightTarget(shape, parts)
    return targets


def _joined_shard_targets(stored: dict[str, WeightTarget]) -> dict[str, WeightTarget]:
    """Returns the whole of each table that is stored in runs of rows, as Qwen 4's n-gram embedding is."""
    targets = {}
    for module in (name.removesuffix(".shard_0.weight") for name in stored if name.endswith(".shard_0.weight")):
        shards = (f"{module}.shard_{index}.weight" for index in itertools.count())
        parts = tuple(itertools.takewhile(stored.__contains__, shards))
        shape = (sum(stored[part].shape[0] for part in parts), stored[parts[0]].shape[1])
        targets[f"{module}.weight"] = WeightTarget(shape, parts)
    return targets


def _under_stored_prefixes(model_config: ModelConfig) -> dict[str, WeightTarget]:
    """Returns the checkpoint's own names, with those of a tied head and of transformers' stacked experts."""
    spec = model_config.spec
    targets = {name: WeightTarget(header.shape, (name,)) for name, header in model_config.headers.items()}
    if spec.has_tied_embeddings and spec.embedding_name in targets:
        targets[LM_HEAD_WEIGHT] = targets[spec.embedding_name]
    targets = _fused_mlp_targets(targets) | _joined_shard_targets(targets) | targets
    targets = _joined_convolution_targets(targets) | targets
    for rows in spec.vision.fused_rows if spec.vision else ():
        shape = (len(rows.span), *targets[rows.fused_name].shape[1:])
        targets[rows.name] = WeightTarget(shape, (rows.fused_name,), tuple(rows.indices()))
    moe = spec.moe
    if not moe or moe.omits_weight_suffix:  # such stacks are stored as transformers holds them
        return targets
    for index in spec.moe_layers:
        layer = spec.layer_name(index)
        names = moe.names

        def stack(*matrices: str, layer: str = layer, count: int = moe.num_experts) -> tuple[str, ...]:
            return tuple(
                dict.fromkeys(
                    f"{layer}.{matrix.format(expert)}.weight" for expert in range(count) for matrix in matrices
                )
            )

        down = WeightTarget((moe.num_experts, spec.expert_width, moe.intermediate_size), stack(names.down))
        if not names.gate:  # transformers names these stacks as it does one expert's matrices
            up = WeightTarget((moe.num_experts, moe.intermediate_size, spec.expert_width), stack(names.up))
            targets[f"{layer}.{names.up.replace('.{}', '')}"] = up
            targets[f"{layer}.{names.down.replace('.{}', '')}"] = down
            continue
        gate_up = WeightTarget(
            (moe.num_experts, 2 * moe.intermediate_size, spec.expert_width), stack(names.gate, names.up)
        )
        if names.gate.startswith("experts."):
            targets[f"{layer}.experts.gate_up_proj"] = gate_up
            targets[f"{layer}.experts.down_proj"] = down
        for module in ("mlp", "block_sparse_moe"):
            targets[f"{layer}.{module}.experts.gate_up_proj"] = gate_up
            targets[f"{layer}.{module}.experts.down_proj"] = down
            if moe.correction_bias == "block_sparse_moe.e_score_correction_bias":
                targets[f"{layer}.{module}.e_score_correction_bias"] = targets[f"{layer}.{moe.correction_bias}"]
            for router in ("gate", "router"):
                targets[f"{layer}.{module}.{router}.weight"] = targets[f"{layer}.{moe.router}.weight"]
    return targets
