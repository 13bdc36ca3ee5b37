"""The real controller in this process. Ray and Serve are stood in for, and so are one gateway and each replica."""

import asyncio
import contextlib
import secrets
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from shoal.actors.controller import actor, serve
from shoal.actors.controller.serve import AppStatus, ClusterNode, ClusterSnapshot
from shoal.actors.protocol.control import GatewayHeartbeat, Heartbeat, ModelDemand, RankInfo
from shoal.actors.storage.files import UploadInbox, create_file
from shoal.api.protocol.lora import LoraLoadOptions
from shoal.api.protocol.training import UpdateOptions
from shoal.configs.errors import RefusedError, make_fleet_error
from shoal.configs.settings import build_settings
from shoal.models.loading.headers import MappedFiles
from shoal.models.loading.manifest import read_manifest

NORM = "model.norm.weight"
NODE = ClusterNode("n" * 56, "127.0.0.1", {"memory": float(64 << 30)})
EMPTY_NODE = ClusterNode("e" * 56, "192.0.2.11", {})
TICK_SECONDS = 0.02
TENANTS = {"admin-key": "admin", "tenants": [{"name": name, "key": name} for name in "ab"]}


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class ControllerHarness:
    """One life of a cluster, over a state folder that may have had others."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.id, self.copies = secrets.token_hex(16), {}
        self.posts, self.plans = {}, []  # the replicas that Serve has, and all that it was asked for
        self.seen, self.answers = {}, {}  # by model and board: what its follower last got, and what it answers
        self.names, self.controller = [], None
        self._tasks = {}

    async def __aenter__(self):
        self._start(restarted=False)
        return self

    async def __aexit__(self, *_):
        """As when the head is switched off."""
        await self._kill()

    async def restart(self):
        """Kills the controller alone."""
        await self._kill()
        self._start(restarted=True)
        await self.settle()

    async def apply(self, *models):
        """Each model is a mapping of its settings."""
        entries = [{key: str(own) if key == "model" else own for key, own in model.items()} for model in models]
        settings = build_settings({"models": entries, "state-dir": str(self.folder), **TENANTS}, {})
        await self.controller.apply(settings, False)
        self.names = [model.name for model in settings.models]
        await self.settle()

    async def settle(self):
        """Waits until each model has a ready replica, and every follower has its board's value."""

        def settled():
            members = self.controller._reconciler.replicas.values()
            ready = {member.heartbeat.model for member in members if member.is_ready}
            return len(self.seen.keys() & self._boards()) == 4 * len(self.names) and ready >= set(self.names)

        await wait_until(settled)

    async def status(self, name="m"):
        return next(model for model in (await self.controller.status())["models"] if model["name"] == name)

    async def events(self):
        return [notice.text for notice in (await self.controller.get_routing_table(None)).events]

    async def train(self, verb, *arguments, name="m"):
        return await self.controller.call_model_control(name, verb, *arguments)

    async def push(self, value, name="m", width=96, **terms):
        """Sends a bucket that fills the final norm with that value, as a gateway does."""
        data = safetensors.numpy.save({NORM: np.full(width, value, np.float32)})
        store = self.seen[name, "coordinator.gateways"].store
        async with UploadInbox(self.folder.parent / "inbox", "127.0.0.1").new_file(store) as (path, upload):
            taking = asyncio.ensure_future(
                self.train("transactions.begin_upload", UpdateOptions(**terms), "gateway", upload.name, name=name)
            )
            try:
                with create_file(path, len(data)) as file:
                    file.write(data)
                delivery = upload
            except OSError as error:
                delivery = make_fleet_error(str(error))
            await self.train("transactions.finish_upload", upload.name, delivery, name=name)
            return await taking

    async def load(self, adapter, source, name="m", **naming):
        naming = LoraLoadOptions(lora_name=adapter, load_inplace=True, **naming)
        return await self.train("registry.load", naming, str(source), (str(source),), name=name)

    def norm(self, name="m"):
        """Returns the first number of the final norm that the replicas were told to hold; None for the checkpoint's."""
        regime = self.seen[name, "coordinator.replicas"]
        if not regime.engine_state.manifest:
            return None
        manifest = read_manifest(self.folder / regime.store.folder / regime.engine_state.manifest)
        return (
            float(MappedFiles().raw_bits(manifest.tensors[NORM]).view(np.float32)[0]) if manifest.weights_hash else None
        )

    def adapters(self, name="m"):
        return self.seen[name, "registry.gateways"].entries

    # Serve's part

    def snapshot(self):
        return ClusterSnapshot(
            "RUNNING", {post: AppStatus("RUNNING", "", True) for post in list(self.posts)}, [NODE, EMPTY_NODE]
        )

    def start(self, posts, barred):
        self.posts = self.posts | {post: plan[0].name for post, plan in posts.items()}
        self.plans += [plan[0] for plan in posts.values()]
        return True

    def stop(self, post, gracefully):
        self.posts = {other: name for other, name in self.posts.items() if other != post}

    def stop_all(self):
        self.posts = {}

    def _start(self, restarted):
        context = SimpleNamespace(
            current_actor=None, get_actor_id=lambda: self.id, was_current_actor_reconstructed=restarted
        )
        patch = self._monkeypatch.setattr
        patch(actor, "ray", SimpleNamespace(get_runtime_context=lambda: context, kill=lambda _: None))
        actor.ray.util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
        patch(actor, "heap", SimpleNamespace(start_malloc_trim_thread=lambda: None))
        patch(actor, "RayKVBackupStore", lambda _: self.copies)
        patch(serve, "ServeDeployer", lambda *_: self)
        patch(serve, "list_nodes", lambda: [NODE, EMPTY_NODE])
        patch(serve, "free_resources", lambda: {NODE.id: NODE.resources})
        for name, seconds in {
            "HEARTBEAT_SECONDS": TICK_SECONDS,
            "_ROLL_CALL_SECONDS": 5 * TICK_SECONDS,
            "_SURVEY_SECONDS": TICK_SECONDS,
        }.items():
            patch(actor, name, seconds)
        patch(actor, "PROBE_AFTER_TICKS", -1)
        self.seen = {}
        self.controller = actor.Controller("fleet", str(self.folder))
        self._tasks = {"beat": asyncio.create_task(self._beat())}

    async def _kill(self):
        tasks = [*self._tasks.values(), *self.controller._tasks]
        await wait_until(lambda: not [task for task in tasks if task.cancel()])
        for name in list(self.controller._model_controls):
            self.controller._model_controls.close(name)
        await self.controller._conversations.call("close", False)
        self.controller._close_files()

    def _boards(self):
        parts = ("coordinator", "registry")
        return {(name, f"{part}.{side}") for name in self.names for part in parts for side in ("replicas", "gateways")}

    async def _beat(self):
        while True:
            demands = {name: ModelDemand() for name in self.names}
            await self.controller.on_gateway_heartbeat(GatewayHeartbeat("gateway", demands, {}, [], None))
            for name in self.names:
                self._follow(name, "gateways", "gateway")
            for post, name in self.posts.items():
                self._follow(name, "replicas", post.id)
                report = Heartbeat(post.id, name, (RankInfo(NODE.address, NODE.id, 1),), "ready")
                await self.controller.on_heartbeat(report, "its handle", None)
            await asyncio.sleep(TICK_SECONDS / 2)

    def _follow(self, name, side, who):
        async def follow(board):
            serial = None
            while True:
                answer = self.answers.get((name, board), (0, 0) if board == "coordinator.gateways" else None)
                with contextlib.suppress(RefusedError):
                    serial, self.seen[name, board] = await self.controller.long_poll(name, board, who, serial, answer)
                    continue
                await asyncio.sleep(TICK_SECONDS)

        for board in (f"coordinator.{side}", f"registry.{side}"):
            if (name, board, who) not in self._tasks:
                self._tasks[name, board, who] = asyncio.create_task(follow(board))
