"""Saved state follows a model's content, survives the loss of its folder, and is its owner's alone."""

import asyncio
import hashlib
import json
import os
import shutil
import stat
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch

from shoal.actors.controller.state import fingerprints
from shoal.actors.controller.state.fingerprints import CheckpointFingerprints
from shoal.actors.controller.state.store import FleetStateStore
from shoal.actors.controller.target_state import short_hash
from shoal.api.protocol.training import UpdateFromDiskBody
from shoal.configs.errors import FleetError, RefusedError, StartupError
from tests.support.fakes.failing_disk import FailingDisk
from tests.support.harness.controller import NORM, ControllerHarness, wait_until
from tests.support.models.adapters import make_peft_model

FIRST = "1" * 40
SECOND = "2" * 40


class Site:
    """A state folder, a checkpoint and an adapter for it."""

    def __init__(self, folder, checkpoint, adapter, monkeypatch):
        self.state = folder / "state"
        self.adapter = adapter
        self._monkeypatch = monkeypatch
        self.checkpoint = shutil.copytree(checkpoint, folder / "checkpoint")
        self.hub = folder / "hub"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(self.hub))

    def model(self, name="m", **more):
        return {"model": self.checkpoint, "served-model-name": name} | more

    def on_the_hub(self, commit, name="m"):
        """Puts the checkpoint in the hub's cache, laid out as its client does."""
        repository = self.hub / "models--team--base"
        for folder in (repository / "blobs", repository / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        for path in self.checkpoint.iterdir():
            blob = shutil.copy(path, repository / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest())
            (repository / "snapshots" / commit / path.name).symlink_to(blob)
        return {"model": "team/base", "revision": commit, "served-model-name": name}

    def cluster(self):
        return ControllerHarness(self.state, self._monkeypatch)

    def train(self, *models, pushes=2):
        """Runs a cluster in which the first model gets weights, an adapter and a size."""

        async def main():
            name = models[0]["served-model-name"]
            async with self.cluster() as fleet:
                await fleet.apply(*models)
                for _ in range(pushes):
                    await fleet.push(2.0, name)
                await fleet.load("x", self.adapter, name)
                await fleet.controller.update_model(name, {"replicas": 2})

        asyncio.run(main())

    def start(self, *models):
        """Runs a cluster. Returns each model's pushed norm, adapters and size."""

        async def main():
            async with self.cluster() as fleet:
                await fleet.apply(*models)
                sizes = {name: (await fleet.status(name))["desired_replicas"] for name in fleet.names}
                return [(fleet.norm(name), list(fleet.adapters(name)), sizes[name]) for name in fleet.names]

        return asyncio.run(main())

    def as_released(self):
        """Turns the folder into one of the first release, whose folders were named for a name and a revision."""
        for key, own in json.loads((self.state / "models.json").read_text())["models"].items():
            for part in ("weights", "adapters"):
                (self.state / part / key).rename(
                    self.state / part / short_hash(own["name"], own["model"], own["revision"])
                )
        for path, field in [(self.state / "fleet.json", "keys"), (self.one("adapters.json"), "bound")]:
            path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != field}))
        for name in ("models.json", "digests.json"):
            (self.state / name).unlink()
        for path in [self.state, *self.state.rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)

    def one(self, pattern):
        return max(self.state.rglob(pattern))

    def open_to_others(self):
        return [path for path in [self.state, *self.state.rglob("*")] if path.stat().st_mode & 0o077]


TRAINED = (2.0, ["x"], 2)
FRESH = (None, [], 1)


