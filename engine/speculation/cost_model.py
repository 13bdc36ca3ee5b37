"""Decides how far to draft, from what a token costs at the present load and how likely a draft token is to be right.

A draft token is worth verifying if the tokens that it is expected to yield, for the time that it adds, beat the step's
own rate.
"""

from dataclasses import dataclass, field

from shoal.engine.speculation.drafter import NUM_CONFIDENCE_LEVELS

# A step's time is this p-norm of the time to read the weights and the time to compute, which overlap in part.
_OVERLAP_NORM = 1.5
_COMPUTE_BOUND_TOKENS = 16  # a step with fewer tokens measures the reading, and any other the computing
_MIN_ACCEPTANCE_RATE = 0.1  # covers the host's work on a draft token
_OPTIMISTIC_RATE = 0.85  # the acceptance rate that is assumed at first, and that an idle sequence drifts back to


class StepCostModel:
    """Predicts the time of the target model's steps from those that have been timed."""

    def __init__(self, lm_head_share: float) -> None:
        """`lm_head_share` is the LM head's share of the active weights. Only tokens with logits pay for it."""
        self._lm_head_share = lm_head_share
        self._read_seconds = 0.0  # seconds to read the weights
        self._recent_compute_seconds = self._recent_tokens = 0.0  # decaying sums over the recent steps

    def record_step(self, num_tokens: int, num_logits: int, seconds: float) -> None:
        """Updates the estimates with one step's measured time."""
        work = num_tokens - (num_tokens - num_logits) * self._lm_head_share
        if work < _COMPUTE_BOUND_TOKENS:
            read_seconds = _subtract_overlapped(seconds, self._compute_seconds(work))
            self._read_seconds += (read_seconds - self._read_seconds) / (8 if self._read_seconds else 1)
        else:
            compute_seconds = _subtract_overlapped(seconds, self._read_seconds)
            self._recent_compute_seconds = 0.9 * self._recent_compute_seconds + compute_seconds
            self._recent_tokens = 0.9 * self._recent_tokens + work

    def step_seconds(self, num_tokens: int) -> float:
        """Returns the predicted time of a step. Before any has been timed, each token counts as one second."""
        total = self._read_seconds**_OVERLAP_NORM + self._compute_seconds(num_tokens) ** _OVERLAP_NORM
        return float(total ** (1 / _OVERLAP_NORM)) or num_tokens

    def min_acceptance_rate(self, num_tokens: int, tokens_per_second: float) -> float:
        """Returns the least chance of acceptance at which one more token pays, in a step of that size and rate."""
        return max(
            _MIN_ACCEPTANCE_RATE,
            (self.step_seconds(num_tokens + 1) - self.step_seconds(num_tokens)) * tokens_per_second,
        )

    def _compute_seconds(self, num_tokens: float) -> float:
        if self._recent_tokens:
            return num_tokens * (self._recent_compute_seconds / self._recent_tokens)
        return num_tokens * (self._read_seconds / _COMPUTE_BOUND_TOKENS)


def _subtract_overlapped(seconds: float, part: float) -> float:
    """Returns what is left of a step's time without one of its two parts, but at least a twentieth of it."""
    return float(
        max(seconds**_OVERLAP_NORM - part**_OVERLAP_NORM, (seconds / 20) ** _OVERLAP_NORM) ** (1 / _OVERLAP_NORM)
    )


@dataclass
class AcceptanceRates:
    """Moving averages of the share of draft tokens that were accepted: by level of confidence, and overall."""

    by_confidence: list[float] = field(
        default_factory=lambda: [(level + 1) / (NUM_CONFIDENCE_LEVELS + 1) for level in range(NUM_CONFIDENCE_LEVELS)]
    )
    overall: float = _OPTIMISTIC_RATE

    def copy(self) -> "AcceptanceRates":
        return AcceptanceRates(list(self.by_confidence), self.overall)

    def record(self, confidence: int, is_accepted: bool, weight: float) -> None:
        """Moves the averages towards one draft token's outcome, by `weight`."""
        self.by_confidence[confidence] += (is_accepted - self.by_confidence[confidence]) * weight
        self.overall += (is_accepted - self.overall) * weight / 2

    def recover(self) -> None:
        """Raises the overall rate a little after a step with no draft, so that drafting is tried again in time."""
        self.overall += max(0, _OPTIMISTIC_RATE - self.overall) / 64
