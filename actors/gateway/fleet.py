"""The fleet as a gateway sees it: each model's frontend and replicas, the tenants, and the controller."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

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
from shoal.actors.protocol.controller_client import (
    CONTROLLER_TIMEOUT_SECONDS,
    AnyActorHandle,
    LongPollClient,
    is_head_reachable,
    try_call_controller,
    watch_routing_table,
)
from shoal.actors.protocol.weight_messages import GatewayTarget
from shoal.actors.storage.files import FileCache
from shoal.api.errors import ApiError, quote_for_error, to_api_error
from shoal.api.frontend import Frontend
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.settings import ModelSettings, Settings
from shoal.models.config import ModelConfig, read_model_config

CONTROLLER_UNREACHABLE = "controller_unreachable"  # an error's code

_COUNTS_EVERY = 5  # reports
_SCRAPE_SECONDS = 4  # well within the time that Prometheus allows
_LEASE_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 2  # that a health check waits for the gateway to catch up

UpdateLoop = Callable[[], Coroutine[None, None, None]]  # carries out one source's changes, for ever


@dataclass(frozen=True)
class ServedModel:
    frontend: Frontend
    router: Router
    replica_connections: ReplicaConnections
    pause_control: PauseControl
    lora_resolver: LoraResolver
    grammar_validator: GrammarValidator

    @property
    def can_serve(self) -> bool:
        """One that scales to zero is woken by a call, so load balancers must go on sending them."""
        return bool(self.router.available_engines()) or self.router.settings.min_replicas == 0


async def load_model_config(model: ModelSettings, controller: AnyActorHandle, scratch: Path) -> ModelConfig:
    """From the fleet's store, if the checkpoint has gone since a trainer replaced its weights."""
    try:
        return read_model_config(model)
    except StartupError:
        gate: GatewayTarget = await LongPollClient(
            controller, model.name, "coordinator.gateways", uuid.uuid4().hex
        ).next_value()
        if not gate.manifest:
            raise
    folder = Path(gate.store.folder)
    if not gate.store.is_local:
        depot = FileCache(folder := gate.store.cache_folder_under(scratch))
        for name in (gate.manifest, *gate.metadata_files):
            await depot.fetch(name, (gate.store.address,))
    return read_model_config(replace(model, model=str(folder), revision=gate.manifest))


