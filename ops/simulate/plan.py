"""The flags of `shoal simulate`."""

import argparse
from pathlib import Path

from shoal.ops.flags import above_zero, add_settings, add_target, listed, not_negative, share, whole

# Those of `shoal serve` that the policies read.
_SETTINGS = (
    *("replicas", "min_replicas", "max_replicas", "scale_down_delay", "target_ttft", "target_tpot"),
    *("target_queued_tokens", "max_num_seqs", "max_queued_requests", "routing", "rebalance"),
)


def add_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("bench", type=Path, metavar="RESULTS", help="the folder of `shoal bench --output`")
    add = command.add_argument_group("traffic").add_argument
    rate = "calls a second; several are joined by straight lines, from the start to the end"
    add("--rate", type=listed(not_negative), required=True, metavar="R,R", help=rate)
    add("--seconds", type=above_zero, default=600.0, metavar="S", help="(%(default)g)")
    add("--arrivals", choices=["poisson", "constant"], default="poisson", help="(%(default)s)")
    add("--bursts", type=whole(0, 10_000), default=0, metavar="N", help="of 2 to 15 minutes, at random times")
    add("--burst-size", type=above_zero, default=1.5, metavar="X", help="times the rate (%(default)g)")
    add("--prompt-tokens", type=whole(1), metavar="N", help="default: as in the benchmark")
    add("--output-tokens", type=whole(1), metavar="N", help="default: as in the benchmark")
    add("--spread", type=share, default=0.0, metavar="X", help="of the logarithm of those lengths; default: none")
    prefix = "of a shared prefix before each prompt; default: the benchmark's, or 0 with --prompt-tokens"
    add("--prefix-tokens", type=whole(0), metavar="N", help=prefix)
    add("--prefixes", type=whole(1), metavar="N", help="how many; default: the benchmark's with its prefix, or 1")
    add("--seed", type=whole(0, 2**31), default=0, metavar="N")
    add_settings(command.add_argument_group("fleet, as for `shoal serve`"), _SETTINGS)
    add = command.add_argument_group("machines").add_argument
    add("--start-seconds", type=not_negative, default=30.0, metavar="S", help="that a replica takes (%(default)g)")
    add("--per-node", type=whole(1), default=1, metavar="N", help="replicas that a node has room for (%(default)s)")
    add(
        "--node-capacity",
        type=above_zero,
        metavar="X",
        help="how many can step at full speed; default: as fitted, or all",
    )
    add = command.add_argument_group("experts").add_argument
    add("--experts", type=whole(0, 4096), default=0, metavar="N", help="in a layer, to simulate their placement")
    add("--expert-ranks", type=whole(1, 1024), default=1, metavar="N", help="that share them")
    add("--redundant-experts", type=whole(0, 4096), default=0, metavar="N")
    add("--expert-share", type=share, default=0.5, metavar="SHARE", help="of a step's time (%(default)g)")
    add_target(result := command.add_argument_group("result"), None)
    result.add_argument("--output", type=Path, metavar="FOLDER", help="for JSON and a plot")
