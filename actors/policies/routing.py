"""Which replica takes a call."""

from collections.abc import Mapping


def choose_replica(unfinished: Mapping[str, int]) -> str:
    """The one with the fewest unfinished requests. Ties go to the same replica every time, so that
    light traffic keeps to one prefix cache."""
    return min(unfinished, key=lambda replica: (unfinished[replica], replica))
