"""How far to guess: what a row costs at the present load, and how likely a guess is to be right.

A row is worth running if the tokens that it is expected to yield, for the time that it adds, beat the step's own rate.
"""

from dataclasses import dataclass, field

from shoal.engine.speculation.drafter import NUM_CONFIDENCE_LEVELS

_BLEND = 1.5  # a step takes this norm of its reading and its arithmetic, which overlap in part
_MANY_ROWS = 16  # a step with fewer tells what the reading takes, and any other what the arithmetic does
_LEAST_PRICE = 0.1  # for the host's work on a guess
_HOPEFUL = 0.85


class StepCostModel:
    """Of the target's steps, as they have been timed."""

    def __init__(self, head_share: float) -> None:
        """`head_share` is of a row's weights, and is met only by a row that has logits."""
        self._head_share = head_share
        self._floor = 0.0  # seconds to read the weights
        self._busy = self._rows = 0.0  # the seconds of arithmetic, and the rows that took them, of late

    def record_step(self, rows: int, outputs: int, seconds: float) -> None:
        work = rows - (rows - outputs) * self._head_share
        if work < _MANY_ROWS:
            floor = _without(seconds, self._arithmetic(work))
            self._floor += (floor - self._floor) / (8 if self._floor else 1)
        else:
            self._busy, self._rows = 0.9 * self._busy + _without(seconds, self._floor), 0.9 * self._rows + work

    def step_seconds(self, rows: int) -> float:
        return float((self._floor**_BLEND + self._arithmetic(rows) ** _BLEND) ** (1 / _BLEND)) or rows

    def min_acceptance_rate(self, rows: int, rate: float) -> float:
        """The least chance at which one more row pays, in a step that makes that many tokens a second."""
        return max(_LEAST_PRICE, (self.step_seconds(rows + 1) - self.step_seconds(rows)) * rate)

    def _arithmetic(self, rows: float) -> float:
        return rows * (self._busy / self._rows if self._rows else self._floor / _MANY_ROWS)


def _without(seconds: float, part: float) -> float:
    return float(max(seconds**_BLEND - part**_BLEND, (seconds / 20) ** _BLEND) ** (1 / _BLEND))


@dataclass
class AcceptanceRates:
    """The share of guesses that were right of late, at each level of confidence."""

    by_confidence: list[float] = field(
        default_factory=lambda: [(level + 1) / (NUM_CONFIDENCE_LEVELS + 1) for level in range(NUM_CONFIDENCE_LEVELS)]
    )
    overall: float = _HOPEFUL

    def copy(self) -> "AcceptanceRates":
        return AcceptanceRates(list(self.by_confidence), self.overall)

    def record(self, confidence: int, right: bool, weight: float) -> None:
        self.by_confidence[confidence] += (right - self.by_confidence[confidence]) * weight
        self.overall += (right - self.overall) * weight / 2

    def recover(self) -> None:
        """For a step with no guess. In time it is hopeful enough to try again."""
        self.overall += max(0, _HOPEFUL - self.overall) / 64
