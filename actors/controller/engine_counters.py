"""The engines' counters, summed for each model. They are kept here so that all gateways give the same ones."""

from shoal.actors.protocol.control import Heartbeat


class EngineCounterTotals:
    """Each model's totals since this controller started, including replicas that have gone."""

    def __init__(self) -> None:
        self.by_model: dict[str, list[int]] = {}  # preemptions, then the counters of draft tokens

    def add(self, previous: Heartbeat | None, current: Heartbeat) -> None:
        """Adds what a replica has counted between two heartbeats."""
        if not previous or _counts(previous) == _counts(current):
            return
        increases = [max(0, new - old) for new, old in zip(_counts(current), _counts(previous), strict=True)]
        totals = self.by_model.get(current.model, [0] * len(increases))
        self.by_model[current.model] = [total + increase for total, increase in zip(totals, increases, strict=True)]


def _counts(heartbeat: Heartbeat) -> tuple[int, ...]:
    return heartbeat.stats.preemptions, *heartbeat.stats.drafts