@pytest.fixture(scope="module")
def adapter(seeded, tmp_path_factory):
    make_peft_model(seeded("llama")[1], folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def site(seeded, adapter, tmp_path, monkeypatch):
    return Site(tmp_path, seeded("llama")[0], adapter, monkeypatch)


def fine_tune(folder):
    """Changes one number in place, and keeps the file's size and date."""
    path = folder / "model.safetensors"
    before = path.stat()
    tensors = safetensors.torch.load(path.read_bytes())
    tensors[NORM] = tensors[NORM].clone()
    tensors[NORM][0] += 1
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("released", [False, True])
def test_state_follows_another_commit_another_name_and_a_folder(site, released):
    site.train(site.on_the_hub(FIRST))
    if released:
        site.as_released()
    assert site.start(site.on_the_hub(SECOND, "renamed")) == [TRAINED]
    assert site.start(site.model("from a folder")) == [TRAINED]
    assert not site.open_to_others()


def test_a_released_folder_opens_after_a_move_and_after_each_interrupted_migration(site, monkeypatch):
    site.train(site.model(), pushes=1)
    site.as_released()
    site.checkpoint = site.checkpoint.rename(site.checkpoint.with_name("moved"))
    released = shutil.copytree(site.state, site.state.with_name("released"))
    for first in range(0, 24, 3):
        with FailingDisk(site.state, "read-only", first).installed(monkeypatch):
            try:
                site.start(site.model("n"))
            except StartupError as error:
                assert "Read-only" in str(error)
        assert site.start(site.model("n")) == [TRAINED]
        shutil.rmtree(site.state)
        shutil.copytree(released, site.state)


def test_a_fine_tune_is_not_taken_for_its_base_and_both_choices_work(site, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    site.train(site.model())
    fine_tune(site.checkpoint)
    with pytest.raises(StartupError, match=r"pushed weights.*'x'.*To serve them.*to give them up") as refusal:
        site.start(site.model())
    key = site.one("state.json").parent.name
    assert "\n" not in str(refusal.value) and f"{key}.serve-as" in str(refusal.value)
    (site.state / f"{key}.serve-as").write_text("m\n")
    assert site.start(site.model()) == site.start(site.model()) == [TRAINED]

    fine_tune(site.checkpoint)
    for part in ("weights", "adapters"):
        shutil.rmtree(site.state / part / key)
    assert site.start(site.model())[0][:2] == (None, [])


def test_two_names_of_one_checkpoint_keep_their_own_state(site):
    site.train(site.model("a"), site.model("b"))
    assert site.start(site.model("b"), site.model("c")) == [FRESH, TRAINED]
    for models in ([site.model("d"), site.model("e")], [site.model("b")]):
        with pytest.raises(StartupError, match=r"for 'c'.*To serve them"):
            site.start(*models)


def test_a_model_that_is_taken_out_of_a_running_fleet_keeps_its_state(site):
    other = shutil.copytree(site.checkpoint, site.checkpoint.with_name("other"))
    fine_tune(other)
    stays = {"model": other, "served-model-name": "stays"}

    async def main():
        async with site.cluster() as fleet:
            await fleet.apply(site.model("untrained"), stays)
            await fleet.apply(site.model(), stays)
            await fleet.push(2.0)
            with pytest.raises(StartupError, match="to rename a model"):
                await fleet.apply(site.model("n"), stays)
            await fleet.apply(stays)
            assert "out of the config" in " ".join(await fleet.events())
            await wait_until(lambda: "m" not in fleet.controller._manager.model_controls)

    asyncio.run(main())
    assert site.start(stays) == [FRESH]
    assert site.start(stays, site.model("back")) == [FRESH, (2.0, [], 1)]


def test_weights_are_hashed_once_and_the_hubs_never(site, monkeypatch):
    read = []
    real = fingerprints.hash_file
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(fingerprints, "hash_file", lambda path: read.append(path) or real(path))
    site.on_the_hub(FIRST)
    folders = [site.checkpoint, site.checkpoint, next(site.hub.glob("*/snapshots/*"))]
    assert len({CheckpointFingerprints(site.state).compute(folder) for folder in folders}) == 1 and len(read) == 1


def test_each_damaged_file_stops_start_up_with_one_line_that_names_it(site):
    site.train(site.model())
    (site.state / "records.sqlite").write_bytes(b"")
    patterns = ["adapters/*/*.safetensors", "adapters.json", "weights/*/*.safetensors", "*.weights.json", "state.json"]
    for path in map(site.one, [*patterns, "records.sqlite", "models.json", "fleet.json"]):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2] or b"x" * 5000)
        with pytest.raises(StartupError, match="remove") as refusal:
            site.start(site.model())
        assert str(path) in str(refusal.value) and "\n" not in str(refusal.value)
        path.write_bytes(whole)
    assert site.start(site.model()) == [TRAINED]


