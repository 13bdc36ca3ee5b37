"""`make soak`: mixed traffic on a fleet of several nodes, while its parts are killed, frozen and changed."""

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
GENTLE_SHARE = 0.2  # of the time, at the end, so that processes live long enough to show their growth
STEP_SECONDS = 0.03  # that a seeded model's steps are lengthened by, so that upsets find streams under way
_PR_SET_CHILD_SUBREAPER = 36


class Soak:
    def __init__(self, options, folder):
        self.options, self.folder, self.began = options, folder, time.monotonic()
        self.chance, self.done, self.faults = random.Random(options.seed), Counter(), []
        self.refusals = Counter()  # of control calls, by status
        self.kinds = set()  # of upset, that were on offer
        self.ready = Counter()  # looks at the fleet, by the replicas that were ready
        self.stock, self.growth = make_checkpoints(folder, options.model), leaks.ResourceGrowthTracker()

    def say(self, text):
        print(f"{time.monotonic() - self.began:6.0f} s  {text}", file=sys.stderr, flush=True)

    def run(self):
        (plugin := self.folder / "plugin").mkdir()
        flags = ["--served-model-name", MODEL_NAME, "--allow-path", self.folder, "--tensor-parallel-size", 2]
        flags += ["--enable-expert-parallel", "--redundant-experts", 2] * self.stock.has_experts
        flags += ["--max-model-len", 1024, "--max-num-seqs", 16]
        flags += ["--kv-cache-memory-bytes", f"{self.options.kv_memory or (32 if self.options.model else 6)}MiB"]
        checkpoint_bytes = sum(path.stat().st_size for path in self.stock.checkpoints[0].iterdir() if path.is_file())
        disk = FillableDisk(self.folder / "disk", (64 << 20) + 8 * checkpoint_bytes)
        with disk, ray_nodes(plugin) as nodes, redis_server() as store:
            if not disk.is_mounted:
                self.say("no disk will be filled, since mounting one needs root")
            for ranks in (3, 1):  # nodes with room for an odd number, so that some replicas span two
                nodes.ask("add", ranks * self.options.rank_memory)
            (plugin / "slow").write_text(str(0 if self.options.model else STEP_SECONDS))
            busy = ["--replicas", 2, "--kv-store", f"redis://127.0.0.1:{store.port}", "--rebalance", "manual"]
            busy += ["--lora-modules", *(f"{name}={self.stock.adapters[0]}" for name in ADAPTERS)]
            busy += ["--request-log", self.folder / "requests.jsonl", "--state-dir", disk.folder / "state"]
            busy += ["--gateways", GATEWAYS]
            with self.serving(nodes, "soaked", *flags, *busy) as server:
                calls, upsets = asyncio.run(self.disturb(server, nodes, store, disk))
            self.faults += self.strays_after_shutdown()
            for name in ("slow", "hang"):
                (plugin / name).unlink(missing_ok=True)
            lines = (self.folder / "requests.jsonl").read_text().splitlines()
            log = {entry["request_id"]: entry for entry in map(json.loads, lines)}
            unlogged = [
                call for call in calls if not (call.id in log or verification.overlaps(call, upsets.gateway_losses))
            ]
            self.faults += [f"{call.id} is not in the request log" for call in unlogged]
            whole = [call for call in calls if call.id in log and not call.failure]
            self.faults += verification.find_stale_replies(whole, log, upsets.changes)
            groups = verification.group_by_checkpoint(whole, log, upsets.versions)
            self.say("sending the calls again, to a quiet fleet")
            with self.serving(nodes, "quiet", *flags) as server:
                self.faults += asyncio.run(self.repeat(server, groups, log))
        return self.report(calls, log, groups, upsets)

    @contextlib.contextmanager
    def serving(self, nodes, name, *flags):
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), nodes.serving(self.stock.checkpoints[0], *flags) as server:
                yield server
        finally:
            (self.folder / f"{name}.log").write_text(printed.getvalue())

    async def disturb(self, server, nodes, store, disk):
        async with SoakFleet(server) as fleet:
            traffic = SoakTraffic(fleet.session, self.options.seed, self.options.clients)
            upsets, watching = (
                FaultInjector(fleet, nodes, store, self.stock, disk),
                asyncio.create_task(self.growth.watch()),
            )
            harsh, gentle = (60 * self.options.minutes * share for share in (1 - GENTLE_SHARE, GENTLE_SHARE))
            counting = asyncio.create_task(self.count_replicas(fleet))
            count = max(1, round(harsh / ROUND_SECONDS))
            for number, (seconds, is_gentle) in enumerate([*[(harsh / count, False)] * count, (gentle, True)]):
                menu = upsets.menu(is_gentle, spare_controller=number > 0)  # so that one shows how its memory grows
                end = time.monotonic() + seconds
                await asyncio.gather(traffic.until(end), self.upset_until(end, menu))
                (nodes.plugin / "hang").unlink(missing_ok=True)
                self.faults += (found := await leaks.find_leaks(fleet))
                failed = sum(bool(call.failure) and not verification.is_excused(call, upsets) for call in traffic.calls)
                self.say(f"at rest after {len(traffic.calls)} calls: {failed} failed, {len(found)} leaks")
            self.faults += [
                f"watching failed: {task.exception()!r}" for task in (watching, counting) if not task.cancel()
            ]
        self.refusals = fleet.refusals
        return traffic.calls, upsets

    async def count_replicas(self, fleet):
        while True:
            self.ready[len(await fleet.ready())] += 1
            await asyncio.sleep(2)

    async def upset_until(self, end, menu):
        """On a schedule of their own, so that one comes while the fleet is still recovering from another. Kinds
        that have not landed yet come first."""

        async def upset(work, chance):
            name = _name(work)
            try:
                if detail := await work(chance):
                    self.done[name] += 1
                    self.say(f"{name}: {detail}")
            except Exception as error:
                self.faults.append(f"{name} failed: {error!r}")
                self.say(self.faults[-1])

        deck, due = [], time.monotonic()
        self.kinds |= set(map(_name, menu))
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self.chance.uniform(0, 2 * self.options.pause)) < end:
                await asyncio.sleep(due - time.monotonic())
                if not deck:
                    new = [work for work in menu if not self.done[_name(work)]]
                    deck = self.chance.sample(list(menu), sum(menu.values()), counts=menu.values())
                    deck += self.chance.sample(new, len(new))
                tasks.create_task(upset(deck.pop(), random.Random(self.chance.random())))

    def strays_after_shutdown(self):
        deadline = time.monotonic() + leaks.GRACE_SECONDS
        while (
            found := leaks.describe_stray_processes({p: role_of(t) for p, t in processes().items()})
        ) and time.monotonic() < deadline:
            time.sleep(0.5)
        return found

    async def repeat(self, server, groups, log):
        async with SoakFleet(server) as fleet:
            return await verification.find_replay_mismatches(fleet, self.stock, groups, log)

    def report(self, calls, log, groups, upsets):
        compared = [call for group in groups.values() for call in group]
        excused = {call.id for call in calls if verification.is_excused(call, upsets)}
        failed = [f"{call.id} failed: {call.failure}" for call in calls if call.failure and call.id not in excused]
        moves = Counter(leg["outcome"] for entry in log.values() for leg in entry.get("replicas", ()))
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
            "gateway_replacement_seconds": upsets.replacement_seconds,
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
    parser = argparse.ArgumentParser("make soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of traffic (%(default)s)")
    parser.add_argument("--pause", type=float, default=12, help="mean seconds between upsets (%(default)s)")
    parser.add_argument("--clients", type=int, default=12, help="(%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the calls and the order of the upsets")
    parser.add_argument("--model", help="default: a small seeded mixture of experts")
    parser.add_argument("--rank-memory", type=int, default=500, help="MiB that a rank reserves (%(default)s)")
    parser.add_argument(
        "--kv-memory", type=int, help="MiB for a rank; 6, or 32 with --model. A slow filling seems a leak"
    )
    parser.add_argument("--keep", action="store_true", help="the logs, even if nothing goes wrong")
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