class FleetView:
    def __init__(
        self, settings: Settings, models: dict[ModelSettings, ModelConfig], controller: AnyActorHandle
    ) -> None:
        """`models` are as the controller has settled them."""
        self.id, self._controller = uuid.uuid4().hex, controller
        self.metrics = GatewayMetrics([model.name for model in models])
        self._expert_metrics = ExpertMetrics()
        self.sse_writer = SseWriter()
        self.observers: list[RequestObserver] = [self.metrics, *create_observers(settings)]
        self.accounts = {tenant.name: TenantAccount(tenant) for tenant in settings.tenants} | {"": TenantAccount()}
        self.models: dict[str, ServedModel] = {}
        self.is_closing = False  # answers that would never end are to end
        self._suspects: list[str] = []
        self._followers: list[UpdateLoop] = []
        self._lease = GatewayLease()
        self._term = 0  # of the lease, in which the followers began
        for model, card in models.items():
            dispatcher = Router(model, RouterMeter(self.metrics, model.name), self._suspects.append)
            frontend = Frontend(model, card, partial(getattr, dispatcher, "settings"))
            self.models[model.name] = ServedModel(
                frontend,
                dispatcher,
                ReplicaConnections(dispatcher),
                PauseControl(dispatcher),
                LoraResolver(dispatcher),
                GrammarValidator(card),
            )

    def get_model(self, name: object) -> ServedModel:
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
        """Returns the model that has an adapter. To a tenant, one that is bound to others does not exist."""
        return next((model for model in self.models.values() if model.lora_resolver.find(adapter, tenant)), None)

    def resolve_model(self, name: object, tenant: str | None) -> ServedModel:
        """As `model`, for a name that may be an adapter's."""
        owner = isinstance(name, str) and name not in self.models and self.find_model_with_adapter(name, tenant)
        return owner or self.get_model(name)

    def frontend_for(self, content: dict[str, Any], tenant: str | None) -> Frontend:
        """Of the model that a body names."""
        name, adapter = content.get("model"), content.get("lora_path")
        implied = not name and isinstance(adapter, str) and self.find_model_with_adapter(adapter, tenant)
        return (implied or self.resolve_model(name, tenant)).frontend

    async def join(self) -> None:
        """Reads the fleet's whole state, before any call is taken.

        The report comes first, because from then on every change waits for this gateway.
        """
        while not await self._report(with_counts=False):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        await self._synchronize()

    async def wait_until_synced(self, seconds: float | None = None) -> None:
        """Returns once this gateway has every change that a control call has returned from.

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
        await asyncio.gather(self._keep_following(), self._keep_time(), self._keep_reporting())

    async def call_model_control(self, model: ServedModel, verb: str, *arguments: object) -> Any:
        """As for `Desk.call`. It takes as long as it takes."""
        return await self.call_controller(
            "call_model_control", model.frontend.model_name, verb, *arguments, timeout_seconds=None
        )

    async def call_controller(
        self, method: str, *arguments: object, timeout_seconds: float | None = CONTROLLER_TIMEOUT_SECONDS
    ) -> Any:
        try:
            async with asyncio.timeout(timeout_seconds):
                return await getattr(self._controller, method).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, ShoalError):
                raise to_api_error(error.cause) from None
            raise
        except (RayError, TimeoutError):
            message = "the controller does not answer; generation is not affected"
            raise ApiError(message, 503, code=CONTROLLER_UNREACHABLE) from None

    async def render_metrics(self, with_tenants: bool) -> bytes:
        readings: FleetMetricsSnapshot | None = None
        with contextlib.suppress(ApiError, TimeoutError):  # without the controller, they keep their last values
            async with asyncio.timeout(_SCRAPE_SECONDS):
                await self._report(with_counts=False)
                readings = await self.call_controller("get_metrics", self.id, self.metrics.counts())
        for name in self.models:
            self.metrics.controller_up.labels(name).set(readings is not None)
        if readings:
            self.metrics.update(readings)
            self._expert_metrics.update(readings.heartbeats, readings.experts)
            for name, model in self.models.items():
                own = [report.adapters for report in readings.heartbeats if report.model == name]
                self.metrics.update_adapters(
                    name, model.router.settings.max_loras, model.lora_resolver.public_catalog, own
                )
        return self.metrics.render(with_tenants) + await asyncio.to_thread(self._expert_metrics.render)

    async def _keep_following(self) -> None:
        """Carries out each change as it comes, and starts over whenever the lease has lapsed."""
        while True:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(follow()) for follow in self._followers]
                while self._lease.term == self._term:
                    await asyncio.sleep(_LEASE_POLL_SECONDS)
                for task in tasks:
                    task.cancel()
            await self._synchronize()

    async def _synchronize(self) -> None:
        """Carries out what the controller has now, and leaves followers for what comes later."""
        self._term = self._lease.term
        readers = [self._read_roster()]
        for name, model in self.models.items():
            readers.append(self._read_board(name, "coordinator.gateways", model.pause_control.apply_target))
            readers.append(self._read_board(name, "registry.gateways", model.lora_resolver.apply_catalog))
        self._followers = await asyncio.gather(*readers)
        self._lease.confirm(self._term)

    async def _read_roster(self) -> UpdateLoop:
        rosters = watch_routing_table(self._controller)
        self._take_roster(await anext(rosters))

        async def follow() -> None:
            async for roster in rosters:
                self._take_roster(roster)

        return follow

    def _take_roster(self, roster: RoutingTable) -> None:
        for name in self.models.keys() & roster.models.keys():
            self.models[name].router.settings = roster.models[name]
            self.metrics.target_replicas.labels(name).set(
                roster.target_replicas[name] + roster.target_prefill_replicas[name]
            )
            self.models[name].replica_connections.update(roster.ready_replicas[name], roster.dead_replicas)

    async def _read_board(self, model: str, board: str, carry_out: Callable[[Any], object]) -> UpdateLoop:
        listener = LongPollClient(self._controller, model, board, self.id)
        first_answer = carry_out(await listener.next_value())

        async def follow() -> None:
            answer = first_answer
            while True:
                answer = carry_out(await listener.next_value(answer))

        return follow

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)
            for model in self.models.values():
                model.router.tick()

    async def _keep_reporting(self) -> None:
        alone = True
        for number in itertools.count():
            reporting = asyncio.create_task(self._report(with_counts=not alone and number % _COUNTS_EVERY == 0))
            while not (await asyncio.wait([reporting], timeout=HEARTBEAT_SECONDS))[0]:
                await self._renew_without_controller()
            if others := reporting.result():
                alone = not others.num_gateways
            else:
                await self._renew_without_controller()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _renew_without_controller(self) -> None:
        """Keeps the lease while the controller is down, since it can then change nothing.

        If its node answers and it does not, then it is dead or frozen, and this gateway is not the one that is cut
        off. A controller that comes back hears from the gateways before it makes a change.
        """
        since = lease_clock()
        if self._lease.is_valid and await is_head_reachable():
            self._lease.renew_if_valid(since)

    async def _report(self, with_counts: bool) -> PeerLoad | None:
        """Returns the controller's answer, or None if there is none soon."""
        spent = {
            name: account.num_unreported_tokens
            for name, account in self.accounts.items()
            if account.num_unreported_tokens
        }
        for name in spent:
            self.accounts[name].num_unreported_tokens = 0
        suspects, self._suspects[:] = list(self._suspects), []
        demands = {name: model.router.collect_demand() for name, model in self.models.items()}
        report = GatewayHeartbeat(self.id, demands, spent, suspects, self.metrics.counts() if with_counts else None)
        since = lease_clock()
        answer: PeerLoad | None = await try_call_controller(self._controller, "on_gateway_heartbeat", report)
        if answer:
            self._lease.renew(since)
        others = answer or PeerLoad(0, {}, {})
        for name, model in self.models.items():
            model.router.num_sequences_at_peers = others.num_sequences.get(name, 0)
        for name in others.tenant_tokens.keys() & self.accounts.keys():
            self.accounts[name].charge_tokens(others.tenant_tokens[name], here=False)
        return answer
