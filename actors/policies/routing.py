"""Which replica takes a call."""

from collections.abc import Iterable
from typing import NamedTuple


class Candidate(NamedTuple):
    name: str
    unfinished: int
    numerics: str | None


def choose_replica(candidates: Iterable[Candidate], begun_on: str | None) -> str:
    """The least loaded of those with the numerics that the call began on, or else of all.

    Ties go to the same replica every time, so that light traffic keeps to one prefix cache.
    """
    return min(candidates, key=lambda c: (begun_on not in (None, c.numerics), c.unfinished, c.name)).name
