"""Every control operation against a disk that fails at each of its writes in turn."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import shutil

import pytest

from shoal.actors.controller import loops
from shoal.api.errors import to_api_error
from shoal.api.protocol.training import BeginUpdateBody, UpdateFromDiskBody, UpdateOptions
from shoal.configs.errors import DiskFullError, FleetError, ShoalError, StartupError
from tests.support.fakes.failing_disk import FailingDisk
from tests.support.harness.controller import EMPTY_NODE, ControllerHarness, wait_until
from tests.support.models.adapters import make_peft_model


@pytest.fixture(scope="module")
def files(seeded, tmp_path_factory):
    """A checkpoint, and two adapters for it."""
    folder, model = seeded("llama")
    adapters = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, adapter in enumerate(adapters):
        make_peft_model(model, adapter, seed)
    return folder, *adapters


def config(files, **more):
    return {"model": files[0], "served-model-name": "m"} | more


async def nothing(fleet, files):
    pass


async def trained(fleet, files):
    await fleet.push(2.0)
    await fleet.load("x", files[1])


async def paused(fleet, files):
    await fleet.controller.pause_generation("m", "retract")


async def paused_with_a_bucket(fleet, files):
    await paused(fleet, files)
    await fleet.push(3.0)


async def asleep(fleet, files):
    await fleet.controller.set_asleep("m", ["weights"], True)


async def drained(fleet, files):
    await fleet.controller.drain(EMPTY_NODE.address, True)


async def update_in_steps(fleet, files):
    await fleet.controller.begin_update("m", BeginUpdateBody())
    with contextlib.suppress(FleetError):  # the end must report it again
        await fleet.push(4.0)
    await fleet.controller.end_update("m", UpdateOptions())


# Each with what is done before it.
OPERATIONS = {
    "first push": (nothing, lambda fleet, files: fleet.push(5.0)),
    "push": (trained, lambda fleet, files: fleet.push(5.0)),
    "update in steps": (trained, update_in_steps),
    "update from disk": (
        trained,
        lambda fleet, files: fleet.controller.update_from_disk(
            "m", UpdateFromDiskBody(model_path=str(files[0])), (str(files[0]),)
        ),
    ),
    "roll back": (trained, lambda fleet, files: fleet.controller.roll_back_weights("m", UpdateOptions())),
    "relabel": (trained, lambda fleet, files: fleet.controller.set_version_label("m", "new", False)),
    "pause": (nothing, paused),
    "continue": (paused, lambda fleet, files: fleet.controller.continue_generation("m")),
    "continue and commit": (paused_with_a_bucket, lambda fleet, files: fleet.controller.continue_generation("m")),
    "sleep": (trained, asleep),
    "wake": (asleep, lambda fleet, files: fleet.controller.set_asleep("m", ["weights"], False)),
    "load an adapter": (nothing, lambda fleet, files: fleet.load("x", files[1])),
    "replace an adapter": (trained, lambda fleet, files: fleet.load("x", files[2])),
    "unload an adapter": (trained, lambda fleet, files: fleet.controller.unload_adapter("m", "x")),
    "scale": (nothing, lambda fleet, files: fleet.controller.update_model("m", {"replicas": 2})),
    "drain": (nothing, drained),
    "undrain": (drained, lambda fleet, files: fleet.controller.drain(EMPTY_NODE.address, False)),
    "apply": (
        trained,
        lambda fleet, files: fleet.apply(
            config(files, replicas=2, lora_modules=[f"y={files[2]}"]), config(files) | {"served-model-name": "n"}
        ),
    ),
}


async def view(fleet):
    """Returns the fleet's state, once memory, the disk, the replicas and the gateway are seen to agree on it."""
    await fleet.controller._manager.repair_state_folder()
    await fleet.controller.flush_cache("m")
    whole = await fleet.controller.status()
    status = await fleet.status()
    replica_target, gateway_target = (fleet.seen["m", f"coordinator.{side}"] for side in ("replicas", "gateways"))
    saved = json.loads((fleet.folder / replica_target.store.folder / "state.json").read_text())
    assert (
        status["weight_version"]
        == replica_target.engine_state.version
        == gateway_target.version
        == saved["current"]["label"]
    )
    assert replica_target.engine_state.manifest == saved["current"]["manifest"]
    assert status["paused"] == saved["paused"] and status["asleep"] == saved["asleep"] == list(
        replica_target.engine_state.asleep
    )
    assert (gateway_target.hold != "none") == bool(status["paused"] or status["asleep"])

    catalog = fleet.seen["m", "registry.replicas"]
    index = json.loads((fleet.folder / catalog.store.folder / "adapters.json").read_text())
    adapters = {name: entry["id"] for name, entry in index["entries"].items()}
    assert adapters == {name: entry.id for name, entry in fleet.adapters().items()}
    assert catalog.entries == fleet.adapters() and list(adapters) == status["adapters"] and not status["lost"]

    state = json.loads((fleet.folder / "fleet.json").read_text())
    assert {name: own["size"] for name, own in state["models"].items()} == {
        model["name"]: model["desired_replicas"] for model in whole["models"]
    }
    assert bool(state["barred"]) == (whole["nodes"][1]["state"] == "drained")
    lasting = status["weight_version"], fleet.norm(), adapters, status["desired_replicas"], state["barred"]
    return {"lasting": lasting, "models": list(state["models"]), "hold": (status["paused"], status["asleep"])}


