"""The engines' counters, summed for each model. They are kept here so that all gateways give the same ones."""

from shoal.actors.protocol.control import Heartbeat


class EngineCounterTotals:
    """Since this controller started, and with the replicas that have gone."""

    def __init__(self) -> None:
        self.by_model: dict[str, list[int]] = {}  # preemptions, and then as in `Drafts`

    def add(self, before: Heartbeat | None, now: Heartbeat) -> None:
        if before and (new := _counts(now)) != (old := _counts(before)):
            totals = self.by_model.get(now.model, [0] * len(new))
            self.by_model[now.model] = [total + max(0, a - b) for total, a, b in zip(totals, new, old, strict=True)]


def _counts(report: Heartbeat) -> tuple[int, ...]:
    return report.stats.preemptions, *report.stats.drafts
