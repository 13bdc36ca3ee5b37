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

from shoal.actors import wire
from shoal.actors.contact import ANSWER_SECONDS, Handle, Listener, head_answers, tell, watch
from shoal.actors.gateway.accounts import Account
from shoal.actors.gateway.directory import Directory
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.event_pump import EventPump
from shoal.actors.gateway.expert_metrics import ExpertMetrics
from shoal.actors.gateway.gate import Gatekeeper
from shoal.actors.gateway.lease import Lease, lease_clock
from shoal.actors.gateway.metrics import FleetMeter, Metrics
from shoal.actors.gateway.replicas import Replicas
from shoal.actors.gateway.vetting import Vetter
from shoal.actors.gateway.visit import Witness
from shoal.actors.gateway.witnesses import open_witnesses
from shoal.actors.messages import HEARTBEAT_SECONDS, Elsewhere, FleetReadings, GatewayReport, Roster
from shoal.actors.weights.decrees import Gate
from shoal.actors.weights.depot import Depot
from shoal.api.errors import ApiError, as_api_error, quoted
from shoal.api.frontend import Frontend
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.settings import ModelSettings, Settings
from shoal.models.card import ModelCard, read_card

CONTROLLER_UNREACHABLE = "controller_unreachable"  # an error's code

_COUNTS_EVERY = 5  # reports
_SCRAPE_SECONDS = 4  # well within the time that Prometheus allows
_LEASE_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 2  # that a health check waits for the gateway to catch up

Follower = Callable[[], Coroutine[None, None, None]]  # carries out one source's changes, for ever


@dataclass(frozen=True)
class Model:
    frontend: Frontend
    dispatcher: Dispatcher
    replicas: Replicas
    gatekeeper: Gatekeeper
    adapters: Directory
    vetter: Vetter

    @property
    def can_answer(self) -> bool:
        """One that scales to zero is woken by a call, so load balancers must go on sending them."""
        return bool(self.dispatcher.open_lanes()) or self.dispatcher.settings.min_replicas == 0


async def find_card(model: ModelSettings, controller: Handle, scratch: Path) -> ModelCard:
    """From the fleet's store, if the checkpoint has gone since a trainer replaced its weights."""
    try:
        return read_card(model)
    except StartupError:
        gate: Gate = await Listener(controller, model.name, "conductor.gateways", uuid.uuid4().hex).next()
        if not gate.manifest:
            raise
    folder = Path(gate.store.folder)
    if not gate.store.is_here:
        depot = Depot(folder := gate.store.copy_under(scratch))
        for name in (gate.manifest, *gate.describing):
            await depot.fetch(name, (gate.store.address,))
    return read_card(replace(model, model=str(folder), revision=gate.manifest))


