"""What `shoal bench` is asked to do: its flags."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal.configs.errors import StartupError
from shoal.ops.cli.flags import add_server_flags, add_slo_flags, comma_separated, int_in_range, positive_float

LoadProfile = Literal["sweep", "constant", "poisson", "concurrent"]

_STEPS, _PROMPT_TOKENS = 8, 256


@dataclass
class BenchOptions:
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
        rules = {
            "--rate goes with --profile constant or poisson, and they need it": bool(self.rate)
            == (self.profile in ("constant", "poisson")),
            "--streams goes with --profile concurrent, and that needs it": bool(self.streams)
            == (self.profile == "concurrent"),
            "--steps is for --profile sweep": self.profile == "sweep" or not self.steps,
            "--column and --show-prompts need --data": self.data or not (self.column or self.show_prompts),
            "--prompt-tokens, --prefix-tokens and --tokenizer are for synthetic prompts, not --data": not self.data
            or not (self.prompt_tokens or self.prefix_tokens or self.tokenizer),
            "--prefixes needs --prefix-tokens": self.prefix_tokens or not self.prefixes,
        }
        if broken := next((rule for rule, holds in rules.items() if not holds), None):
            raise StartupError(broken)
        self.steps, self.prefixes = self.steps or _STEPS, self.prefixes or 1
        self.prompt_tokens = self.prompt_tokens or _PROMPT_TOKENS


def add_bench_flags(command: argparse.ArgumentParser) -> None:
    add_server_flags(command, admin=True)
    add = command.add_argument_group("load").add_argument
    add("--profile", choices=["sweep", "constant", "poisson", "concurrent"], default="sweep", help="(%(default)s)")
    add("--rate", type=comma_separated(positive_float), metavar="R,R", help="calls a second, for constant and poisson")
    add("--streams", type=comma_separated(int_in_range(1, 10_000)), metavar="N,N", help="calls at once, for concurrent")
    add("--steps", type=int_in_range(2, 100), default=0, metavar="N", help=f"stages of a sweep ({_STEPS})")
    add("--seconds", type=positive_float, default=30.0, metavar="S", help="of each stage (%(default)g)")
    add("--route", choices=["chat", "completions"], default="chat", help="(%(default)s)")
    add("--seed", type=int_in_range(0, 2**31), default=0, metavar="N", help="of synthetic prompts and arrivals")
    add = command.add_argument_group("prompts").add_argument
    add("--data", type=Path, metavar="FILE", help="text, CSV, JSON, JSON Lines or Parquet; default: synthetic")
    add("--column", metavar="NAME", help="of the prompts, if it has no usual name")
    add("--show-prompts", action="store_true", help="print those of --data as JSON lines, and send nothing")
    add(
        "--prompt-tokens",
        type=int_in_range(1),
        default=0,
        metavar="N",
        help=f"of a synthetic prompt ({_PROMPT_TOKENS})",
    )
    add("--prefix-tokens", type=int_in_range(0), default=0, metavar="N", help="of a shared prefix before it")
    add("--prefixes", type=int_in_range(1, 100_000), default=0, metavar="N", help="how many different ones (1)")
    add("--output-tokens", type=int_in_range(1), default=128, metavar="N", help="of each reply (%(default)s)")
    add_slo_flags(result := command.add_argument_group("result"), (2.0, 0.1, 0.95))
    add = result.add_argument
    add("--plan-rate", type=positive_float, metavar="R", help="say how many replicas this many calls a second need")
    add("--output", type=Path, metavar="FOLDER", help="for JSON, CSV and a plot")
