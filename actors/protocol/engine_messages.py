"""The messages that a gateway and an engine exchange over their connection, and the descriptions of engines."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import msgspec

from shoal.actors.protocol.connection import Address
from shoal.api.outputs.packed_logprobs import PackedLogprobs, pack_logprob
from shoal.engine.request import Logprob, Request, TokenOutput

KEEPALIVE_SECONDS = 0.25  # an engine sends each gateway a message at least this often
# The most KV pages that a migrating request should be left to compute once it has moved, since its output pauses
# meanwhile. If more are missing, the new engine computes them before the move.
MAX_MIGRATION_TAIL_PAGES = 3

_EMPTY_REQUEST = Request("", [])


@dataclass(frozen=True)
class KVEndpoint:
    """Where one rank's KV pages can be reached."""

    address: Address
    tp_rank: int
    first_layer: int
    num_layers: int
    kv_head_range: tuple[int, int]  # the rank's first KV head, and the one after its last
    transport: str


@dataclass(frozen=True)
class EngineInfo:
    """Describes one engine, which is a scheduler and its ranks, to gateways and to other engines."""

    address: Address
    model_hash: bytes  # engines with the same hash compute the same bits
    page_size: int  # tokens in a KV page
    max_num_seqs: int  # the most sequences in a step
    max_num_batched_tokens: int  # the most tokens in a step
    kv_endpoints: tuple[KVEndpoint, ...] = ()  # one for each of the engine's ranks, the leader first
    kv_compat_hash: bytes = b""  # engines with the same hash have the same weights, and can use each other's KV


def short_key(key: bytes) -> int:
    """Returns the first 64 bits of a KV page's key, which are enough to route by."""
    return int.from_bytes(key[:8], "little")


class KVSource(NamedTuple):
    """An engine that has more of a call's first prompt cached than the engine that will run the call."""

    engine: EngineInfo
    num_pages: int  # how many of the prompt's leading pages that engine has


class SubmitRequests(msgspec.Struct, tag=True):
    """Gives an engine the requests of one stream. A prompt that consecutive requests share is sent only once."""

    # A request with an empty prompt stands for one with the previous request's prompt, grammar and images.
    packed_requests: list[Request]
    num_uncached_tokens: int = 0  # the gateway's estimate of the tokens to compute, which other gateways are told
    kv_source: KVSource | None = None

    @classmethod
    def from_requests(
        cls, requests: list[Request], num_uncached_tokens: int = 0, kv_source: KVSource | None = None
    ) -> Self:
        """Builds the message, leaving out each prompt that is the same object as the previous request's."""
        packed = [
            _with_inputs_of(request, _EMPTY_REQUEST) if previous and previous.prompt is request.prompt else request
            for request, previous in zip(requests, [None, *requests], strict=False)
        ]
        return cls(packed, num_uncached_tokens, kv_source)

    def unpack(self) -> list[Request]:
        """Returns the requests with their shared prompts filled in again."""
        requests: list[Request] = []
        for request in self.packed_requests:
            requests.append(request if request.prompt else _with_inputs_of(request, requests[-1]))
        return requests


def _with_inputs_of(request: Request, other: Request) -> Request:
    """Returns a copy of `request` that has the prompt, grammar and images of `other`."""
    return replace(request, prompt=other.prompt, grammar=other.grammar, images=other.images)


class AbortRequests(msgspec.Struct, tag=True):
    """Tells an engine to stop work on these requests."""

    request_ids: list[str]


class CloseSession(msgspec.Struct, tag=True):
    """Tells an engine that a session has been closed, so that its KV pages need not be kept."""

    session: str


class PrepareMigration(msgspec.Struct, tag=True):
    """Asks an engine to cache the KV of requests that are running on `source` and will soon be submitted to it."""

    ticket: int  # identifies the `MigrationPrepared` that answers this message
    submit: SubmitRequests
    source: EngineInfo
    # The requests have run across a weight update. Their KV may then be impossible to recompute, so the engine first
    # asks `source` for a snapshot of it.
    weights_changed: bool
    # The `Request.prefilled_by` that the requests will be submitted with. It is set if the source's pages are wanted
    # although its numerics differ.
    prefilled_by: bytes = b""


class OtherGatewaysLoad(NamedTuple):
    """The load that all the other gateways have put on an engine."""

    num_gateways: int = 0
    num_sequences: int = 0
    pending_tokens: int = 0  # tokens to compute before their requests yield a first output


class EngineOutputs(msgspec.Struct, tag=True):
    """Carries an engine's new tokens to one gateway, with everything else that the gateway routes by."""

    outputs: list[TokenOutput]
    cache_changes: dict[int, bool]  # whether a page is now cached, by short key; the first message has every page
    other_gateways: OtherGatewaysLoad
    num_submits: int  # a running total of the `SubmitRequests` that the engine has received from this gateway
    model_hash: bytes  # changes with the weights
    kv_compat_hash: bytes
    adapters: frozenset[str] | None = None  # the ids of the loaded adapters, or None if they have not changed
    kv_usage: float = 0.0  # the fraction of the KV pool that is in use
    weight_version: str = ""  # the label of the engine's weights
    prompt_logprobs: dict[int, list[bytes]] = {}  # filled by `pack`, by index into `outputs`

    def pack(self) -> Self:
        """Moves the outputs' prompt logprobs into their packed form, and returns this message, ready to send.

        A prompt's logprobs can be millions of objects, which is too many for the gateway to decode at once.
        """
        for index, output in enumerate(self.outputs):
            if output.prefill and output.prefill.prompt_logprobs:
                self.prompt_logprobs[index] = list(map(pack_logprob, output.prefill.prompt_logprobs))
                self.outputs[index] = replace(output, prefill=replace(output.prefill, prompt_logprobs=[]))
        return self

    def unpack(self) -> None:
        """Puts the prompt logprobs back into the outputs, as lists that decode each item when it is read."""
        for index, packed in self.prompt_logprobs.items():
            output = self.outputs[index]
            assert output.prefill
            output.prefill = replace(output.prefill, prompt_logprobs=cast(list[Logprob], PackedLogprobs(packed)))


class MigrationPrepared(msgspec.Struct, tag=True):
    """Answers `PrepareMigration`, whether or not any KV could be copied."""

    ticket: int
    fetched_bytes: int
    num_cached_pages: int  # how many of the first request's leading pages are now cached


class KVFetched(msgspec.Struct, tag=True):
    """Tells a gateway how much KV the engine has copied from the `KVSource` of a submission."""

    size_bytes: int


class EngineDraining(msgspec.Struct, tag=True):
    """Tells a gateway that the replica will stop, once the gateway has moved its requests and disconnected."""


ToEngine = SubmitRequests | AbortRequests | CloseSession | PrepareMigration
ToGateway = EngineOutputs | MigrationPrepared | KVFetched | EngineDraining
