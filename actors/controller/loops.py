"""The controller's three background loops: reconciling the replicas, checking health, and repairing the state."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from ray.exceptions import ActorDiedError, RayError

from shoal.actors import ray_internals
from shoal.actors.controller.fleet_manager import FleetManager
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.serve import ClusterSnapshot, ServeDeployer
from shoal.actors.protocol.control import HEARTBEAT_SECONDS, EventKind
from shoal.engine.background_tasks import BackgroundTasks

PROBE_AFTER_TICKS = 2  # a replica that has been silent for this many ticks is asked whether its process lives
REPAIR_INTERVAL_SECONDS = 2.0

_IDLE_SNAPSHOT_SECONDS = 3  # between snapshots of the cluster, while no replica is starting or stopping
# The roll call is the time for which a new controller only listens for the heartbeats of replicas and gateways that are
# already running. Until it ends, the controller starts and stops no replica, and trainers' calls wait.
_ROLL_CALL_SECONDS = 3
_FIRST_GATEWAY_SECONDS = 120  # how long a new fleet waits for its gateway to be deployed


class ControlLoops:
    """Runs the loops, and has Ray Serve carry out what the reconciler decides. A loop outlives any error."""

    def __init__(
        self, manager: FleetManager, deployer: ServeDeployer, is_restart: bool, exit_actor: Callable[[], None]
    ) -> None:
        """`exit_actor` ends the controller, which lasts only as long as its gateway's application."""
        self._manager = manager
        self._reconciler = manager.reconciler
        self._deployer = deployer
        self._is_restart = is_restart
        self._exit_actor = exit_actor
        self._tasks = BackgroundTasks()
        self._last_errors: dict[str, str] = {}  # by activity, so that an error which lasts is logged once
        self._snapshot_time = float("-inf")
        self._roll_call_end: float | None = None  # None before the first snapshot

    def start(self) -> None:
        """Starts the loops, unless they run or there is no config. A restarted actor runs nothing until a call."""
        if not self._tasks and self._manager.is_configured:
            loops = (self._reconcile_loop(), self._health_loop(), self._repair_loop())
            self._tasks |= {asyncio.create_task(loop) for loop in loops}

    async def shut_down(self) -> None:
        """Stops the loops for good, removes the replicas, and closes the fleet's state."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        await asyncio.to_thread(self._deployer.stop_all)
        await self._manager.close()

    async def _reconcile_loop(self) -> None:
        """Reconciles at each tick, and at once after a change. It ends the fleet if the gateway's application goes."""
        reconcile_requested = self._manager.publisher.reconcile_requested
        gateway_deadline = time.monotonic() + _FIRST_GATEWAY_SECONDS
        while True:
            reconcile_requested.clear()
            with self._logging_errors("reconciling the fleet"):  # Serve's own controller may be restarting
                if self._is_snapshot_due():
                    snapshot = await self._take_snapshot()
                    if snapshot.gateway_status:
                        gateway_deadline = float("-inf")  # from now on, its absence ends the fleet at once
                    elif self._snapshot_time > gateway_deadline:
                        await self.shut_down()
                        self._exit_actor()
                        return
                if self._roll_call_end and time.monotonic() >= self._roll_call_end:
                    self._manager.roll_call_done.set()
                    await self._reconcile()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):  # wait_for can swallow the cancellation by `shut_down`
                    await reconcile_requested.wait()

    def _is_snapshot_due(self) -> bool:
        replicas = self._reconciler.replicas.values()
        is_changing = not replicas or any(replica.is_stopping or not replica.is_ready for replica in replicas)
        interval = HEARTBEAT_SECONDS if is_changing else _IDLE_SNAPSHOT_SECONDS
        return time.monotonic() - self._snapshot_time > interval

    async def _take_snapshot(self) -> ClusterSnapshot:
        """Gives the reconciler Serve's view of the cluster. The first snapshot begins the roll call."""
        snapshot = await asyncio.to_thread(self._deployer.snapshot)
        self._snapshot_time = time.monotonic()
        self._reconciler.on_cluster_snapshot(snapshot, self._snapshot_time)
        if self._roll_call_end is None:
            inherits = bool(snapshot.replicas) or self._is_restart  # with no replica, it may still have gateways
            self._roll_call_end = self._snapshot_time + (_ROLL_CALL_SECONDS if inherits else 0)
        return snapshot

    async def _reconcile(self) -> None:
        """Asks the reconciler which replicas to stop and start, and has Serve do so."""
        reconciler = self._reconciler
        controls = await self._manager.open_model_controls()
        reconciler.autoscaling_suspended = {
            name
            for name, control in controls.items()
            if control.coordinator.hold != "none" or control.coordinator.weight_store.current_damage
        }
        async with self._manager.change_lock:
            self._manager.close_idle_model_controls()
            to_start = reconciler.reconcile(time.monotonic())
            cordoned = reconciler.nodes.cordoned_ids()
            self._manager.files.open().store.file.save_best_effort(reconciler.state)
        for replica in list(reconciler.replicas.values()):
            if replica.is_stopping:
                await self._stop_replica(replica)
        if not to_start:
            return
        if await asyncio.to_thread(self._deployer.start, to_start, cordoned):
            for replica_id in to_start:
                reconciler.replicas[replica_id.id] = ReplicaState(replica_id, time.monotonic(), cordoned)

    async def _stop_replica(self, replica: ReplicaState) -> None:
        """Has Serve drain a replica that is serving, or kill one that is not. A drain may later turn into a kill."""
        gracefully = replica.is_ready_or_draining
        if replica.stop_requested == "kill" or (gracefully and replica.stop_requested == "drain"):
            return
        await asyncio.to_thread(self._deployer.stop, replica.replica_id, gracefully)
        replica.stop_requested = "drain" if gracefully else "kill"
        if not gracefully:
            self._reconciler.take_out_of_service(replica, "has stopped")

    async def _health_loop(self) -> None:
        """Looks at each tick for silent replicas, gateways and trainers, and for adapters that can be removed."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with self._logging_errors("watching the replicas"):
                self._reconciler.check_health(time.monotonic())
                for replica in self._reconciler.replicas.values():
                    if replica.silent_ticks == PROBE_AFTER_TICKS and replica.heartbeat:
                        self._tasks.start(self._probe(replica))
            with self._logging_errors("watching the trainers"):
                for control in self._manager.model_controls.values():
                    control.transactions.check_lease(time.monotonic())
                    control.registry.schedule_garbage_collection()

    async def _probe(self, replica: ReplicaState) -> None:
        """Pings a replica while it is silent, which finds a dead process long before the timeout would."""
        while replica.actor and replica.heartbeat and replica.silent_ticks >= PROBE_AFTER_TICKS:
            try:
                await ray_internals.ping_actor(replica.actor)
            except ActorDiedError:
                self._reconciler.on_replica_lost(replica, "died", time.monotonic(), EventKind.REPLICA_DIED)
            except RayError:
                pass  # unreachable for now
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _repair_loop(self) -> None:
        """Repairs the state folder, has weights copied, and forgets the long-poll subscribers that have gone."""
        while True:
            with self._logging_errors("repairing the state folder"):
                await self._manager.repair_state_folder()
                if self._manager.roll_call_done.is_set():
                    living_nodes = {node.id for node in self._reconciler.nodes.alive}
                    for control in self._manager.model_controls.values():
                        control.copier.tick(control.coordinator.replica_node_ids(), living_nodes)
                        control.coordinator.prune_subscribers()
                        control.registry.prune_subscribers()
            await asyncio.sleep(REPAIR_INTERVAL_SECONDS)

    @contextlib.contextmanager
    def _logging_errors(self, activity: str) -> Iterator[None]:
        """Logs and suppresses any error of one round of a loop. An error that repeats is logged once."""
        try:
            yield
        except Exception as error:
            if self._last_errors.get(activity) != repr(error):
                logging.getLogger("shoal").exception("%s failed; trying again", activity)
            self._last_errors[activity] = repr(error)
        else:
            self._last_errors.pop(activity, None)
