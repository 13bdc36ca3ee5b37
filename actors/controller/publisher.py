"""Publishes the routing table, with the operator's events, to the gateways and the launcher that watch it."""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid
from collections import deque

from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.protocol.control import PLAIN_EVENT, EventInfo, FleetEvent, RoutingTable
from shoal.configs.credentials import redact_credentials

_HISTORY_LENGTH = 256  # the number of events, and of dead replicas, that are remembered
_LONG_POLL_SECONDS = 30


class RoutingTablePublisher:
    """Builds the routing table from the reconciler's state, and wakes its watchers at each change."""

    def __init__(self, reconciler: Reconciler) -> None:
        self.events: deque[FleetEvent] = deque(maxlen=_HISTORY_LENGTH)
        self.dead_replicas: deque[str] = deque(maxlen=_HISTORY_LENGTH)  # their later heartbeats are ignored
        self.reconcile_requested = asyncio.Event()  # wakes the reconcile loop before its next tick
        self._reconciler = reconciler
        self._event_numbers = itertools.count()
        self._version = uuid.uuid4().hex
        self._changed = asyncio.Event()

    def emit_event(self, text: str, info: EventInfo = PLAIN_EVENT) -> None:
        """Logs a line for the operator, without the credentials of any URL in it, and publishes it."""
        text = redact_credentials(text)
        logging.getLogger("shoal").warning(text)
        self.events.append(FleetEvent(next(self._event_numbers), text, info, time.time()))
        self.publish()

    def publish(self) -> None:
        """Starts a new version of the routing table, and wakes the watchers and the reconcile loop."""
        for replica_id, replica in self._reconciler.replicas.items():
            is_dead = replica.is_stopping and not replica.heartbeat and replica.actor
            if is_dead and replica_id not in self.dead_replicas:
                self.dead_replicas.append(replica_id)
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()
        self.reconcile_requested.set()

    async def get_routing_table(self, known_version: str | None) -> RoutingTable:
        """Returns the routing table. If the caller has the current version, it first waits a while for a change."""
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LONG_POLL_SECONDS)
        targets = self._reconciler.state.models
        ready = [heartbeat for heartbeat in self._reconciler.replicas.heartbeats() if heartbeat.state == "ready"]
        return RoutingTable(
            version=self._version,
            models={name: target.settings for name, target in targets.items()},
            target_replicas={name: target.num_replicas for name, target in targets.items()},
            target_prefill_replicas={name: target.num_prefill_replicas for name, target in targets.items()},
            is_rolling_out=any(
                target.fallback and (target.num_replicas or target.num_prefill_replicas) for target in targets.values()
            ),
            ready_replicas={
                name: {heartbeat.id: heartbeat for heartbeat in ready if heartbeat.model == name} for name in targets
            },
            dead_replicas=tuple(self.dead_replicas),
            events=tuple(self.events),
        )
