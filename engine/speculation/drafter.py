"""What every way of guessing has."""

from typing import NamedTuple, Protocol

from shoal.engine.sequence import Sequence

NUM_CONFIDENCE_LEVELS = 4  # of confidence. What each is worth is learnt


class DraftToken(NamedTuple):
    token: int
    confidence: int


class Drafter(Protocol):
    relative_cost: float  # of the target's time for a step, that a call takes

    def propose(self, tips: list[Sequence]) -> list[DraftToken | None]:
        """The token after each. A tip is a sequence, or one of its guesses from the call before."""

    def invalidate_pages(self, pages: set[int]) -> None:
        """Those get their KV from outside. What it has there is another request's."""
