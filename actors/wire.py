"""What a gateway and a lane say to each other over their link."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import msgspec

from shoal.actors.link import Address
from shoal.api.scores import PackedScores, pack
from shoal.engine.request import Output, Request, Score

PULSE_SECONDS = 0.25  # a lane says something at least this often
TAIL_PAGES = 3  # a request that lacks more than this many would pause for long when it moves

_NOTHING = Request("", [])


@dataclass(frozen=True)
class PagePort:
    """Where one rank's KV pages can be reached."""

    address: Address
    part: int
    first_layer: int
    layers: int
    heads: tuple[int, int]  # its first KV head, and the one after its last
    transport: str


@dataclass(frozen=True)
class LaneInfo:
    address: Address
    model_hash: bytes  # lanes with the same one compute the same bits
    page_size: int
    seats: int  # sequences in a step
    rows: int  # tokens in a step
    ports: tuple[PagePort, ...] = ()  # of its ranks, the leader first
    kin: bytes = b""  # lanes with the same one have the same weights, and can use each other's KV


def short_key(key: bytes) -> int:
    """Enough of a page's key to route by."""
    return int.from_bytes(key[:8], "little")


class Donor(NamedTuple):
    """A lane that has more of a call's first prompt cached than the one that is to run it."""

    lane: LaneInfo
    pages: int


class Submit(msgspec.Struct, tag=True):
    packed: list[Request]  # an empty prompt stands for the one before it, and for its grammar and images
    uncached: int = 0  # the gateway's guess at the tokens to compute, for the other gateways
    donor: Donor | None = None

    @classmethod
    def of(cls, requests: list[Request], uncached: int = 0, donor: Donor | None = None) -> Self:
        pairs = zip(requests, [None, *requests], strict=False)
        packed = [_like(r, _NOTHING) if last and last.prompt is r.prompt else r for r, last in pairs]
        return cls(packed, uncached, donor)

    def requests(self) -> list[Request]:
        whole: list[Request] = []
        for request in self.packed:
            whole.append(request if request.prompt else _like(request, whole[-1]))
        return whole


def _like(request: Request, other: Request) -> Request:
    return replace(request, prompt=other.prompt, grammar=other.grammar, images=other.images)


class Abort(msgspec.Struct, tag=True):
    ids: list[str]


class Forget(msgspec.Struct, tag=True):
    """A session has been closed."""

    session: str


class Prepare(msgspec.Struct, tag=True):
    """These requests are running elsewhere, and will be submitted here: get their KV into the cache."""

    ticket: int
    coming: Submit
    source: LaneInfo
    maybe_inexact: bool  # they have run across a change of weights
    prefilled_by: bytes = b""  # as they will have it here, if the source's pages are wanted though its numerics differ


class Others(NamedTuple):
    """What the other gateways have in a lane."""

    gateways: int = 0
    sequences: int = 0
    owed: int = 0  # tokens to compute before their first outputs


class News(msgspec.Struct, tag=True):
    outputs: list[Output]
    cache: dict[int, bool]  # by short key, whether the page is now cached; the first news has them all
    others: Others
    taken: int  # how many of this gateway's submissions the lane has had
    model_hash: bytes  # it changes with the weights
    kin: bytes
    adapters: frozenset[str] | None = None  # that it has ready, if those have changed
    kv_usage: float = 0.0
    prompt_scores: dict[int, list[bytes]] = {}

    def packed(self) -> Self:
        """Returns the news as it is sent. A prompt's scores can be millions of objects, too many to decode at once."""
        for place, output in enumerate(self.outputs):
            if output.start and output.start.prompt_scores:
                self.prompt_scores[place] = list(map(pack, output.start.prompt_scores))
                self.outputs[place] = replace(output, start=replace(output.start, prompt_scores=[]))
        return self

    def unpack(self) -> None:
        """Gives the outputs their prompts' scores again, each of which is decoded when it is read."""
        for place, packed in self.prompt_scores.items():
            output = self.outputs[place]
            assert output.start
            output.start = replace(output.start, prompt_scores=cast(list[Score], PackedScores(packed)))


class Prepared(msgspec.Struct, tag=True):
    ticket: int
    fetched: int  # bytes
    pages: int  # leading ones of the first request, that are now cached


class Fetched(msgspec.Struct, tag=True):
    """From a donor."""

    size: int


class Leaving(msgspec.Struct, tag=True):
    """The replica is to stop. It serves on until the gateway has moved its requests and hung up."""


ToLane = Submit | Abort | Forget | Prepare
ToGateway = News | Prepared | Fetched | Leaving
