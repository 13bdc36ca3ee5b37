"""What every way of guessing has."""

from typing import NamedTuple, Protocol

from shoal.engine.sequence import Sequence

LEVELS = 4  # of confidence. What each is worth is learnt


class Guess(NamedTuple):
    token: int
    confidence: int


class Drafter(Protocol):
    share: float  # of the target's time for a step, that a call takes

    def guess(self, tips: list[Sequence]) -> list[Guess | None]:
        """The token after each. A tip is a sequence, or one of its guesses from the call before."""

    def wipe(self, pages: set[int]) -> None:
        """Those get their KV from outside. What it has there is another request's."""
