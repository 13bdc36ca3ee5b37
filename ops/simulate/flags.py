"""The flags of `shoal simulate`."""

import argparse
from pathlib import Path

from shoal.ops.cli.flags import (
    add_settings_flags,
    add_slo_flags,
    comma_separated,
    int_in_range,
    non_negative_float,
    positive_float,
    positive_fraction,
)

# The settings of `shoal serve` that the policies read.
_POLICY_SETTINGS = (
    *("replicas", "min_replicas", "max_replicas", "scale_down_delay", "target_ttft", "target_tpot"),
    *("target_queued_tokens", "max_num_seqs", "max_queued_requests", "routing", "rebalance"),
)


def add_simulate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("bench", type=Path, metavar="RESULTS", help="the folder of `shoal bench --output`")
    add = command.add_argument_group("traffic").add_argument
    rate_help = "requests a second; several values are interpolated linearly over the run"
    add("--rate", type=comma_separated(non_negative_float), required=True, metavar="R,R", help=rate_help)
    add("--seconds", type=positive_float, default=600.0, metavar="S", help="simulated time (%(default)g)")
    add("--arrivals", choices=["poisson", "constant"], default="poisson", help="(%(default)s)")
    add("--bursts", type=int_in_range(0, 10_000), default=0, metavar="N", help="random bursts, each of 2 to 15 minutes")
    add(
        "--burst-size",
        type=positive_float,
        default=1.5,
        metavar="X",
        help="a burst's multiple of the rate (%(default)g)",
    )
    add("--prompt-tokens", type=int_in_range(1), metavar="N", help="default: as in the benchmark")
    add("--output-tokens", type=int_in_range(1), metavar="N", help="default: as in the benchmark")
    add(
        "--spread",
        type=positive_fraction,
        default=0.0,
        metavar="X",
        help="standard deviation of the logarithm of those lengths; default: none",
    )
    prefix_help = "length of a shared prefix before each prompt; default: the benchmark's, or 0 with --prompt-tokens"
    add("--prefix-tokens", type=int_in_range(0), metavar="N", help=prefix_help)
    add(
        "--prefixes",
        type=int_in_range(1),
        metavar="N",
        help="number of distinct prefixes; default: the benchmark's with its prefix, or 1",
    )
    add("--seed", type=int_in_range(0, 2**31), default=0, metavar="N")
    add_settings_flags(command.add_argument_group("fleet, as for `shoal serve`"), _POLICY_SETTINGS)
    add = command.add_argument_group("machines").add_argument
    add(
        "--start-seconds",
        type=non_negative_float,
        default=30.0,
        metavar="S",
        help="time for a replica to start (%(default)g)",
    )
    add(
        "--per-node",
        type=int_in_range(1),
        default=1,
        metavar="N",
        help="replicas that a node has room for (%(default)s)",
    )
    add(
        "--node-capacity",
        type=positive_float,
        metavar="X",
        help="replicas of a node that can step at full speed; default: as fitted, or all",
    )
    add = command.add_argument_group("experts").add_argument
    add(
        "--experts",
        type=int_in_range(0, 4096),
        default=0,
        metavar="N",
        help="experts per layer, to simulate their placement",
    )
    add("--expert-ranks", type=int_in_range(1, 1024), default=1, metavar="N", help="ranks that share the experts")
    add("--redundant-experts", type=int_in_range(0, 4096), default=0, metavar="N")
    add(
        "--expert-share",
        type=positive_fraction,
        default=0.5,
        metavar="SHARE",
        help="the experts' share of a step's time (%(default)g)",
    )
    result = command.add_argument_group("result")
    add_slo_flags(result, None)
    result.add_argument("--output", type=Path, metavar="FOLDER", help="where to write JSON and a plot")