class Fleet:
    def __init__(self, settings: Settings, models: dict[ModelSettings, ModelCard], controller: Handle) -> None:
        """`models` are as the controller has settled them."""
        self.id, self._controller = uuid.uuid4().hex, controller
        self.metrics = Metrics([model.name for model in models])
        self._expert_metrics = ExpertMetrics()
        self.event_pump = EventPump()
        self.witnesses: list[Witness] = [self.metrics, *open_witnesses(settings)]
        self.accounts = {tenant.name: Account(tenant) for tenant in settings.tenants} | {"": Account()}
        self.models: dict[str, Model] = {}
        self.closing = False  # answers that would never end are to end
        self._suspects: list[str] = []
        self._followers: list[Follower] = []
        self._lease = Lease()
        self._term = 0  # of the lease, in which the followers began
        for model, card in models.items():
            dispatcher = Dispatcher(model, FleetMeter(self.metrics, model.name), self._suspects.append)
            frontend = Frontend(model, card, partial(getattr, dispatcher, "settings"))
            self.models[model.name] = Model(
                frontend, dispatcher, Replicas(dispatcher), Gatekeeper(dispatcher), Directory(dispatcher), Vetter(card)
            )

    def model(self, name: object) -> Model:
        if name in (None, "") and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(self.models)
        if not (name and isinstance(name, str)):
            raise ApiError(f"`model` must be one of: {served}", param="model")
        if name not in self.models:
            message = f"the model {quoted(name)} does not exist; this server has: {served}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return self.models[name]

    def owner_of(self, adapter: str, tenant: str | None) -> Model | None:
        """Returns the model that has an adapter. To a tenant, one that is bound to others does not exist."""
        return next((model for model in self.models.values() if model.adapters.find(adapter, tenant)), None)

    def serving(self, name: object, tenant: str | None) -> Model:
        """As `model`, for a name that may be an adapter's."""
        owner = isinstance(name, str) and name not in self.models and self.owner_of(name, tenant)
        return owner or self.model(name)

    def frontend_for(self, content: dict[str, Any], tenant: str | None) -> Frontend:
        """Of the model that a body names."""
        name, adapter = content.get("model"), content.get("lora_path")
        implied = not name and isinstance(adapter, str) and self.owner_of(adapter, tenant)
        return (implied or self.serving(name, tenant)).frontend

    async def join(self) -> None:
        """Reads the fleet's whole state, before any call is taken.

        The report comes first, because from then on every change waits for this gateway.
        """
        while not await self._report(with_counts=False):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        await self._synchronize()

    async def catch_up(self, seconds: float | None = None) -> None:
        """Returns once this gateway has every change that a control call has returned from.

        By default it waits as long as a call would for a replica.
        """
        if not self._lease.is_valid:
            longest = max(model.dispatcher.settings.hold_timeout for model in self.models.values())
            await self._lease.wait(seconds or longest)

    async def check_health(self) -> None:
        """Raises a 503 unless this gateway can serve every model."""
        await self.catch_up(_HEALTH_SECONDS)
        if not all(model.can_answer for model in self.models.values()):
            raise ApiError("a model has no ready replica", 503)

    async def run(self) -> None:
        await asyncio.gather(self._keep_following(), self._keep_time(), self._keep_reporting())

    async def ask_desk(self, model: Model, verb: str, *arguments: object) -> Any:
        """As for `Desk.call`. It takes as long as it takes."""
        return await self.ask_controller("train", model.frontend.name, verb, *arguments, seconds=None)

    async def ask_controller(self, method: str, *arguments: object, seconds: float | None = ANSWER_SECONDS) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await getattr(self._controller, method).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, ShoalError):
                raise as_api_error(error.cause) from None
            raise
        except (RayError, TimeoutError):
            message = "the controller does not answer; generation is not affected"
            raise ApiError(message, 503, code=CONTROLLER_UNREACHABLE) from None

    async def render_metrics(self, with_tenants: bool) -> bytes:
        readings: FleetReadings | None = None
        with contextlib.suppress(ApiError, TimeoutError):  # without the controller, they keep their last values
            async with asyncio.timeout(_SCRAPE_SECONDS):
                await self._report(with_counts=False)
                readings = await self.ask_controller("readings", self.id, self.metrics.counts())
        for name in self.models:
            self.metrics.controller_up.labels(name).set(readings is not None)
        if readings:
            self.metrics.update(readings)
            self._expert_metrics.update(readings.reports, readings.experts)
            for name, model in self.models.items():
                own = [report.adapters for report in readings.reports if report.model == name]
                self.metrics.update_adapters(name, model.dispatcher.settings.max_loras, model.adapters.shared, own)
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
            readers.append(self._read_board(name, "conductor.gateways", model.gatekeeper.carry_out))
            readers.append(self._read_board(name, "registry.gateways", model.adapters.learn))
        self._followers = await asyncio.gather(*readers)
        self._lease.confirm(self._term)

    async def _read_roster(self) -> Follower:
        rosters = watch(self._controller)
        self._take_roster(await anext(rosters))

        async def follow() -> None:
            async for roster in rosters:
                self._take_roster(roster)

        return follow

    def _take_roster(self, roster: Roster) -> None:
        for name in self.models.keys() & roster.models.keys():
            self.models[name].dispatcher.settings = roster.models[name]
            self.metrics.desired.labels(name).set(roster.sizes[name] + roster.prefill_sizes[name])
            self.models[name].replicas.update(roster.ready[name], roster.expelled)

    async def _read_board(self, model: str, board: str, carry_out: Callable[[Any], object]) -> Follower:
        listener = Listener(self._controller, model, board, self.id)
        first_answer = carry_out(await listener.next())

        async def follow() -> None:
            answer = first_answer
            while True:
                answer = carry_out(await listener.next(answer))

        return follow

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(wire.PULSE_SECONDS)
            for model in self.models.values():
                model.dispatcher.tick()

    async def _keep_reporting(self) -> None:
        alone = True
        for number in itertools.count():
            reporting = asyncio.create_task(self._report(with_counts=not alone and number % _COUNTS_EVERY == 0))
            while not (await asyncio.wait([reporting], timeout=HEARTBEAT_SECONDS))[0]:
                await self._renew_without_controller()
            if others := reporting.result():
                alone = not others.gateways
            else:
                await self._renew_without_controller()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _renew_without_controller(self) -> None:
        """Keeps the lease while the controller is down, since it can then change nothing.

        If its node answers and it does not, then it is dead or frozen, and this gateway is not the one that is cut
        off. A controller that comes back hears from the gateways before it makes a change.
        """
        since = lease_clock()
        if self._lease.is_valid and await head_answers():
            self._lease.renew_if_valid(since)

    async def _report(self, with_counts: bool) -> Elsewhere | None:
        """Returns the controller's answer, or None if there is none soon."""
        spent = {name: account.unreported for name, account in self.accounts.items() if account.unreported}
        for name in spent:
            self.accounts[name].unreported = 0
        suspects, self._suspects[:] = list(self._suspects), []
        demands = {name: model.dispatcher.demand() for name, model in self.models.items()}
        report = GatewayReport(self.id, demands, spent, suspects, self.metrics.counts() if with_counts else None)
        since = lease_clock()
        answer: Elsewhere | None = await tell(self._controller, "gateway_report", report)
        if answer:
            self._lease.renew(since)
        others = answer or Elsewhere(0, {}, {})
        for name, model in self.models.items():
            model.dispatcher.elsewhere = others.sequences.get(name, 0)
        for name in others.spent.keys() & self.accounts.keys():
            self.accounts[name].spend(others.spent[name], here=False)
        return answer
