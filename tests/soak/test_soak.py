import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.soak import leaks, verification
from tests.soak.traffic import MODEL_NAME, SoakRequest


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_short_soak_fails_no_call_changes_no_bit_and_leaks_nothing():
    command = [sys.executable, "-m", "tests.soak", "--minutes", "2.5", "--pause", "6", "--seed", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:] + done.stdout
    report = json.loads(done.stdout)
    assert len(report["upsets_by_kind"]) >= 10
    assert report["upsets"] >= 12 and report["compared"] >= 50 and report["compared_after_moving"] > 0


def test_only_calls_of_one_version_are_compared():
    versions = {"old": (0, "recompute", 0), "kept": (1, "keep", 10), "new": (0, "recompute", 20)}
    cases = {"a": (1, ["old"]), "b": (9, ["kept"]), "c": (11, ["kept"]), "d": (19, ["kept", "new"]), "e": (19, ["new"])}
    calls = [SoakRequest(name, "", {}, sent=sent) for name, (sent, _) in cases.items()]
    groups = verification.group_by_checkpoint(
        calls, {name: {"weight_versions": case[1]} for name, case in cases.items()}, versions
    )
    assert {checkpoint: [call.id for call in group] for checkpoint, group in groups.items()} == {
        0: ["a", "e"],
        1: ["c"],
    }


def test_a_call_must_not_get_what_was_replaced_before_it_was_sent():
    changes = [verification.VersionChange(MODEL_NAME, "v1", 1, 2), verification.VersionChange(MODEL_NAME, "v2", 5, 8)]
    changes += [
        verification.VersionChange("first", "x", 1, 4),
        verification.VersionChange("first", "y", 2, 3),
    ]  # either may have won
    cases = {"a": (6, "v1", "x"), "b": (6, "v2", "y"), "c": (9, "v1", "x"), "d": (9, "v2", "w"), "e": (1, "v0", "w")}
    calls = [SoakRequest(name, "", {"model": "first"}, sent=case[0]) for name, case in cases.items()]
    log = {name: {"weight_versions": [case[1]], "adapter_ids": [case[2]]} for name, case in cases.items()}
    assert [fault[0] for fault in verification.find_stale_replies(calls, log, changes)] == ["c", "d"]


def test_only_a_lost_gateway_excuses_a_failure():
    injector = SimpleNamespace(gateway_losses=[(10, 15)])
    cases = {"cut": (9, 15, True), "cut later": (17, 20, True), "refused": (9, 15, False)}
    calls = [
        SoakRequest(name, "", {}, sent=sent, ended=ended, was_cut=cut) for name, (sent, ended, cut) in cases.items()
    ]
    assert [call.id for call in calls if verification.is_excused(call, injector)] == ["cut"]


def test_steady_growth_is_a_leak_and_warming_up_is_not():
    growth = leaks.ResourceGrowthTracker()
    for role, size in (("gateway", lambda t: t << 17), ("replica", lambda t: min(t, 100) << 20)):
        growth._readings[role, None] = [(t, size(t), 9) for t in range(0, 600, 3)]
    assert [leak.split()[1] for leak in growth.leaks()] == ["gateway"]