@pytest.mark.parametrize("killed", [True, False])
def test_the_fleet_goes_on_without_its_state_folder_and_says_what_it_lost(site, killed):
    async def main():
        async with site.cluster() as fleet:
            await fleet.apply(site.model())
            await fleet.push(2.0)
            await fleet.load("x", site.adapter)
            assert fleet.conversations.put("a:b", {"": b"kept"}, 9999)
            pushed = fleet.seen["m", "coordinator.replicas"].engine_state
            posts = dict(fleet.deployed)
            shutil.rmtree(site.state.rename(site.state.with_name("gone")))
            if killed:
                await fleet.restart()
            await fleet.controller._manager.repair_state_folder()
            events = " ".join(await fleet.events())
            assert all(part in events for part in ("lost version 1", "adapters 'x'", "fleet.json"))
            assert fleet.seen["m", "coordinator.replicas"].engine_state == pushed and fleet.deployed == posts
            assert fleet.conversations.get("a:b", "") == b"kept"

            with pytest.raises(RefusedError, match="must be whole"):
                await fleet.push(3.0)
            with pytest.raises(FleetError, match="could not be loaded again"):
                await fleet.controller.set_asleep("m", ["weights"], True)
            folder = str(site.checkpoint)
            await fleet.controller.update_from_disk("m", UpdateFromDiskBody(model_path=folder), (folder,))
            await fleet.push(3.0)
            await fleet.load("x", site.adapter)
            assert not (await fleet.status())["lost"]

    asyncio.run(main())
    assert site.start(site.model()) == [(3.0, ["x"], 1)]


def test_no_file_is_open_to_others_or_has_a_password_which_still_reaches_replicas(site):
    async def main():
        async with site.cluster() as fleet:
            await fleet.apply(site.model(kv_store=["redis://:first-secret@127.0.0.1:1"]))
            await fleet.push(2.0)
            await fleet.load("x", site.adapter)
            fleet.conversations.put("a:b", {"": b"kept"}, 9999)
            await fleet.restart()
            await fleet.controller.update_model("m", {"replicas": 2})
            await wait_until(lambda: len(fleet.plans) == 2)
            assert "first-secret" in fleet.plans[-1].kv_store[0]
            await fleet.apply(site.model(kv_store=["redis://:second-secret@127.0.0.1:1"]))
            assert not [path for path in site.state.rglob("*.json") if b"-secret" in path.read_bytes()]
            await wait_until(lambda: "second-secret" in fleet.plans[-1].kv_store[0])
            assert "-secret" not in repr(await fleet.controller.status()) and not site.open_to_others()

    umask = os.umask(0)
    try:
        asyncio.run(main())
    finally:
        os.umask(umask)


def test_what_the_operator_keeps_in_the_state_folder_is_left_alone(site):
    (own := site.state / "adapters" / "0badcafe").mkdir(parents=True)
    (own / "notes").write_text("mine")
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (site.state, own, own / "notes")}
    assert site.start(site.model()) == [FRESH]
    assert modes == {path: stat.S_IMODE(path.stat().st_mode) for path in modes}


def test_an_adapters_tenants_outlast_configs_and_restarts(site):
    given = site.model(lora_modules=[f"given={site.adapter}"])

    async def main():
        def bindings():
            return {name: entry.tenants for name, entry in fleet.adapters().items()}

        async with site.cluster() as fleet:
            await fleet.apply(given | {"lora_tenants": ["given=a"]})
            await fleet.load("x", site.adapter, tenants=["b"])
            await fleet.load("x", site.adapter)
            await fleet.restart()
            assert bindings() == {"given": ("a",), "x": ("b",)}
            await fleet.apply(given | {"lora_tenants": ["given=b"]})
        async with site.cluster() as fleet:
            await fleet.apply(given | {"lora_tenants": ["given=b"]})
            assert bindings() == {"given": ("b",), "x": ("b",)}
            await fleet.apply(given)
            await fleet.load("x", site.adapter, tenants=[])
            assert bindings() == {"given": (), "x": ()}

    asyncio.run(main())


def test_a_password_that_the_release_saved_is_taken_out_as_the_file_is_opened(tmp_path):
    released = (Path(__file__).parents[2] / "data/fleet-state-1.json").read_text()
    path = tmp_path / "fleet.json"
    path.write_text(released.replace('"model": "m",', '"model": "m", "kv_store": ["redis://user:secret@host"],'))
    assert FleetStateStore(tmp_path).load().models["m"].num_replicas == 5
    assert "secret" not in path.read_text() and "redis://host" in path.read_text()


def test_a_model_that_cannot_be_planned_is_named(site):
    with pytest.raises(StartupError, match=r"^long: --max-model-len"):
        site.start(site.model(), site.model("long", max_model_len=1 << 20))
