"""The fleet as a gateway sees it: each model's frontend and replicas, the tenants, and the controller."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ray.exceptions import RayError, RayTaskError

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.grammar_validator import GrammarValidator
from shoal.actors.gateway.lease import GatewayLease, lease_clock
from shoal.actors.gateway.lora_resolver import LoraResolver
from shoal.actors.gateway.routing.pause import PauseControl
from shoal.actors.gateway.routing.replica_connections import ReplicaConnections
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.server.sse_writer import SseWriter
from shoal.actors.gateway.telemetry.context import RequestObserver
from shoal.actors.gateway.telemetry.expert_metrics import ExpertMetrics
from shoal.actors.gateway.telemetry.metrics import GatewayMetrics, RouterMeter
from shoal.actors.gateway.telemetry.observers import create_observers
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.control import (
    HEARTBEAT_SECONDS,
    FleetMetricsSnapshot,
    GatewayHeartbeat,
    PeerLoad,
    RoutingTable,
)
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import (
    CONTROLLER_TIMEOUT_SECONDS,
    LongPollClient,
    is_head_reachable,
    result_or_none,
    watch_routing_table,
)
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.weight_messages import GatewayRequestCounts, GatewayTarget
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.actors.storage.files import FileCache
from shoal.api.errors import ApiError, quote_for_error, to_api_error
from shoal.api.frontend import Frontend
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.settings import ModelSettings, Settings
from shoal.models.config import ModelConfig, read_model_config

_HEARTBEATS_PER_METRICS = 5
_SCRAPE_SECONDS = 4  # well within the time that Prometheus allows
_LEASE_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 2  # how long a health check waits for the gateway to catch up

UpdateLoop = Callable[[], Coroutine[None, None, None]]  # applies one channel's updates, for ever
T = TypeVar("T")
Value = TypeVar("Value")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class ServedModel:
    """All that a gateway holds for one model."""

    frontend: Frontend
    router: Router
    replica_connections: ReplicaConnections
    pause_control: PauseControl
    lora_resolver: LoraResolver
    grammar_validator: GrammarValidator

    @property
    def name(self) -> str:
        return self.frontend.model_name

    @property
    def can_serve(self) -> bool:
        """Whether calls should be sent. A model that scales to zero always counts, because a call is what wakes it."""
        return bool(self.router.available_engines()) or self.router.settings.min_replicas == 0


def _current_settings(router: Router) -> ModelSettings:
    return router.settings


async def load_model_config(model: ModelSettings, controller: ControllerClient, scratch: Path) -> ModelConfig:
    """Reads a model's config from its checkpoint, or from the fleet's store if the checkpoint has gone.

    `scratch` is where the store's files are copied if this node cannot see them.
    """
    try:
        return read_model_config(model)
    except StartupError:
        target = await LongPollClient(controller.poll_gateway_target, model.name, uuid.uuid4().hex).next_value()
        if not target.manifest:
            raise
    folder = Path(target.store.folder)
    if not target.store.is_local:
        folder = target.store.cache_folder_under(scratch)
        file_cache = FileCache(folder)
        for name in (target.manifest, *target.metadata_files):
            await file_cache.fetch(name, (target.store.address,))
    return read_model_config(replace(model, model=str(folder), revision=target.manifest))


async def wait_for_controller(call: Awaitable[T]) -> T:
    """Awaits a call to the controller without a timeout, since moving or committing weights can take minutes."""
    return await controller_result(call, timeout_seconds=None)


def to_route_error(error: RayTaskError) -> Exception:
    """Returns the ApiError for a ShoalError that an actor raised. Any other error is returned as it is."""
    return to_api_error(error.cause) if isinstance(error.cause, ShoalError) else error


async def controller_result(call: Awaitable[T], timeout_seconds: float | None = CONTROLLER_TIMEOUT_SECONDS) -> T:
    """Awaits a route's call to the controller. Raises ApiError for a refusal, a failure or a missing answer."""
    try:
        async with asyncio.timeout(timeout_seconds):
            return await call
    except RayTaskError as error:
        raise to_route_error(error) from None
    except (RayError, TimeoutError):
        message = "the controller does not answer; generation is not affected"
        raise ApiError(message, 503, code="controller_unreachable") from None


