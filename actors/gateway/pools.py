"""Which pool takes a call, where some replicas only prefill; and which lane can give another its pages."""

from collections.abc import Callable

from shoal.actors import wire
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.lanes import Lanes
from shoal.actors.gateway.stream import Stream
from shoal.configs.settings import ModelSettings

DONOR_TOKENS = 256  # that another lane must have cached beyond the chosen one's, to be asked for them


def is_long(stream: Stream, lanes: Lanes, settings: ModelSettings) -> bool:
    """Whether it is for the prefill pool, which may be empty for now. One that has begun keeps its numerics."""
    if stream.tokens < settings.prefill_min_tokens or not (lanes.has_pool(True) or settings.prefill_limits):
        return False
    if stream.heard and not any(lane.prefills and lane.info.model_hash == stream.model_hash for lane in lanes.open):
        return False
    return all(lane.uncached(stream) >= settings.prefill_min_tokens for lane in lanes.near(stream) if not lane.prefills)


def own_pool(stream: Stream, lanes: list[Lane]) -> list[Lane]:
    return [lane for lane in lanes if lane.prefills == stream.long] or lanes


def lines(lanes: Lanes) -> list[Callable[[Stream], bool]]:
    """Tests for the calls that wait for each pool, so that neither holds up the other's."""
    if lanes.has_pool(False) and lanes.has_pool(True):
        return [lambda stream: stream.long, lambda stream: not stream.long]
    return [lambda stream: True]


def find_donor(stream: Stream, chosen: Lane, lanes: list[Lane]) -> wire.Donor | None:
    """A call that is in doubt takes nothing from a replica, which may be the faulty one."""
    if stream.doubt or (uncached := chosen.uncached(stream)) < DONOR_TOKENS:
        return None
    alike = (lane for lane in lanes if lane.info.model_hash == chosen.info.model_hash)
    best = max(alike, key=lambda lane: lane.cached_pages(stream), default=chosen)
    pages = best.cached_pages(stream)
    gain = uncached - (stream.tokens - pages * chosen.info.page_size)
    return wire.Donor(best.info, pages) if gain >= DONOR_TOKENS else None
