"""The names that a trainer may give a model's tensors: the checkpoint's, and those that transformers uses in memory."""

from dataclasses import dataclass

from shoal.models.card import ModelCard

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Target:
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the checkpoint's tensors that it is made of, end to end


def list_targets(card: ModelCard) -> dict[str, Target]:
    targets = _under_stored_prefixes(card)
    for stored, held in card.spec.names.in_memory:
        targets = {held + n.removeprefix(stored): t for n, t in targets.items() if n.startswith(stored)} | targets
    return targets


def _under_stored_prefixes(card: ModelCard) -> dict[str, Target]:
    spec, targets = card.spec, {name: Target(header.shape, (name,)) for name, header in card.headers.items()}
    if spec.tied and spec.embedding in targets:
        targets[HEAD] = targets[spec.embedding]
    if not (mixture := spec.mixture) or mixture.bare:  # which is held in memory as it is stored
        return targets
    for index in spec.sparse_layers:
        layer, names = spec.layer_name(index), mixture.names

        def stack(*matrices: str, layer: str = layer, count: int = mixture.experts) -> tuple[str, ...]:
            return tuple(dict.fromkeys(f"{layer}.{m.format(e)}.weight" for e in range(count) for m in matrices))

        gate_up = Target((mixture.experts, 2 * mixture.inner, spec.width), stack(names.gate, names.up))
        down = Target((mixture.experts, spec.width, mixture.inner), stack(names.down))
        for module in ("mlp", "block_sparse_moe"):
            targets[f"{layer}.{module}.experts.gate_up_proj"] = gate_up
            targets[f"{layer}.{module}.experts.down_proj"] = down
            for router in ("gate", "router"):
                targets[f"{layer}.{module}.{router}.weight"] = targets[f"{layer}.{mixture.router}.weight"]
    return targets