def leftovers(folder):
    """Returns the files that no saved state names."""
    named = "".join(
        path.read_text() for path in folder.glob("*/*/*.json") if path.name in ("state.json", "adapters.json")
    )
    named += "".join(path.read_text() for path in folder.glob("weights/*/*.weights.json") if path.name in named)
    patterns = ("*.draft", "draft-*", "inbox-*", "*.safetensors", "*.weights.json")
    return {path.name for own in patterns for path in folder.rglob(own) if path.name.partition(".")[0] not in named}


QUICK = ("push", "continue", "load an adapter", "scale")
CASES = [
    pytest.param(name, kind, once, marks=[] if name in QUICK and (kind, once) == ("full", False) else pytest.mark.long)
    for kind, once in [("full", False), ("read-only", False), ("full", True)]
    for name in OPERATIONS
]


@pytest.mark.parametrize(("name", "kind", "once"), CASES)
def test_each_failed_write_leaves_the_fleet_whole_and_so_does_a_restart(files, tmp_path, monkeypatch, name, kind, once):
    prepare, operate = OPERATIONS[name]
    monkeypatch.setattr(
        loops, "REPAIR_INTERVAL_SECONDS", 3600
    )  # so that the writes which are counted are the operation's

    async def attempt(first):
        """Returns the views before and after, the error, and whether any write failed."""
        folder = tmp_path / str(first)
        disk = FailingDisk(folder, kind, first, once)
        async with ControllerHarness(folder, monkeypatch) as fleet:
            await fleet.apply(config(files))
            await prepare(fleet, files)
            before = await view(fleet)
            litter = leftovers(folder)
            error = None
            with disk.installed(monkeypatch):
                try:
                    await operate(fleet, files)
                except ShoalError as failure:
                    error = failure
            if error:
                assert os.strerror(disk.number) in str(error)
                expected = 507 if kind == "full" else 503
                assert isinstance(error, StartupError) if name == "apply" else to_api_error(error).status == expected
            if error and kind == "full":
                await wait_until(lambda: leftovers(folder) <= litter)
            after = await view(fleet)
            await fleet.restart()
            assert await view(fleet) == after
            given = {} if name != "apply" or error else {"replicas": 2, "lora_modules": [f"y={files[2]}"]}
        async with ControllerHarness(folder, monkeypatch) as fleet:
            await fleet.apply(config(files, **given))
            assert (await view(fleet))["lasting"] == after["lasting"]
        shutil.rmtree(folder)
        return before, after, error, disk.failures

    async def main():
        succeeded = []
        failed = 0
        for first in itertools.count():
            before, after, error, failures = await attempt(first)
            if error:
                failed += 1
                assert after == before, f"write {first} failed, yet the fleet has changed"
            else:
                succeeded.append(after)
            if not failures:
                break
        assert failed and after != before and all(own == after for own in succeeded)

    asyncio.run(main())


@pytest.mark.parametrize("prepare", [paused, paused_with_a_bucket])
def test_a_pause_ends_at_its_timeout_while_the_disk_stays_full(files, tmp_path, monkeypatch, prepare):
    async def main():
        async with ControllerHarness(tmp_path / "state", monkeypatch) as fleet:
            await fleet.apply(config(files))
            await prepare(fleet, files)
            with FailingDisk(tmp_path, "full").installed(monkeypatch):
                with pytest.raises(DiskFullError):
                    await fleet.controller.continue_generation("m")
                assert fleet.seen["m", "coordinator.gateways"].hold == "retract"
                fleet.controller._manager.model_controls["m"].transactions._last_call_time -= 10_000
                await wait_until(lambda: fleet.seen["m", "coordinator.gateways"].hold == "none")
                await fleet.restart()
                assert not (await fleet.status())["paused"]
            assert (await view(fleet))["hold"] == (None, [])

    asyncio.run(main())


def test_lost_replicas_are_replaced_while_the_disk_is_full_and_that_is_said_once(files, tmp_path, monkeypatch, caplog):
    async def main():
        async with ControllerHarness(tmp_path / "state", monkeypatch) as fleet:
            await fleet.apply(config(files))
            with FailingDisk(tmp_path, "full").installed(monkeypatch) as disk:
                reconciler = fleet.controller._reconciler
                reconciler.state.models["m"] = reconciler.state.models["m"].with_pool_size(
                    False, 2
                )  # as the autoscaler does
                await wait_until(lambda: len(fleet.deployed) == 2)
                fleet.stop(lost := next(iter(fleet.deployed)), False)
                await wait_until(lambda: len(fleet.deployed) == 2 and lost not in fleet.deployed and disk.failures > 10)
            assert (await view(fleet))["lasting"][3] == 2

    monkeypatch.setattr(loops, "REPAIR_INTERVAL_SECONDS", 0.01)
    asyncio.run(main())
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1 and "Traceback" not in caplog.text


def test_a_replica_that_has_no_room_for_a_change_is_not_the_callers_fault(files, tmp_path, monkeypatch):
    async def main():
        async with ControllerHarness(tmp_path / "state", monkeypatch) as fleet:
            await fleet.apply(config(files))
            before = await view(fleet)
            for channel in ("coordinator.replicas", "registry.replicas"):
                fleet.answers["m", channel] = DiskFullError("a node could not fetch it")
            with pytest.raises(DiskFullError, match="a replica could not"):
                await fleet.push(2.0)
            with pytest.raises(DiskFullError, match="a replica could not"):
                await fleet.load("x", files[1])
            assert await view(fleet) == before and not leftovers(fleet.folder)

    asyncio.run(main())
