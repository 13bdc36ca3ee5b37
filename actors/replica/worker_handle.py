"""One typed way to call a worker, whether it is in this process or is a Ray actor."""

from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

from ray.exceptions import RayActorError, RayTaskError

from shoal.actors.protocol.control import HostPosition, RankInfo
from shoal.actors.protocol.controller_client import AnyActorHandle, unwrap_task_error
from shoal.actors.protocol.engine_messages import KVEndpoint
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica.worker import Worker, WorkerStartResult, WorkerStats
from shoal.actors.storage.checkpoint_transfer import FileSource
from shoal.actors.weights.updater import UpdatePlan
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, StartupError
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.lora import LoraSlotUsage
from shoal.models.shard import ExpertPlacement

P = ParamSpec("P")
T = TypeVar("T")


class WorkerLostError(StartupError):
    """A worker has died or hung. The message is all that the operator needs, so no traceback is shown."""


class RemoteWorker:
    """A `Worker` that runs as a Ray actor. Each method calls the `Worker` method of the same name.

    A call raises WorkerLostError if the actor has died, and a ShoalError as the worker raised it.
    """

    def __init__(self, rank: int, actor: AnyActorHandle) -> None:
        self._rank = rank
        self._actor = actor

    async def get_location(self) -> RankInfo:
        return await self._call(Worker.get_location)

    async def import_processor(self, name: str, source: str) -> None:
        await self._call(Worker.import_processor, name, source)

    async def use_hub_token(self, token: str) -> None:
        await self._call(Worker.use_hub_token, token)

    async def start(
        self,
        config: EngineConfig,
        file_sources: list[FileSource],
        target: ReplicaTarget,
        host_position: HostPosition,
        rendezvous: Rendezvous | None,
    ) -> WorkerStartResult:
        return await self._call(Worker.start, config, file_sources, target, host_position, rendezvous)

    async def set_engine_endpoints(self, kv_endpoints: tuple[KVEndpoint, ...]) -> None:
        await self._call(Worker.set_engine_endpoints, kv_endpoints)

    async def wait_until_ended(self) -> None:
        await self._call(Worker.wait_until_ended)

    async def drain(self) -> None:
        await self._call(Worker.drain)

    async def get_stats(self, host_position: HostPosition) -> WorkerStats:
        return await self._call(Worker.get_stats, host_position)

    async def prepare_target(self, target: ReplicaTarget) -> UpdatePlan:
        return await self._call(Worker.prepare_target, target)

    async def pause(self, stage_rewrite: bool) -> None:
        await self._call(Worker.pause, stage_rewrite)

    async def resume(self) -> None:
        await self._call(Worker.resume)

    async def stage_expert_move(self, placement: ExpertPlacement) -> None:
        await self._call(Worker.stage_expert_move, placement)

    async def apply_staged_changes(self, num_changes_due: int) -> float:
        return await self._call(Worker.apply_staged_changes, num_changes_due)

    async def get_lora_budget(self) -> tuple[int, int]:
        return await self._call(Worker.get_lora_budget)

    async def apply_lora_catalog(self, catalog: LoraCatalog) -> FleetError | None:
        return await self._call(Worker.apply_lora_catalog, catalog)

    async def set_lora_slot(self, slot: int, adapter_id: str | None) -> str | None:
        return await self._call(Worker.set_lora_slot, slot, adapter_id)

    async def wait_for_lora_demand(self) -> None:
        await self._call(Worker.wait_for_lora_demand)

    async def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        return await self._call(Worker.publish_lora_slots, slots)

    async def fail_lora_requests(self, adapter_id: str, reason: str) -> None:
        await self._call(Worker.fail_lora_requests, adapter_id, reason)

    async def start_profile(self, request: ProfileRequest, name: str) -> None:
        await self._call(Worker.start_profile, request, name)

    async def stop_profile(self) -> str | None:
        return await self._call(Worker.stop_profile)

    async def _call(
        self, method: Callable[Concatenate[Worker, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a method of `Worker` in the actor, and translates Ray's errors."""
        try:
            result: T = await getattr(self._actor, method.__name__).remote(*args, **kwargs)
            return result
        except RayActorError:
            raise WorkerLostError(f"rank {self._rank} died") from None
        except RayTaskError as error:
            raise unwrap_task_error(error) from None


# Rank 0 is the `Worker` itself. A type checker checks each call on a handle against both classes.
WorkerHandle = Worker | RemoteWorker
