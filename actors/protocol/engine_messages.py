"""What a gateway and a lane say to each other over their link."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import msgspec

from shoal.actors.protocol.connection import Address
from shoal.api.outputs.packed_logprobs import PackedLogprobs, pack_logprob
from shoal.engine.request import Logprob, Request, TokenOutput

KEEPALIVE_SECONDS = 0.25  # a lane says something at least this often
MAX_MIGRATION_TAIL_PAGES = 3  # a request that lacks more than this many would pause for long when it moves

_NOTHING = Request("", [])


@dataclass(frozen=True)
class KVEndpoint:
    """Where one rank's KV pages can be reached."""

    address: Address
    tp_rank: int
    first_layer: int
    num_layers: int
    kv_head_range: tuple[int, int]  # its first KV head, and the one after its last
    transport: str


@dataclass(frozen=True)
class EngineInfo:
    address: Address
    model_hash: bytes  # lanes with the same one compute the same bits
    page_size: int
    max_num_seqs: int  # sequences in a step
    max_num_batched_tokens: int  # tokens in a step
    kv_endpoints: tuple[KVEndpoint, ...] = ()  # of its ranks, the leader first
    kv_compat_hash: bytes = b""  # lanes with the same one have the same weights, and can use each other's KV


def short_key(key: bytes) -> int:
    """Enough of a page's key to route by."""
    return int.from_bytes(key[:8], "little")


class KVSource(NamedTuple):
    """A lane that has more of a call's first prompt cached than the one that is to run it."""

    engine: EngineInfo
    num_pages: int


class SubmitRequests(msgspec.Struct, tag=True):
    packed_requests: list[Request]  # an empty prompt stands for the one before it, and for its grammar and images
    num_uncached_tokens: int = 0  # the gateway's guess at the tokens to compute, for the other gateways
    kv_source: KVSource | None = None

    @classmethod
    def from_requests(
        cls, requests: list[Request], num_uncached_tokens: int = 0, kv_source: KVSource | None = None
    ) -> Self:
        pairs = zip(requests, [None, *requests], strict=False)
        packed = [_like(r, _NOTHING) if last and last.prompt is r.prompt else r for r, last in pairs]
        return cls(packed, num_uncached_tokens, kv_source)

    def unpack(self) -> list[Request]:
        whole: list[Request] = []
        for request in self.packed_requests:
            whole.append(request if request.prompt else _like(request, whole[-1]))
        return whole


def _like(request: Request, other: Request) -> Request:
    return replace(request, prompt=other.prompt, grammar=other.grammar, images=other.images)


class AbortRequests(msgspec.Struct, tag=True):
    request_ids: list[str]


class CloseSession(msgspec.Struct, tag=True):
    """A session has been closed."""

    session: str


class PrepareMigration(msgspec.Struct, tag=True):
    """These requests are running elsewhere, and will be submitted here: get their KV into the cache."""

    ticket: int
    submit: SubmitRequests
    source: EngineInfo
    maybe_inexact: bool  # they have run across a change of weights
    prefilled_by: bytes = b""  # as they will have it here, if the source's pages are wanted though its numerics differ


class OtherGatewaysLoad(NamedTuple):
    """What the other gateways have in a lane."""

    num_gateways: int = 0
    num_sequences: int = 0
    pending_tokens: int = 0  # tokens to compute before their first outputs


class EngineOutputs(msgspec.Struct, tag=True):
    outputs: list[TokenOutput]
    cache_changes: dict[int, bool]  # by short key, whether the page is now cached; the first news has them all
    other_gateways: OtherGatewaysLoad
    num_submits: int  # how many of this gateway's submissions the lane has had
    model_hash: bytes  # it changes with the weights
    kv_compat_hash: bytes
    adapters: frozenset[str] | None = None  # that it has ready, if those have changed
    kv_usage: float = 0.0
    prompt_logprobs: dict[int, list[bytes]] = {}

    def pack(self) -> Self:
        """Returns the news as it is sent. A prompt's scores can be millions of objects, too many to decode at once."""
        for place, output in enumerate(self.outputs):
            if output.prefill and output.prefill.prompt_logprobs:
                self.prompt_logprobs[place] = list(map(pack_logprob, output.prefill.prompt_logprobs))
                self.outputs[place] = replace(output, prefill=replace(output.prefill, prompt_logprobs=[]))
        return self

    def unpack(self) -> None:
        """Gives the outputs their prompts' scores again, each of which is decoded when it is read."""
        for place, packed in self.prompt_logprobs.items():
            output = self.outputs[place]
            assert output.prefill
            output.prefill = replace(output.prefill, prompt_logprobs=cast(list[Logprob], PackedLogprobs(packed)))


class MigrationPrepared(msgspec.Struct, tag=True):
    ticket: int
    fetched_bytes: int  # bytes
    num_cached_pages: int  # leading ones of the first request, that are now cached


class KVFetched(msgspec.Struct, tag=True):
    """From a donor."""

    size_bytes: int


class EngineDraining(msgspec.Struct, tag=True):
    """The replica is to stop. It serves on until the gateway has moved its requests and hung up."""


ToEngine = SubmitRequests | AbortRequests | CloseSession | PrepareMigration
ToGateway = EngineOutputs | MigrationPrepared | KVFetched | EngineDraining
