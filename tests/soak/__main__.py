"""`make soak`: mixed traffic on a fleet of several nodes, while its parts are killed, frozen and changed.

The fleet has five Ray nodes, two gateways, Redis as a KV store and replicas of two ranks. About every 12 s the soak
kills or freezes a replica, a rank, a node, a worker's raylet, the controller or the store; freezes a gateway, for a
while or for good; fills the state's disk, which needs root; or changes the weights, an adapter, the experts' placement,
the settings or the size. The controller is killed only in the first six minutes, so that one lives long enough to show
its growth. The seed fixes the calls and the order of the faults, but not their timing. `make test-long` has a soak of
2.5 minutes. The soak fails if:

- a call fails, unless it was cut with its gateway;
- a control route fails, although it is called again after a 503, a 507 or a broken connection;
- a call that ran under one weight version has other tokens, logprobs, text or finish reason on a new, undisturbed
  fleet;
- a call is answered by weights or an adapter that had been replaced before it was sent;
- when the fleet comes to rest, about every six minutes, a replica holds a page or a request, or a stray process is
  left;
- a process that lived two minutes gains 16 MiB of private memory or 16 descriptors over the second half of its life;
- in a soak of over 20 minutes, some kind of fault never found a victim.

A leak of under about 5 MiB a minute needs a longer soak to show. A KV pool that is still filling counts as growth, so
`--kv-memory` is small.

The manual's run, on two busy Zen 5 cores, had 23 kinds of fault, with 13 frozen gateways, 11 full disks and 4 killed
raylets. No process gained over 2.5 MiB in the second half of its life. The controller that lived 26 minutes held, in
each tenth of its life, 141, 144, 146, 146, 148, 149, 150.4, 150.6, 150.6 and 150.7 MiB. The last six minutes replace no
replica.
"""

import argparse
import asyncio
import contextlib
import ctypes
import io
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.soak import leaks, verification
from tests.soak.checkpoints import make_checkpoints
from tests.soak.disk import FillableDisk
from tests.soak.faults import FaultInjector
from tests.soak.fleet import GATEWAYS, SoakFleet, processes, role_of
from tests.soak.traffic import ADAPTERS, MODEL_NAME, SoakTraffic
from tests.support.services.kv_stores import redis_server
from tests.support.services.ray_nodes import ray_nodes

ROUND_SECONDS = 360  # after each, the fleet comes to rest and is searched for leaks
GENTLE_SHARE = 0.2  # the share of the time, at the end, so that processes live long enough to show their growth
STEP_SECONDS = 0.03  # added to a seeded model's steps, so that faults find streams under way
_PR_SET_CHILD_SUBREAPER = 36


