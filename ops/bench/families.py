"""Runs the chat workload on a seeded model of each kind of attention, beside transformers' batched `generate`.

transformers runs in whichever of bfloat16 and float32 was faster in a short trial. It expands every cached latent
again at each step, and on a CPU has only plain torch for recurrent layers.

The latent model has DeepSeek-V2-Lite's heads and dense MLPs, the gated delta rule has twelve of Qwen3.5-0.8B's layers,
and Mamba-2 has Nemotron-H's proportions. Shoal's recurrent layers decode as fast as memory can rewrite their states.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from shoal.ops.bench.harness import workloads
from shoal.ops.bench.harness.servers import run_server
from shoal.ops.seeded.large import seeded_checkpoint

VOCAB_SIZE = 32000
CHAT = workloads.WORKLOADS["chat"]
SHAPES: dict[str, dict[str, Any]] = {
    # DeepSeek-V2-Lite's attention. The MLPs are dense, so that experts do not decide the result.
    "latent": {
        "model_type": "deepseek_v3",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 12,
        "first_k_dense_replace": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
    },
    # Qwen3.5-0.8B's layers, and fewer of them.
    "delta": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    # Nemotron-H's proportions and order of layers.
    "mamba": {
        "model_type": "nemotron_h",
        "hidden_size": 1024,
        "intermediate_size": 5376,
        "hybrid_override_pattern": "M-M-M*-M-M-M-M*-M-M-M-M*-M-",
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "mamba_num_heads": 32,
        "n_groups": 2,
    },
}


def _shoal_rate(folder: Path) -> float:
    with run_server(f"{sys.executable} -m shoal serve {folder} --port {{port}}") as server:
        asyncio.run(workloads.run_workload(server.url, workloads.WARMUP_WORKLOAD, VOCAB_SIZE))
        return asyncio.run(workloads.run_workload(server.url, CHAT, VOCAB_SIZE)).tokens_per_second


def _transformers_rate(model: Any, load: workloads.Workload) -> float:
    """Returns the tokens per second of one full batch, since all are alike. It pays for no server or padding."""
    prompts = torch.randint(VOCAB_SIZE, (load.streams, load.prompt_tokens))
    length = load.output_tokens
    began = time.perf_counter()
    model.generate(prompts, attention_mask=torch.ones_like(prompts), min_new_tokens=length, max_new_tokens=length)
    return load.streams * length / (time.perf_counter() - began)


def _faster_dtype(model: Any) -> torch.dtype:
    """Returns the dtype that is faster in a short trial. On a CPU without its instructions, bfloat16 is slower."""
    short = workloads.Workload(CHAT.streams, CHAT.streams, 1, CHAT.prompt_tokens // 16, CHAT.output_tokens // 16)
    return max((torch.bfloat16, torch.float32), key=lambda dtype: _transformers_rate(model.to(dtype), short))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.families", description=__doc__)
    parser.add_argument("--runs", type=int, default=1, choices=range(1, 10), help="alternating rounds, of minutes each")
    parser.add_argument("--kind", choices=SHAPES, help="default: each in turn")
    options = parser.parse_args()
    shapes = {options.kind: SHAPES[options.kind]} if options.kind else SHAPES
    for kind, shape in shapes.items():
        with tempfile.TemporaryDirectory() as folder:
            model = seeded_checkpoint(Path(folder), shape | {"vocab_size": VOCAB_SIZE}, "cpu")
            model = model.to(_faster_dtype(model))
            ratios = []
            print(f"{kind}: {model.num_parameters() / 1e6:.0f}M parameters; transformers runs in {model.dtype}")
            for _ in range(options.runs):
                shoal_rate = _shoal_rate(Path(folder))
                peer_rate = _transformers_rate(model, CHAT)
                print(f"  {shoal_rate:.1f} tokens/s; transformers {peer_rate:.1f}")
                ratios.append(shoal_rate / peer_rate)
            print(f"{kind}: {median(ratios):.2f}x in the median, {min(ratios):.2f}x at worst")


if __name__ == "__main__":
    main()
