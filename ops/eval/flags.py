"""The flags of `shoal eval`."""

import argparse
from pathlib import Path

from shoal.configs.settings import MODEL_FIELDS
from shoal.ops.cli.flags import add_server_flags, add_settings_flags, int_in_range

# The settings that `shoal eval long-context` takes.
_LONG_CONTEXT_SETTINGS = (
    *("revision", "dtype", "quantization", "calibration", "kv_cache_dtype", "device", "max_model_len", "chat_template"),
    *("kv_cache_memory_bytes", "max_num_batched_tokens", "cpu_threads", "rerope_window"),
    *(name for name in MODEL_FIELDS if name.startswith("sparse_") and name != "sparse_attention"),
)


def add_task_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("tasks", nargs="+", metavar="TASK", help="one of lm-eval's, such as gsm8k or mmlu, or a .yaml file")
    add("--limit", type=int_in_range(1), metavar="N", help="samples of each task; default: all")
    add("--num-fewshot", type=int_in_range(0), metavar="N", help="default: the task's setting")
    add("--apply-chat-template", action="store_true", help="put each sample in the model's chat template")
    add("--concurrency", type=int_in_range(1, 4096), default=32, metavar="N", help="concurrent requests (%(default)s)")
    add("--output", type=Path, metavar="FOLDER", help="where to write the scores and every sample, as JSON")
    add_server_flags(command)


def add_long_context_flags(command: argparse.ArgumentParser) -> None:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")]

    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    command.add_argument("model", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    methods_help = (
        "any of esa, gsa, hash, kvstar, double, blend, reuse and rerope; default: all that the other flags allow"
    )
    command.add_argument("--methods", type=names, metavar="A,B", help=methods_help)
    tasks_help = "any of needle, multi-needle, multi-document and perplexity; default: the first three"
    command.add_argument("--tasks", type=names, metavar="A,B", help=tasks_help)
    command.add_argument("--lengths", type=numbers, default="4000", metavar="N,N", help="in tokens (%(default)s)")
    command.add_argument("--samples", type=int, default=20, metavar="N", help="for each task and length (%(default)s)")
    command.add_argument("--seed", type=int, default=0, metavar="N")
    command.add_argument("--text", type=Path, metavar="FILE", help="the filler, and the text for perplexity")
    command.add_argument(
        "--longbench", type=Path, action="append", default=[], metavar="FILE", help="a LongBench file, as an extra task"
    )
    command.add_argument(
        "--blend-recompute",
        type=float,
        default=0.2,
        metavar="SHARE",
        help="the share of cached tokens that Blend recomputes (%(default)s)",
    )
    command.add_argument("--output", type=Path, metavar="FOLDER", help="where to write the results and their plot")
    add_settings_flags(command.add_argument_group("model"), _LONG_CONTEXT_SETTINGS)
