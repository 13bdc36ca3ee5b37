"""The flags of `shoal bench`, and the checks on how they combine."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal.configs.errors import StartupError
from shoal.ops.cli.flags import add_server_flags, add_slo_flags, comma_separated, int_in_range, positive_float

LoadProfile = Literal["sweep", "constant", "poisson", "concurrent"]

_DEFAULT_SWEEP_STEPS = 8
_DEFAULT_PROMPT_TOKENS = 256


@dataclass
class BenchOptions:
    """The parsed flags of `shoal bench`. Creating it refuses flags that conflict, and fills in the defaults."""

    url: str
    model: str | None
    api_key: str | None
    admin_key: str | None
    tokenizer: str | None
    route: Literal["chat", "completions"]
    profile: LoadProfile
    rate: list[float] | None
    streams: list[int] | None
    steps: int
    seconds: float
    data: Path | None
    column: str | None
    show_prompts: bool
    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int
    prefixes: int
    seed: int
    slo_ttft: float
    slo_tpot: float
    slo_share: float
    plan_rate: float | None
    output: Path | None

    def __post_init__(self) -> None:
        if bool(self.rate) != (self.profile in ("constant", "poisson")):
            raise StartupError("--rate goes with --profile constant or poisson, and they need it")
        if bool(self.streams) != (self.profile == "concurrent"):
            raise StartupError("--streams goes with --profile concurrent, and that needs it")
        if self.steps and self.profile != "sweep":
            raise StartupError("--steps is for --profile sweep")
        if (self.column or self.show_prompts) and not self.data:
            raise StartupError("--column and --show-prompts need --data")
        if self.data and (self.prompt_tokens or self.prefix_tokens or self.tokenizer):
            raise StartupError("--prompt-tokens, --prefix-tokens and --tokenizer are for synthetic prompts, not --data")
        if self.prefixes and not self.prefix_tokens:
            raise StartupError("--prefixes needs --prefix-tokens")
        # These flags default to 0, so that the checks above can tell whether they were given.
        self.steps = self.steps or _DEFAULT_SWEEP_STEPS
        self.prefixes = self.prefixes or 1
        self.prompt_tokens = self.prompt_tokens or _DEFAULT_PROMPT_TOKENS


def add_bench_flags(command: argparse.ArgumentParser) -> None:
    add_server_flags(command, admin=True)
    add = command.add_argument_group("load").add_argument
    add("--profile", choices=["sweep", "constant", "poisson", "concurrent"], default="sweep", help="(%(default)s)")
    add(
        "--rate",
        type=comma_separated(positive_float),
        metavar="R,R",
        help="requests a second, for constant and poisson",
    )
    add(
        "--streams",
        type=comma_separated(int_in_range(1, 10_000)),
        metavar="N,N",
        help="concurrent requests, for --profile concurrent",
    )
    add(
        "--steps", type=int_in_range(2, 100), default=0, metavar="N", help=f"stages of a sweep ({_DEFAULT_SWEEP_STEPS})"
    )
    add("--seconds", type=positive_float, default=30.0, metavar="S", help="length of each stage (%(default)g)")
    add("--route", choices=["chat", "completions"], default="chat", help="(%(default)s)")
    add("--seed", type=int_in_range(0, 2**31), default=0, metavar="N", help="seeds synthetic prompts and arrivals")
    add = command.add_argument_group("prompts").add_argument
    add("--data", type=Path, metavar="FILE", help="text, CSV, JSON, JSON Lines or Parquet; default: synthetic")
    add("--column", metavar="NAME", help="the prompts' column, if it has no usual name")
    add("--show-prompts", action="store_true", help="print the prompts of --data as JSON lines, and send nothing")
    add(
        "--prompt-tokens",
        type=int_in_range(1),
        default=0,
        metavar="N",
        help=f"length of a synthetic prompt ({_DEFAULT_PROMPT_TOKENS})",
    )
    add(
        "--prefix-tokens",
        type=int_in_range(0),
        default=0,
        metavar="N",
        help="length of a shared prefix before each prompt",
    )
    add("--prefixes", type=int_in_range(1, 100_000), default=0, metavar="N", help="number of distinct prefixes (1)")
    add("--output-tokens", type=int_in_range(1), default=128, metavar="N", help="length of each reply (%(default)s)")
    result = command.add_argument_group("result")
    add_slo_flags(result, (2.0, 0.1, 0.95))
    add = result.add_argument
    add("--plan-rate", type=positive_float, metavar="R", help="estimate the replicas for this request rate")
    add("--output", type=Path, metavar="FOLDER", help="where to write JSON, CSV and a plot")