class Soak:
    """One soak run: disturbs a fleet under traffic, replays the calls on a quiet fleet, and reports the faults."""

    def __init__(self, options, folder):
        self.options = options
        self.folder = folder
        self.began = time.monotonic()
        self.rng = random.Random(options.seed)
        self.done = Counter()
        self.faults = []
        self.refusals = Counter()  # refused control calls, by status
        self.kinds = set()  # the kinds of disruption that were on the menu
        self.ready = Counter()  # status polls, by the number of ready replicas
        self.models = make_checkpoints(folder, options.model)
        self.growth = leaks.ResourceGrowthTracker()

    def log_progress(self, text):
        print(f"{time.monotonic() - self.began:6.0f} s  {text}", file=sys.stderr, flush=True)

    def run(self):
        plugin = self.folder / "plugin"
        plugin.mkdir()
        flags = ["--served-model-name", MODEL_NAME, "--allow-path", self.folder, "--tensor-parallel-size", 2]
        if self.models.has_experts:
            flags += ["--enable-expert-parallel", "--redundant-experts", 2]
        flags += ["--max-model-len", 1024, "--max-num-seqs", 16]
        flags += ["--kv-cache-memory-bytes", f"{self.options.kv_memory or (32 if self.options.model else 6)}MiB"]
        checkpoint_bytes = sum(path.stat().st_size for path in self.models.checkpoints[0].iterdir() if path.is_file())
        disk = FillableDisk(self.folder / "disk", (64 << 20) + 8 * checkpoint_bytes)
        with disk, ray_nodes(plugin) as nodes, redis_server() as store:
            if not disk.is_mounted:
                self.log_progress("no disk will be filled, since mounting one needs root")
            for ranks in (3, 1):  # nodes with room for an odd number, so that some replicas span two
                nodes.ask("add", ranks * self.options.rank_memory)
            (plugin / "slow").write_text(str(0 if self.options.model else STEP_SECONDS))
            busy = ["--replicas", 2, "--kv-store", f"redis://127.0.0.1:{store.port}", "--rebalance", "manual"]
            busy += ["--lora-modules", *(f"{name}={self.models.adapters[0]}" for name in ADAPTERS)]
            busy += ["--request-log", self.folder / "requests.jsonl", "--state-dir", disk.folder / "state"]
            busy += ["--gateways", GATEWAYS]
            with self.serving(nodes, "soaked", *flags, *busy) as server:
                calls, injector = asyncio.run(self.disturb(server, nodes, store, disk))
            self.faults += self.strays_after_shutdown()
            for name in ("slow", "hang"):
                (plugin / name).unlink(missing_ok=True)
            lines = (self.folder / "requests.jsonl").read_text().splitlines()
            log = {entry["request_id"]: entry for entry in map(json.loads, lines)}
            unlogged = [
                call for call in calls if not (call.id in log or verification.overlaps(call, injector.gateway_losses))
            ]
            self.faults += [f"{call.id} is not in the request log" for call in unlogged]
            succeeded = [call for call in calls if call.id in log and not call.failure]
            self.faults += verification.find_stale_replies(succeeded, log, injector.changes)
            groups = verification.group_by_checkpoint(succeeded, log, injector.versions)
            self.log_progress("sending the calls again, to a quiet fleet")
            with self.serving(nodes, "quiet", *flags) as server:
                self.faults += asyncio.run(self.repeat(server, groups, log))
        return self.report(calls, log, groups, injector)

    @contextlib.contextmanager
    def serving(self, nodes, name, *flags):
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), nodes.serving(self.models.checkpoints[0], *flags) as server:
                yield server
        finally:
            (self.folder / f"{name}.log").write_text(printed.getvalue())

    async def disturb(self, server, nodes, store, disk):
        """Runs rounds of traffic and disruptions, with a search for leaks after each. Returns the calls and the
        injector.
        """
        async with SoakFleet(server) as fleet:
            traffic = SoakTraffic(fleet.session, self.options.seed, self.options.clients)
            injector = FaultInjector(fleet, nodes, store, self.models, disk)
            watching = asyncio.create_task(self.growth.watch())
            harsh, gentle = (60 * self.options.minutes * share for share in (1 - GENTLE_SHARE, GENTLE_SHARE))
            counting = asyncio.create_task(self.count_replicas(fleet))
            count = max(1, round(harsh / ROUND_SECONDS))
            for number, (seconds, is_gentle) in enumerate([*[(harsh / count, False)] * count, (gentle, True)]):
                menu = injector.menu(is_gentle, spare_controller=number > 0)  # so that one shows how its memory grows
                end = time.monotonic() + seconds
                await asyncio.gather(traffic.until(end), self.inject_faults_until(end, menu))
                (nodes.plugin / "hang").unlink(missing_ok=True)
                found = await leaks.find_leaks(fleet)
                self.faults += found
                failed = sum(
                    bool(call.failure) and not verification.is_excused(call, injector) for call in traffic.calls
                )
                self.log_progress(f"at rest after {len(traffic.calls)} calls: {failed} failed, {len(found)} leaks")
            self.faults += [
                f"watching failed: {task.exception()!r}" for task in (watching, counting) if not task.cancel()
            ]
        self.refusals = fleet.refusals
        return traffic.calls, injector

    async def count_replicas(self, fleet):
        while True:
            self.ready[len(await fleet.ready())] += 1
            await asyncio.sleep(2)

    async def inject_faults_until(self, end, menu):
        """Injects faults until `end`, on their own schedule, so that one can come during the recovery from another.

        Kinds that have not found a victim yet come first.
        """

        async def upset(work, rng):
            name = _name(work)
            try:
                if detail := await work(rng):
                    self.done[name] += 1
                    self.log_progress(f"{name}: {detail}")
            except Exception as error:
                self.faults.append(f"{name} failed: {error!r}")
                self.log_progress(self.faults[-1])

        deck = []
        due = time.monotonic()
        self.kinds |= set(map(_name, menu))
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self.rng.uniform(0, 2 * self.options.pause)) < end:
                await asyncio.sleep(due - time.monotonic())
                if not deck:
                    new = [work for work in menu if not self.done[_name(work)]]
                    deck = self.rng.sample(list(menu), sum(menu.values()), counts=menu.values())
                    deck += self.rng.sample(new, len(new))
                tasks.create_task(upset(deck.pop(), random.Random(self.rng.random())))

    def strays_after_shutdown(self):
        """Describes the fleet's processes that are still alive a grace period after it was shut down."""
        deadline = time.monotonic() + leaks.GRACE_SECONDS
        while True:
            roles = {process: role_of(title) for process, title in processes().items()}
            found = leaks.describe_stray_processes(roles)
            if not found or time.monotonic() >= deadline:
                return found
            time.sleep(0.5)

    async def repeat(self, server, groups, log):
        async with SoakFleet(server) as fleet:
            return await verification.find_replay_mismatches(fleet, self.models, groups, log)

    def report(self, calls, log, groups, injector):
        """Returns the run's figures. A run that exercised too little counts that among its faults."""
        compared = [call for group in groups.values() for call in group]
        excused = {call.id for call in calls if verification.is_excused(call, injector)}
        failed = [f"{call.id} failed: {call.failure}" for call in calls if call.failure and call.id not in excused]
        moves = Counter(attempt["outcome"] for entry in log.values() for attempt in entry.get("replicas", ()))
        counts = {"upset": self.done, "compared": compared}
        vacuous = [f"nothing was {what}" for what, some in counts.items() if not some]
        if 60 * self.options.minutes * GENTLE_SHARE > 2 * leaks.MIN_LIFETIME_SECONDS:
            vacuous += [
                f"no {role} lived long enough to be judged" for role in leaks.ROLES - self.growth.gains().keys()
            ]
            vacuous += [f"{name} never found a victim" for name in self.kinds - self.done.keys()]
        if self.done["fill disk"] and not self.refusals[507]:
            vacuous.append("no control call was refused for a full disk")
        return {
            "seed": self.options.seed,
            "minutes": self.options.minutes,
            "upsets": self.done.total(),
            "upsets_by_kind": dict(self.done.most_common()),
            "calls": len(calls),
            "tokens": sum(call.tokens for call in calls),
            "failed": len(failed),
            "cut_with_their_gateway": len(excused),
            "control_refusals_by_status": dict(self.refusals),
            "gateway_replacement_seconds": injector.replacement_seconds,
            "stays_by_outcome": dict(moves),
            "compared": len(compared),
            "compared_after_moving": sum(len(log[call.id]["replicas"]) > 1 for call in compared),
            "longest_pause_seconds": round(max(call.longest_pause for call in calls), 1),
            "share_with_no_replica": round(self.ready[0] / self.ready.total(), 2),
            "growth": {
                role: {"longest_life_seconds": round(life), "mib": round(size / 2**20, 1), "descriptors": descriptors}
                for role, (life, size, descriptors) in self.growth.gains().items()
            },
            "controller_mib_by_tenth_of_life": self.growth.curve("controller"),
            "faults": failed + self.faults + self.growth.leaks() + vacuous,
        }


