"""The real controller in this process. Ray and Serve are stood in for, and so are one gateway and each replica."""

import asyncio
import contextlib
import secrets
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from shoal.actors import ray_internals
from shoal.actors.controller import actor, loops, serve
from shoal.actors.controller.serve import AppStatus, ClusterNode, ClusterSnapshot
from shoal.actors.protocol.control import GatewayHeartbeat, Heartbeat, ModelDemand, RankInfo
from shoal.actors.protocol.weight_messages import GatewayRequestCounts
from shoal.actors.storage import conversation_actor
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.actors.storage.conversation_store import ConversationStore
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
        self.folder = folder
        self._monkeypatch = monkeypatch
        self.id = secrets.token_hex(16)
        self.copies = {}
        self.deployed = {}  # the replicas that Serve has, and all that it was asked for
        self.plans = []
        self.seen = {}  # by model and channel: what its follower last got, and what it answers
        self.answers = {}
        self.names = []
        self.nodes = [NODE, EMPTY_NODE]  # those that live
        self.rank_nodes = [NODE]  # where each replica has its ranks
        self.controller = None
        self._tasks = {}
        self.conversations = ConversationStore(folder)  # stands in for its actor, which outlives the controller

    async def __aenter__(self):
        self._start(restarted=False)
        return self

    async def __aexit__(self, *_):
        """Ends everything, as when the head is switched off."""
        self.conversations.close(remove=False)
        await self._kill()

    async def restart(self):
        """Kills the controller alone."""
        await self._kill()
        self._start(restarted=True)
        await self.settle()

    async def apply(self, *models):
        """Each model is a mapping of its settings."""
        entries = [{key: str(value) if key == "model" else value for key, value in model.items()} for model in models]
        settings = build_settings({"models": entries, "state-dir": str(self.folder), **TENANTS}, {})
        await self.controller.apply(settings, False)
        self.names = [model.name for model in settings.models]
        await self.settle()

    async def settle(self):
        """Waits until each model has a ready replica, and every follower has its channel's value."""

        def settled():
            replicas = self.controller._reconciler.replicas.values()
            ready = {replica.heartbeat.model for replica in replicas if replica.is_ready}
            return len(self.seen.keys() & self._channels()) == 4 * len(self.names) and ready >= set(self.names)

        await wait_until(settled)

    async def status(self, name="m"):
        return next(model for model in (await self.controller.status())["models"] if model["name"] == name)

    async def events(self):
        return [event.text for event in (await self.controller.get_routing_table(None)).events]

    async def push(self, value, name="m", hidden_size=96, **options):
        """Sends a bucket that fills the final norm with that value, as a gateway does."""
        data = safetensors.numpy.save({NORM: np.full(hidden_size, value, np.float32)})
        store = self.seen[name, "coordinator.gateways"].store
        async with UploadInbox(self.folder.parent / "inbox", "127.0.0.1").new_file(store) as (path, upload):
            taking = asyncio.ensure_future(
                self.controller.stage_upload(name, UpdateOptions(**options), "gateway", upload.name)
            )
            try:
                with create_file(path, len(data)) as file:
                    file.write(data)
                delivery = upload
            except OSError as error:
                delivery = make_fleet_error(str(error), error)
            await self.controller.deliver_upload(name, upload.name, delivery)
            return await taking

    async def load(self, adapter, source, name="m", **options):
        options = LoraLoadOptions(lora_name=adapter, load_inplace=True, **options)
        return await self.controller.load_adapter(name, options, str(source), (str(source),))

    def norm(self, name="m"):
        """Returns the first number of the final norm that the replicas were told to hold; None for the checkpoint's."""
        target = self.seen[name, "coordinator.replicas"]
        if not target.engine_state.manifest:
            return None
        manifest = read_manifest(self.folder / target.store.folder / target.engine_state.manifest)
        return (
            float(MappedFiles().raw_bits(manifest.tensors[NORM]).view(np.float32)[0]) if manifest.weights_hash else None
        )

    def adapters(self, name="m"):
        return self.seen[name, "registry.gateways"].entries

    # Serve's part

    def snapshot(self):
        return ClusterSnapshot(
            "RUNNING",
            {replica_id: AppStatus("RUNNING", "", True) for replica_id in list(self.deployed)},
            self.nodes,
        )

    def start(self, to_start, cordoned):
        self.deployed = self.deployed | {replica_id: plan[0].name for replica_id, plan in to_start.items()}
        self.plans += [plan[0] for plan in to_start.values()]
        return True

    def stop(self, replica_id, gracefully):
        self.deployed = {other: name for other, name in self.deployed.items() if other != replica_id}

    def stop_all(self):
        self.deployed = {}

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
        patch(serve, "list_nodes", lambda: self.nodes)
        patch(ConversationStoreLocator, "repair", self._repair_conversations)
        patch(ConversationStoreLocator, "start_if_stored", lambda locator: None)
        patch(conversation_actor, "find_actor", lambda name: None)
        patch(ray_internals, "free_resources_by_node", lambda: {NODE.id: NODE.resources})
        for name, seconds in {
            "HEARTBEAT_SECONDS": TICK_SECONDS,
            "_ROLL_CALL_SECONDS": 5 * TICK_SECONDS,
            "_IDLE_SNAPSHOT_SECONDS": TICK_SECONDS,
        }.items():
            patch(loops, name, seconds)
        patch(loops, "PROBE_AFTER_TICKS", -1)
        self.seen = {}
        self.controller = actor.Controller("fleet", str(self.folder))
        self._tasks = {"beat": asyncio.create_task(self._beat())}

    async def _kill(self):
        tasks = [*self._tasks.values(), *self.controller._loops._tasks]
        await wait_until(lambda: not [task for task in tasks if task.cancel()])
        for name in list(self.controller._manager.model_controls):
            self.controller._manager.model_controls.close(name)
        self.controller._manager.files.close()

    async def _repair_conversations(self):
        return self.conversations.repair()

    def _channels(self):
        parts = ("coordinator", "registry")
        return {(name, f"{part}.{side}") for name in self.names for part in parts for side in ("replicas", "gateways")}

    async def _beat(self):
        while True:
            demands = {name: ModelDemand() for name in self.names}
            await self.controller.on_gateway_heartbeat(GatewayHeartbeat("gateway", demands, {}, [], None))
            for name in self.names:
                self._follow(name, "gateways", "gateway")
            for replica_id, name in self.deployed.items():
                self._follow(name, "replicas", replica_id.id)
                ranks = tuple(RankInfo(node.address, node.id, 1) for node in self.rank_nodes)
                heartbeat = Heartbeat(replica_id.id, name, ranks, "ready")
                await self.controller.on_heartbeat(heartbeat, "its handle", None)
            await asyncio.sleep(TICK_SECONDS / 2)

    def _follow(self, name, side, subscriber_id):
        polls = {
            "coordinator.replicas": self.controller.poll_replica_target,
            "coordinator.gateways": self.controller.poll_gateway_target,
            "registry.replicas": self.controller.poll_replica_catalog,
            "registry.gateways": self.controller.poll_gateway_catalog,
        }

        async def follow(channel):
            serial = None
            while True:
                answer = self.answers.get(
                    (name, channel), GatewayRequestCounts(0, 0) if channel == "coordinator.gateways" else None
                )
                with contextlib.suppress(RefusedError):
                    serial, self.seen[name, channel] = await polls[channel](name, subscriber_id, serial, answer)
                    continue
                await asyncio.sleep(TICK_SECONDS)

        for channel in (f"coordinator.{side}", f"registry.{side}"):
            if (name, channel, subscriber_id) not in self._tasks:
                self._tasks[name, channel, subscriber_id] = asyncio.create_task(follow(channel))
