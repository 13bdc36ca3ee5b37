"""Compares the decode rate of long streams under each sparse policy with dense attention's, in one process.

    python -m shoal.ops.bench.sparse MODEL --text FILE --sparse-calibration FILE

The prompts are runs of the text. Their KV is computed once, and the engines take turns.

With offload, the device's share of the memory includes the page summaries.

The manual's speedups are medians of three rounds of 48 steps, on two busy Zen 5 cores, where dense attention made 37
tokens a second. One stream gains little, since its step is mostly reading the weights.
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
from shoal.ops.tables import format_table
from shoal.ops.text_files import read_text_file

_WARMUP_STEPS = 8  # steps that are not timed: the first makes the summaries, and fills the device


def measure(settings: dict[str, Any], prompts: list[list[int]], steps: int, saved_kv: SavedKVPages) -> dict[str, float]:
    """Decodes the prompts together for `steps` timed steps, and returns the figures by name.

    `rate` is tokens per second, `first` the seconds of the first decode step, and `page` the KV bytes of one
    token. With offload, `copied` is the share of the listed pages that were copied, and `device` the bytes on the
    device. `saved_kv` holds the prompts' KV, and is filled if it is empty.
    """
    gc.collect()
    checked = build_model_settings(settings)
    runner = EvalMethodRunner(checked)
    engine = runner.engine
    sampling = SamplingParams(max_tokens=1 + _WARMUP_STEPS + steps, temperature=0.7)
    sparse_from = checked.sparse_from(len(prompts[0]))
    requests = [
        Request(str(i), prompt, sampling, choice=i, sparse_from=sparse_from) for i, prompt in enumerate(prompts)
    ]
    missing = not saved_kv
    for request in requests:
        if missing:
            runner.run(Request("", request.prompt, SamplingParams(max_tokens=0)))
            runner.save_kv(request, saved_kv)
        runner.restore_kv(request, saved_kv)
    for request in requests:
        engine.add_request(request)
    seconds = list[float]()
    sparse = engine.runner.model.sparse_attention
    before = (0, 0)
    while engine.has_work:
        if isinstance(sparse, OffloadedSparseAttention) and len(seconds) == 1 + _WARMUP_STEPS:
            before = sparse.transfer_counts()
        began = time.perf_counter()
        outputs = engine.step()
        if outputs:
            assert len(outputs) == len(prompts), "the streams must all fit at once"
            seconds.append(time.perf_counter() - began)
    figures = {"rate": len(prompts) / statistics.fmean(seconds[1 + _WARMUP_STEPS :]), "first": seconds[1]}
    if isinstance(sparse, OffloadedSparseAttention):
        listed, copied = (now - then for now, then in zip(sparse.transfer_counts(), before, strict=True))
        figures |= {"copied": copied / listed, "device": sum(tensor.nbytes for tensor in sparse.paged_tensors())}
    return figures | {"page": engine.runner.kv_memory.pools[0].page_bytes / engine.backend.page_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--sparse-calibration", help="without it, double is left out")
    parser.add_argument("--sparse-refresh", type=int, default=1)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8000, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3, help="figures are their medians")
    parser.add_argument("--device-share", type=float, default=0.4, help="with offload, the device's share of the KV")
    options = parser.parse_args()

    context = options.tokens + options.steps + 2 * _WARMUP_STEPS
    common = {"model": options.model, "max_model_len": context, "max_loras": 0}
    model_config = read_model_config(build_model_settings(common))
    tokens = model_config.tokenizer.encode(read_text_file(options.text)).ids
    prompts = [tokens[i * options.tokens : (i + 1) * options.tokens] for i in range(options.streams)]
    if len(prompts[-1]) < options.tokens:
        parser.error(f"--text needs {options.streams * options.tokens} tokens, and has {len(tokens)}")
    kv_bytes = int(options.streams * (context + 16) * measure(common, [tokens[:64]], 1, {})["page"])

    variants = {"dense": common | {"kv_cache_memory_bytes": kv_bytes}}
    for policy in [name for name in SPARSE_POLICIES if name != "double" or options.sparse_calibration]:
        settings = common | {"sparse_attention": policy, "sparse_refresh": options.sparse_refresh}
        settings |= {"sparse_calibration": options.sparse_calibration if policy == "double" else None}
        variants[policy] = settings | {"kv_cache_memory_bytes": kv_bytes * 5 // 4}
        offloaded = {"sparse_offload_bytes": kv_bytes, "kv_cache_memory_bytes": int(options.device_share * kv_bytes)}
        variants[f"{policy}, offloaded"] = settings | offloaded
    saved_kv: SavedKVPages = {}
    rounds = [
        {name: measure(settings, prompts, options.steps, saved_kv) for name, settings in variants.items()}
        for _ in range(options.rounds)
    ]

    _print_table(rounds, kv_bytes)


def _print_table(rounds: list[dict[str, dict[str, float]]], kv_bytes: int) -> None:
    """Prints each variant's medians over the rounds, as Markdown. `kv_bytes` is the size of all the streams' KV."""
    rows = []
    for name in rounds[0]:
        median = {key: statistics.median(figures[name][key] for figures in rounds) for key in rounds[0][name]}
        ratio = statistics.median(figures[name]["rate"] / figures["dense"]["rate"] for figures in rounds)
        offload_cells = ["", ""]
        if "device" in median:
            offload_cells = [f"{median['device'] / kv_bytes:.1%}", f"{median['copied']:.0%}"]
        rows.append([name, f"{median['rate']:.1f}", f"{ratio:.2f}", f"{median['first']:.2f}", *offload_cells])
    headers = ["Policy", "Tokens/s", "Against dense", "First step, s", "Device memory", "Listed pages copied"]
    print(format_table(headers, rows, style="github"))


if __name__ == "__main__":
    main()
