"""Converts a seeded MiniMax M3 to the form in which that model is published."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor


def publish_minimax_m3(folder: Path) -> None:
    """Gives the text model that transformers saved in `folder` the published config keys and tensor names."""
    config = json.loads((folder / "config.json").read_text())
    is_indexed = [int(kind == "indexed_attention") for kind in config.pop("layer_types")]
    config["sparse_attention_config"] = {
        "sparse_attention_freq": is_indexed,
        "sparse_disable_index_value": is_indexed,
        "sparse_num_index_heads": config.pop("index_n_heads"),
        "sparse_index_dim": config.pop("index_head_dim"),
        "sparse_block_size": config.pop("index_block_size"),
        "sparse_topk_blocks": config.pop("index_topk_blocks"),
        "sparse_local_block": config.pop("index_local_blocks"),
    }
    config["moe_layer_freq"] = [int(kind == "sparse") for kind in config.pop("mlp_layer_types")]
    config |= config.pop("rope_parameters") | {"hidden_act": "swigluoai"}
    (folder / "config.json").write_text(json.dumps(config))

    published: dict[str, Tensor] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("indexer.", "index_").replace("mlp.gate.e_score", "block_sparse_moe.e_score")
        for module in ("experts", "gate", "shared_experts"):
            name = name.replace(f"mlp.{module}.", f"block_sparse_moe.{module}.")
        prefix, _, matrix = name.rpartition(".")
        if prefix.endswith(".experts"):
            letters = ("w2",) if matrix == "down_proj" else ("w1", "w3")
            for expert, weight in enumerate(tensor):
                names = (f"{prefix}.{expert}.{letter}.weight" for letter in letters)
                published |= zip(names, weight.chunk(len(letters)), strict=True)
        elif "gate_up_proj" in name:
            published |= zip((name.replace("gate_up", half) for half in ("gate", "up")), tensor.chunk(2), strict=True)
        else:
            published[name] = tensor
    save_file({name: tensor.clone() for name, tensor in published.items()}, folder / "model.safetensors")