class FleetView:
    """One gateway's copy of the fleet's state, which it keeps current by heartbeats and long polls."""

    def __init__(
        self, settings: Settings, models: dict[ModelSettings, ModelConfig], controller: ControllerClient
    ) -> None:
        """The settings in `models` are the controller's, after resource planning."""
        self.id = uuid.uuid4().hex
        self.controller = controller
        self.metrics = GatewayMetrics([model.name for model in models])
        self._expert_metrics = ExpertMetrics()
        self.sse_writer = SseWriter()
        self.observers: list[RequestObserver] = [self.metrics, *create_observers(settings)]
        self.accounts = {tenant.name: TenantAccount(tenant) for tenant in settings.tenants} | {"": TenantAccount()}
        self.models: dict[str, ServedModel] = {}
        self.conversation_store: ConversationStoreLocator | None = None  # None until the gateway has joined
        self.is_closing = False  # tells endless responses, such as event streams, to end
        self._nan_replicas: list[str] = []
        self._update_loops: list[UpdateLoop] = []
        self._lease = GatewayLease()
        self._lease_term = 0  # the term of the lease in which the update loops began
        for model, model_config in models.items():
            router = Router(model, RouterMeter(self.metrics, model.name), self._nan_replicas.append)
            frontend = Frontend(model, model_config, partial(_current_settings, router))
            self.models[model.name] = ServedModel(
                frontend,
                router,
                ReplicaConnections(router),
                PauseControl(router),
                LoraResolver(router),
                GrammarValidator(model_config),
            )

    def get_model(self, name: object) -> ServedModel:
        """Returns the model of that name, or the only model if there is no name. Raises ApiError."""
        if name in (None, "") and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(self.models)
        if not (name and isinstance(name, str)):
            raise ApiError(f"`model` must be one of: {served}", param="model")
        if name not in self.models:
            message = f"the model {quote_for_error(name)} does not exist; this server has: {served}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return self.models[name]

    def find_model_with_adapter(self, adapter: str, tenant: str | None) -> ServedModel | None:
        """Returns the model that has an adapter. A tenant cannot find an adapter that is bound only to others."""
        return next((model for model in self.models.values() if model.lora_resolver.find(adapter, tenant)), None)

    def resolve_model(self, name: object, tenant: str | None) -> ServedModel:
        """Returns the model that has that name, or that has an adapter of that name. Raises ApiError."""
        owner = None
        if isinstance(name, str) and name not in self.models:
            owner = self.find_model_with_adapter(name, tenant)
        return owner or self.get_model(name)

    def frontend_for(self, content: dict[str, Any], tenant: str | None) -> Frontend:
        """Returns the frontend of the model that a request body names, by `model` or by `lora_path`."""
        name = content.get("model")
        adapter = content.get("lora_path")
        owner = None
        if not name and isinstance(adapter, str):
            owner = self.find_model_with_adapter(adapter, tenant)
        return (owner or self.resolve_model(name, tenant)).frontend

    async def join(self) -> None:
        """Reads the fleet's whole state, before any call is taken.

        The first heartbeat precedes that read, because from then on every change waits for this gateway.
        """
        while not self.conversation_store:
            self.conversation_store = await result_or_none(self.controller.get_conversation_store.remote())
            if not self.conversation_store:
                await asyncio.sleep(HEARTBEAT_SECONDS)
        while not await self._send_heartbeat(with_metrics=False):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        await self._synchronize()

    async def wait_until_synced(self, seconds: float | None = None) -> None:
        """Returns once this gateway has applied the changes of every control call that has returned.

        By default it waits as long as a call would for a replica.
        """
        if not self._lease.is_valid:
            longest = max(model.router.settings.hold_timeout for model in self.models.values())
            await self._lease.wait_until_valid(seconds or longest)

    async def check_health(self) -> None:
        """Raises a 503 unless this gateway can serve every model."""
        await self.wait_until_synced(_HEALTH_SECONDS)
        if not all(model.can_serve for model in self.models.values()):
            raise ApiError("a model has no ready replica", 503)

    async def run(self) -> None:
        """Applies the controller's updates, ticks the routers and sends heartbeats, for ever."""
        await asyncio.gather(self._apply_updates_loop(), self._tick_loop(), self._heartbeat_loop())

    async def render_metrics(self, with_tenants: bool) -> bytes:
        """Returns the body of /metrics, with the whole fleet's values if the controller answers."""
        snapshot: FleetMetricsSnapshot | None = None
        with contextlib.suppress(ApiError, TimeoutError):  # without the controller, they keep their last values
            async with asyncio.timeout(_SCRAPE_SECONDS):
                await self._send_heartbeat(with_metrics=False)
                snapshot = await controller_result(self.controller.get_metrics.remote(self.id, self.metrics.counts()))
        for name in self.models:
            self.metrics.controller_up.labels(name).set(snapshot is not None)
        if snapshot:
            self.metrics.update(snapshot)
            self._expert_metrics.update(snapshot.heartbeats, snapshot.experts)
            for name, model in self.models.items():
                adapter_stats = [heartbeat.adapters for heartbeat in snapshot.heartbeats if heartbeat.model == name]
                self.metrics.update_adapters(
                    name, model.router.settings.max_loras, model.lora_resolver.public_catalog, adapter_stats
                )
        return self.metrics.render(with_tenants) + await asyncio.to_thread(self._expert_metrics.render)

    async def _apply_updates_loop(self) -> None:
        """Applies each update as it comes, and reads the whole state again whenever the lease has lapsed."""
        while True:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(follow()) for follow in self._update_loops]
                while self._lease.term == self._lease_term:
                    await asyncio.sleep(_LEASE_POLL_SECONDS)
                for task in tasks:
                    task.cancel()
            await self._synchronize()

    async def _synchronize(self) -> None:
        """Applies the controller's current state, and prepares the loops that apply later updates."""
        self._lease_term = self._lease.term
        subscriptions = [self._subscribe_to_routing_table()]
        for name, model in self.models.items():
            targets = LongPollClient[GatewayTarget, GatewayRequestCounts](
                self.controller.poll_gateway_target, name, self.id
            )
            catalogs = LongPollClient[LoraCatalog, set[str]](self.controller.poll_gateway_catalog, name, self.id)
            subscriptions.append(self._subscribe(targets, model.pause_control.apply_target))
            subscriptions.append(self._subscribe(catalogs, model.lora_resolver.apply_catalog))
        self._update_loops = await asyncio.gather(*subscriptions)
        self._lease.confirm(self._lease_term)

    async def _subscribe_to_routing_table(self) -> UpdateLoop:
        """Applies the current routing table, and returns the loop that applies its later versions."""
        routing_tables = watch_routing_table(self.controller)
        self._apply_routing_table(await anext(routing_tables))

        async def follow() -> None:
            async for routing_table in routing_tables:
                self._apply_routing_table(routing_table)

        return follow

    def _apply_routing_table(self, routing_table: RoutingTable) -> None:
        for name in self.models.keys() & routing_table.models.keys():
            self.models[name].router.settings = routing_table.models[name]
            self.metrics.target_replicas.labels(name).set(
                routing_table.target_replicas[name] + routing_table.target_prefill_replicas[name]
            )
            self.models[name].replica_connections.update(
                routing_table.ready_replicas[name], routing_table.dead_replicas
            )

    async def _subscribe(self, channel: LongPollClient[Value, Answer], apply: Callable[[Value], Answer]) -> UpdateLoop:
        """Applies a channel's current value, and returns the loop that applies its later ones."""
        first_answer = apply(await channel.next_value())

        async def follow() -> None:
            answer = first_answer
            while True:
                answer = apply(await channel.next_value(answer))

        return follow

    async def _tick_loop(self) -> None:
        while True:
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)
            for model in self.models.values():
                model.router.tick()

    async def _heartbeat_loop(self) -> None:
        is_only_gateway = True
        for number in itertools.count():
            # Only other gateways need this gateway's metrics.
            with_metrics = not is_only_gateway and number % _HEARTBEATS_PER_METRICS == 0
            sending = asyncio.create_task(self._send_heartbeat(with_metrics))
            await asyncio.wait([sending], timeout=HEARTBEAT_SECONDS)
            while not sending.done():
                await self._renew_without_controller()
                await asyncio.wait([sending], timeout=HEARTBEAT_SECONDS)
            if peers := sending.result():
                is_only_gateway = not peers.num_gateways
            else:
                await self._renew_without_controller()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _renew_without_controller(self) -> None:
        """Keeps the lease while the controller is down, since it can then change nothing.

        If its node answers and it does not, then it is dead or frozen, and this gateway is not the one that is cut
        off. A controller that comes back waits for the gateways' heartbeats before it makes a change.
        """
        since = lease_clock()
        if self._lease.is_valid and await is_head_reachable():
            self._lease.renew_if_valid(since)

    async def _send_heartbeat(self, with_metrics: bool) -> PeerLoad | None:
        """Sends one heartbeat, and returns the other gateways' load, or None if the controller does not answer soon."""
        tenant_tokens = {
            name: account.num_unreported_tokens
            for name, account in self.accounts.items()
            if account.num_unreported_tokens
        }
        for name in tenant_tokens:
            self.accounts[name].num_unreported_tokens = 0
        nan_replicas = list(self._nan_replicas)
        self._nan_replicas.clear()
        demands = {name: model.router.collect_demand() for name, model in self.models.items()}
        heartbeat = GatewayHeartbeat(
            self.id, demands, tenant_tokens, nan_replicas, self.metrics.counts() if with_metrics else None
        )
        since = lease_clock()
        answer = await result_or_none(self.controller.on_gateway_heartbeat.remote(heartbeat))
        if answer:
            self._lease.renew(since)
        peers = answer or PeerLoad(0, {}, {})
        for name, model in self.models.items():
            model.router.num_sequences_at_peers = peers.num_sequences.get(name, 0)
        for name in peers.tenant_tokens.keys() & self.accounts.keys():
            self.accounts[name].charge_tokens(peers.tenant_tokens[name], here=False)
        return answer
