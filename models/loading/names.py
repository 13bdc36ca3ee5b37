"""The names that a trainer may give a model's tensors: the checkpoint's, and those that transformers uses in memory."""

from dataclasses import dataclass

from shoal.models.config import ModelConfig

LM_HEAD_WEIGHT = "lm_head.weight"


@dataclass(frozen=True)
class WeightTarget:
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the checkpoint's tensors that it is made of, end to end


def list_weight_targets(card: ModelConfig) -> dict[str, WeightTarget]:
    targets = _under_stored_prefixes(card)
    for stored, held in card.spec.names.prefix_aliases:
        targets = {held + n.removeprefix(stored): t for n, t in targets.items() if n.startswith(stored)} | targets
    return targets


def _under_stored_prefixes(card: ModelConfig) -> dict[str, WeightTarget]:
    spec, targets = card.spec, {name: WeightTarget(header.shape, (name,)) for name, header in card.headers.items()}
    if spec.has_tied_embeddings and spec.embedding_name in targets:
        targets[LM_HEAD_WEIGHT] = targets[spec.embedding_name]
    if not (mixture := spec.moe) or mixture.omits_weight_suffix:  # which is held in memory as it is stored
        return targets
    for index in spec.moe_layers:
        layer, names = spec.layer_name(index), mixture.names

        def stack(*matrices: str, layer: str = layer, count: int = mixture.num_experts) -> tuple[str, ...]:
            return tuple(dict.fromkeys(f"{layer}.{m.format(e)}.weight" for e in range(count) for m in matrices))

        gate_up = WeightTarget(
            (mixture.num_experts, 2 * mixture.intermediate_size, spec.hidden_size), stack(names.gate, names.up)
        )
        down = WeightTarget((mixture.num_experts, spec.hidden_size, mixture.intermediate_size), stack(names.down))
        for module in ("mlp", "block_sparse_moe"):
            targets[f"{layer}.{module}.experts.gate_up_proj"] = gate_up
            targets[f"{layer}.{module}.experts.down_proj"] = down
            for router in ("gate", "router"):
                targets[f"{layer}.{module}.{router}.weight"] = targets[f"{layer}.{mixture.router}.weight"]
    return targets
