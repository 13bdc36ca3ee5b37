"""The interface that every source of draft tokens implements."""

from typing import NamedTuple, Protocol

from shoal.engine.sequence import Sequence

NUM_CONFIDENCE_LEVELS = 4  # the acceptance rate of each level is measured as the engine runs


class DraftToken(NamedTuple):
    """A proposed token, with the drafter's confidence in it, from 0 to `NUM_CONFIDENCE_LEVELS - 1`."""

    token: int
    confidence: int


class Drafter(Protocol):
    """Proposes tokens for the target model to verify."""

    relative_cost: float  # the time of one call to `propose`, as a share of the target's time for a step

    def propose(self, seqs: list[Sequence]) -> list[DraftToken | None]:
        """Returns a next token, or None, for each sequence. One may end in draft tokens from earlier calls."""

    def invalidate_pages(self, pages: set[int]) -> None:
        """Forgets what it keeps for those pages, whose KV is being written from outside for another request."""
