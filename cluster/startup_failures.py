"""Reads the controller's notices for the reason why a fleet will not become ready.

The controller never gives up on a replica, which is right for a running fleet. At start-up it would be a loop.
"""

import re
from collections import Counter
from collections.abc import Sequence

from shoal.actors.protocol.control import FleetEvent

# More than make the controller roll a change back, so that a rollback is what gets reported.
MAX_REPLICA_LOSSES = 4

_OF_REPLICA = re.compile(r"(?P<model>.+?): replica (?P<id>[0-9a-f]{8}) (?P<news>.*)", re.DOTALL)
_LOSSES = ("died", "crashed", "fell silent")
_FROM_SERVE = "ActorDiedError"  # which is all that Serve knows of a process that died
_WAYS_TO_DIE = "it exited, crashed, or was killed, as for lack of memory"


class StartupFailureDetector:
    def __init__(self, updating: bool) -> None:
        """While it is `updating` a running fleet, the controller gets the time to roll the change back."""
        self._updating = updating
        self._doing: dict[str, str] = {}  # by replica, the last that was heard of it
        self._losses = Counter[str]()  # by model

    def on_event(self, notice: FleetEvent, later: Sequence[FleetEvent]) -> str | None:
        """Takes each notice in turn, with those that came after it. Returns one line if start-up should end."""
        if notice.is_failure:
            return self._explain_failure(notice.text, later)
        match = _OF_REPLICA.match(notice.text)
        if not match:
            return None
        if match["news"].startswith("is "):
            self._doing[match["id"]] = match["news"].removeprefix("is ")
        if not match["news"].startswith(_LOSSES):
            return None
        self._losses[match["model"]] += 1
        was_ready = self._doing.get(match["id"], "").startswith("ready")
        if (self._updating or was_ready) and self._losses[match["model"]] < MAX_REPLICA_LOSSES:
            return None
        return (
            self._explain_death(match)
            if match["news"] == "died" and not was_ready
            else summarize_traceback(notice.text)
        )

    def _explain_failure(self, text: str, later: Sequence[FleetEvent]) -> str:
        match = _OF_REPLICA.match(later[0].text) if later else None
        if not (match and match["news"] == "could not start") or text.startswith(f"{match['model']}: "):
            return summarize_traceback(text)
        return self._explain_death(match) if _FROM_SERVE in text else f"{match['model']}: {summarize_traceback(text)}"

    def _explain_death(self, match: re.Match[str]) -> str:
        doing = self._doing.get(match["id"], "starting")
        return f"{match['model']}: replica {match['id']} died while {doing}: {_WAYS_TO_DIE}"


def summarize_traceback(text: str) -> str:
    """Shortens a message that ends in a traceback to what comes before that, and the error itself."""
    first, *rest = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    if not rest:
        return first
    return f"{first.partition('Traceback (most recent call last)')[0].strip()} {rest[-1]}".strip()