def _name(upset):
    return upset.__name__.replace("_", " ")


def main():
    parser = argparse.ArgumentParser(
        "make soak", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30, help="minutes of traffic (%(default)s)")
    parser.add_argument("--pause", type=float, default=12, help="mean seconds between faults (%(default)s)")
    parser.add_argument("--clients", type=int, default=12, help="(%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the calls and the order of the faults")
    parser.add_argument("--model", help="default: a small seeded MoE model")
    parser.add_argument("--rank-memory", type=int, default=500, help="MiB that a rank reserves (%(default)s)")
    parser.add_argument(
        "--kv-memory", type=int, help="MiB for a rank; 6, or 32 with --model. A slow filling seems a leak"
    )
    parser.add_argument("--keep", action="store_true", help="keep the logs, even if nothing goes wrong")
    options = parser.parse_args()
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        parser.error("it needs redis-server")
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = Path(tempfile.mkdtemp(prefix="shoal-soak-"))
    print(f"Logs are in {folder}, which is kept if anything goes wrong.", file=sys.stderr)
    report = Soak(options, folder).run()
    print(json.dumps(report, indent=2))
    if not (report["faults"] or options.keep):
        shutil.rmtree(folder)
    return bool(report["faults"])


if __name__ == "__main__":
    sys.exit(main())
