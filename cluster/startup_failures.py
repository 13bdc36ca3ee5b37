"""Reads the controller's events for the reason why a fleet will not become ready.

The controller never gives up on a replica, which is right for a running fleet. At start-up it would be an endless loop.
"""

from collections import Counter

from shoal.actors.protocol.control import EventInfo, EventKind, FleetEvent

# This exceeds the reconciler's CRASHES_TO_ROLL_BACK, so that the rollback is what gets reported.
MAX_REPLICA_LOSSES = 4

_WAYS_TO_DIE = "it exited, crashed, or was killed, as for lack of memory"


class StartupFailureDetector:
    """Decides, event by event, whether the launcher should give up on start-up."""

    def __init__(self, updating: bool) -> None:
        """If the launcher is `updating` a running fleet, the controller gets the time to roll the change back."""
        self._updating = updating
        self._last_activity: dict[str, EventInfo] = {}  # by replica
        self._num_losses = Counter[str]()  # by model

    def on_event(self, event: FleetEvent) -> str | None:
        """Takes the next event, and returns the cause in one line if start-up should end."""
        info = event.info
        match info.kind:
            case EventKind.FAILURE | EventKind.ROLLED_BACK:
                return summarize_traceback(event.text)
            case EventKind.DEPLOY_FAILED:
                return f"{info.model}: {summarize_traceback(event.text)}"
            case EventKind.DIED_WHILE_DEPLOYING:
                return self._explain_death(info)
            case EventKind.REPLICA_DIED | EventKind.REPLICA_LOST:
                return self._on_replica_lost(event)
            case EventKind.REPLICA_ACTIVITY | EventKind.REPLICA_READY:
                self._last_activity[info.replica] = info
        return None

    def _on_replica_lost(self, event: FleetEvent) -> str | None:
        info = event.info
        self._num_losses[info.model] += 1
        last = self._last_activity.get(info.replica)
        was_ready = last is not None and last.kind is EventKind.REPLICA_READY
        if (self._updating or was_ready) and self._num_losses[info.model] < MAX_REPLICA_LOSSES:
            return None
        if info.kind is EventKind.REPLICA_DIED and not was_ready:
            return self._explain_death(info)
        return summarize_traceback(event.text)

    def _explain_death(self, info: EventInfo) -> str:
        last = self._last_activity.get(info.replica)
        activity = last.activity if last else "starting"
        return f"{info.model}: replica {info.replica} died while {activity}: {_WAYS_TO_DIE}"


def summarize_traceback(text: str) -> str:
    """Shortens a message that ends in a traceback to what comes before that, and the error itself."""
    first, *rest = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    if not rest:
        return first
    preamble = first.partition("Traceback (most recent call last)")[0].strip()
    return f"{preamble} {rest[-1]}".strip()
