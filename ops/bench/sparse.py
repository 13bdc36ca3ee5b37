"""Decoding long streams under each sparse policy, against dense attention, in one process.

    python -m shoal.ops.bench.sparse MODEL --text FILE --sparse-calibration FILE

The prompts are runs of the text. Their KV is computed once, and the engines take turns.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from typing import Any

from shoal.configs.settings import build_model_settings
from shoal.engine.request import Request, SamplingParams
from shoal.models.config import read_model_config
from shoal.models.long_context.offloaded import OffloadedSparseAttention
from shoal.models.long_context.policies import SPARSE_POLICIES
from shoal.ops.eval.method_runner import EvalMethodRunner, SavedKVPages
from shoal.ops.text_files import read_text_file

_SETTLING = 8  # steps that are not timed: the first makes the summaries, and fills the device


def measure(settings: dict[str, Any], prompts: list[list[int]], steps: int, kept: SavedKVPages) -> dict[str, float]:
    gc.collect()
    trial = EvalMethodRunner(checked := build_model_settings(settings))
    engine, sampling = trial.engine, SamplingParams(max_tokens=1 + _SETTLING + steps, temperature=0.7)
    sparse_from = checked.sparse_from(len(prompts[0]))
    requests = [Request(str(i), own, sampling, choice=i, sparse_from=sparse_from) for i, own in enumerate(prompts)]
    missing = not kept
    for request in requests:
        if missing:
            trial.run(Request("", request.prompt, SamplingParams(max_tokens=0)))
            trial.save_kv(request, kept)
        trial.restore_kv(request, kept)
    for request in requests:
        engine.add_request(request)
    seconds, sparse, before = list[float](), engine.runner.model.sparse_attention, (0, 0)
    while engine.has_work:
        if isinstance(sparse, OffloadedSparseAttention) and len(seconds) == 1 + _SETTLING:
            before = sparse.transfer_counts()
        began = time.perf_counter()
        if outputs := engine.step():
            assert len(outputs) == len(prompts), "the streams must all fit at once"
            seconds.append(time.perf_counter() - began)
    figures = {"rate": len(prompts) / statistics.fmean(seconds[1 + _SETTLING :]), "first": seconds[1]}
    if isinstance(sparse, OffloadedSparseAttention):
        listed, copied = (now - then for now, then in zip(sparse.transfer_counts(), before, strict=True))
        figures |= {"copied": copied / listed, "device": sum(own.nbytes for own in sparse.paged_tensors())}
    return figures | {"page": engine.runner.kv_memory.pools[0].page_bytes / engine.backend.page_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--sparse-calibration", help="without it, double is left out")
    parser.add_argument("--sparse-refresh", type=int, default=1)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8000, help="in each prompt")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3, help="figures are their medians")
    parser.add_argument("--device-share", type=float, default=0.4, help="with offload, of the bytes of the streams' KV")
    options = parser.parse_args()

    context = options.tokens + options.steps + 2 * _SETTLING
    common = {"model": options.model, "max_model_len": context, "max_loras": 0}
    card = read_model_config(build_model_settings(common))
    tokens = card.tokenizer.encode(read_text_file(options.text)).ids
    prompts = [tokens[i * options.tokens : (i + 1) * options.tokens] for i in range(options.streams)]
    if len(prompts[-1]) < options.tokens:
        parser.error(f"--text needs {options.streams * options.tokens} tokens, and has {len(tokens)}")
    whole = int(options.streams * (context + 16) * measure(common, [tokens[:64]], 1, {})["page"])

    variants = {"dense": common | {"kv_cache_memory_bytes": whole}}
    for policy in [name for name in SPARSE_POLICIES if name != "double" or options.sparse_calibration]:
        own = common | {"sparse_attention": policy, "sparse_refresh": options.sparse_refresh}
        own |= {"sparse_calibration": options.sparse_calibration if policy == "double" else None}
        variants[policy] = own | {"kv_cache_memory_bytes": whole * 5 // 4}
        offloaded = {"sparse_offload_bytes": whole, "kv_cache_memory_bytes": int(options.device_share * whole)}
        variants[f"{policy}, offloaded"] = own | offloaded
    kept: SavedKVPages = {}
    rounds = [
        {name: measure(own, prompts, options.steps, kept) for name, own in variants.items()}
        for _ in range(options.rounds)
    ]

    print(
        "| Policy | Tokens/s | Against dense | First step, s | Device memory | Listed pages copied |\n"
        + "|---" * 6
        + "|"
    )
    for name in variants:
        median = {key: statistics.median(one[name][key] for one in rounds) for key in rounds[0][name]}
        ratio = statistics.median(one[name]["rate"] / one["dense"]["rate"] for one in rounds)
        far = f"{median['device'] / whole:.1%} | {median['copied']:.0%}" if "device" in median else " | "
        print(f"| {name} | {median['rate']:.1f} | {ratio:.2f} | {median['first']:.2f} | {far} |")


if __name__ == "__main__":
    main()
