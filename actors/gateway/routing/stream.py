"""The gateway's record of a call's requests, from which they can be resumed on any replica.

A request is its prompt, its seed and its output tokens so far, and `RequestStream` holds all three. So a request that
is sent to another replica with the same numerics continues with exactly the tokens that it would have had, unless it
kept its KV across a weight update: a migration copies that KV as a snapshot, and a failover recomputes it.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.protocol.engine_messages import EngineInfo, short_key
from shoal.api.errors import ApiError
from shoal.engine.cache.keys import page_keys
from shoal.engine.request import Request, TokenOutput

AttemptOutcome = Literal[
    "finished",
    "aborted",  # the gateway ended it, as after a disconnect, a stop string or an error
    "moved",  # it migrated to another engine with its KV pages
    "lost",  # the connection to the engine closed
    "frozen",  # the engine stopped sending keepalives
    "retracted",  # a trainer paused generation in `retract` mode
    "not_finite",  # the engine's logits were NaN or infinite
]


@dataclass(slots=True)
class Attempt:
    """One period that a stream spent on one engine, for the request log and the traces. Times are monotonic seconds."""

    replica_id: str
    node: str
    start_time: float
    first_output_time: float | None = None
    queue_seconds: float = 0.0  # time in the engine's queue before the first step
    last_output_time: float = 0.0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    end_time: float = 0.0
    outcome: AttemptOutcome = "finished"


class NanRetry(NamedTuple):
    """Identifies the replica that produced non-finite logits, and the request that it produced them for."""

    replica_id: str
    request_id: str


@dataclass(frozen=True, slots=True)
class InFlightRequest:
    """A request that is on an engine, with direct references to everything that each of its outputs updates."""

    id: str  # the request's id within the gateway, without the suffix that `wire_id` adds
    stream: "RequestStream"
    attempt: Attempt
    output_tokens: list[int]  # the same list as the request's `output`


class OutputSignal:
    """Notifies the single reader of a call's outputs that there may be new ones.

    It is set for every token, so it is lighter than an `asyncio.Event`. It keeps no state: the reader must check for
    outputs before it waits.
    """

    __slots__ = ("_waiter", "callback", "idle_callback")

    def __init__(self) -> None:
        self.callback: Callable[[], None] | None = None  # for a reader that is not a task, such as `SseWriter`
        self.idle_callback: Callable[[], None] | None = None  # called when there is no callback and no waiting task
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        """Notifies the reader, through its callback or by waking its task."""
        if self.callback:
            self.callback()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif self.idle_callback:
            self.idle_callback()

    def wait(self) -> asyncio.Future[None]:
        """Returns a future that the next `set` completes."""
        # `get_running_loop` makes a system call, so only the first wait uses it.
        loop = self._waiter.get_loop() if self._waiter else asyncio.get_running_loop()
        self._waiter = loop.create_future()
        return self._waiter


@dataclass(eq=False, slots=True)
class RequestStream:
    """A group of one call's requests that go to one engine together.

    It may hold several prompts, and is routed by the first. The choices of one prompt are always in one stream, so
    that they share its KV pages.

    A stream waits in the router's queue and then makes one attempt on an engine. It makes another after each failover
    or migration. Other classes read its fields, but only its own methods change them.
    """

    unfinished: dict[str, Request]  # by request id
    account: TenantAccount
    priority: int
    arrival_time: float = field(default_factory=time.monotonic)
    queue_seconds: float = 0.0  # time spent in the gateway's queue
    last_output_time: float | None = None  # None until the first output
    # The weights and numerics that its next attempt prefers: its first engine's, until an update or `switch_numerics`.
    model_hash: bytes | None = None
    weights_changed: bool = False  # a weight update took effect while it ran
    # Whether its next attempt belongs in the prefill pool. Any output clears this.
    needs_prefill: bool = False
    # Whether it was sent to the prefill pool by choice, rather than for lack of a decode engine. Only then may it move
    # on to a decode engine that has other numerics.
    is_disaggregated: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    num_crashes: int = 0  # replicas that have crashed while running it, since its last output
    nan_retry: NanRetry | None = None  # set while it is being retried after non-finite logits
    error: ApiError | None = None
    # The streams of one call share the next two fields. See `attach_reader`.
    pending_outputs: list[TokenOutput] = field(default_factory=list)
    output_signal: OutputSignal = field(default_factory=OutputSignal)
    # By request id: the client's ids (`rid`s) by which /abort_request can name that request.
    abort_ids: dict[str, set[str]] = field(default_factory=dict)
    _page_keys: dict[bytes, tuple[int, list[int]]] = field(default_factory=dict)  # by model hash: (tokens, keys)

    @property
    def num_attempts(self) -> int:
        """The number of times that the stream has been sent to an engine."""
        return len(self.attempts)

    @property
    def adapter(self) -> str:
        """The id of the requests' LoRA adapter, or "" for the base model."""
        return next(iter(self.unfinished.values())).adapter

    @property
    def weight_version(self) -> str:
        """The weight version that the requests are pinned to, or "" if any will do."""
        return next(iter(self.unfinished.values())).weight_version

    @property
    def num_tokens(self) -> int:
        """The tokens that an engine with an empty cache would have to compute. A shared prompt counts once."""
        prompt_lengths = {id(request.prompt): len(request.prompt) for request in self.unfinished.values()}
        return sum(prompt_lengths.values()) + sum(len(request.output) for request in self.unfinished.values())

    @property
    def needs_decode(self) -> bool:
        """Whether the stream may continue after its first output."""
        first = next(iter(self.unfinished.values()))
        return not first.pooling and first.sampling.max_tokens not in (0, 1)

    def short_page_keys(self, engine: EngineInfo) -> list[int]:
        """Returns the shortened keys that the first request's KV pages have on that engine."""
        first = next(iter(self.unfinished.values()))
        length = len(first.prompt) + len(first.output)
        cached = self._page_keys.get(engine.model_hash)
        if cached is None or cached[0] != length:
            keys = page_keys(engine.model_hash, first, engine.page_size)
            cached = (length, list(map(short_key, keys)))
            self._page_keys[engine.model_hash] = cached
        return cached[1]

    def wire_id(self, request_id: str, attempts_ago: int = 0) -> str:
        """Returns the id by which the engine knows a request.

        Each attempt has new ids, so that a late output from an earlier attempt is ignored.
        """
        return f"{request_id}.{self.num_attempts - attempts_ago}"

    def build_engine_requests(self, max_chunk_tokens: int | None) -> list[Request]:
        """Returns the unfinished requests as they are sent to an engine.

        They carry the latest attempt's ids: the new engine's in `submit`, and still the source's in `prefetch_kv`.
        """
        requests = []
        for request in self.unfinished.values():
            sampling = request.sampling
            if request.output:  # the prompt's logprobs came with the first token, and are not needed twice
                sampling = sampling.without_prompt_entries()
            # KV that was kept across a weight update arrives as a snapshot, under the previous attempt's id.
            previous_id = self.wire_id(request.id, attempts_ago=1) if self.weights_changed else ""
            engine_request = replace(
                request,
                id=self.wire_id(request.id),
                sampling=sampling,
                max_chunk_tokens=max_chunk_tokens,
                resumes_from=previous_id,
            )
            requests.append(engine_request)
        return requests

    async def next_outputs(self) -> list[TokenOutput]:
        """Waits for outputs, and takes all that have arrived. Raises the stream's error once none are left.

        This is for a stream that has no `InferenceCall` to read it, such as the probe of `/health_generate`.
        """
        while not self.pending_outputs:
            if self.error:
                raise self.error
            await self.output_signal.wait()
        outputs = self.pending_outputs.copy()
        self.pending_outputs.clear()
        return outputs

    # Transitions in a request's ordinary life, in order

    def attach_reader(self, outputs: list[TokenOutput], signal: OutputSignal, abort_ids: dict[str, set[str]]) -> None:
        """Directs the stream's outputs to a call's list and signal. No output may have arrived yet."""
        self.pending_outputs = outputs
        self.output_signal = signal
        self.abort_ids = abort_ids

    def assign_pool(self, needs_prefill: bool) -> None:
        """Records whether the next attempt belongs in the prefill pool."""
        self.needs_prefill = needs_prefill

    def leave_queue(self, now: float) -> None:
        """Records how long the stream waited in the gateway's queue."""
        self.queue_seconds = now - self.arrival_time

    def start_attempt(self, replica_id: str, engine: EngineInfo, is_prefill: bool) -> dict[str, InFlightRequest]:
        """Begins an attempt on an engine, and returns the requests that are now in flight, by wire id."""
        attempt = Attempt(replica_id, engine.address.host, time.monotonic())
        self.attempts.append(attempt)
        # Only the first attempt sets the hash here.
        self.model_hash = self.model_hash or engine.model_hash
        if self.needs_prefill and is_prefill:
            self.is_disaggregated = True
        return {
            self.wire_id(request.id): InFlightRequest(request.id, self, attempt, request.output)
            for request in self.unfinished.values()
        }

    def deliver_output(self, request: InFlightRequest, output: TokenOutput, now: float) -> None:
        """Records an engine's output, and passes it to the reader. This runs for every token."""
        attempt = request.attempt
        attempt.last_output_time = now
        if output.token is not None:
            attempt.num_output_tokens += 1
            request.output_tokens.append(output.token)
        if prefill := output.prefill:
            if not attempt.first_output_time:
                attempt.first_output_time = now
                attempt.queue_seconds = prefill.queue_seconds
                attempt.num_cached_tokens = prefill.cached_tokens
            output.prefill = replace(prefill, queue_seconds=prefill.queue_seconds + self.queue_seconds)
        self.last_output_time = now
        self.needs_prefill = False
        self.num_crashes = 0
        self.pending_outputs.append(output)
        self.output_signal.set()

    def end_attempt(self, outcome: AttemptOutcome) -> None:
        """Records that the stream has left its engine, and why."""
        attempt = self.attempts[-1]
        attempt.end_time = time.monotonic()
        attempt.outcome = outcome

    def finish_requests(self, request_ids: list[str]) -> None:
        """Removes requests that have finished or been aborted."""
        for request_id in request_ids:
            del self.unfinished[request_id]

    # Transitions on failures, weight updates and migration

    def fail(self, error: ApiError) -> None:
        """Gives the reader an error, which it raises after it has taken the pending outputs."""
        self.error = error
        self.output_signal.set()

    def deliver_aborts(self, request_ids: list[str], weight_version: str) -> None:
        """Gives the reader a last output, with the finish reason `abort`, for each request that a trainer aborted."""
        for request_id in request_ids:
            output = TokenOutput(request_id, None, finish_reason="abort", weight_version=weight_version)
            self.pending_outputs.append(output)
        self.output_signal.set()

    def record_crash(self) -> None:
        """Counts a replica that crashed while it ran the stream."""
        self.num_crashes += 1

    def start_nan_retry(self, replica_id: str, request_id: str) -> None:
        """Records that the stream is being retried because that replica produced non-finite logits."""
        self.nan_retry = NanRetry(replica_id, request_id)

    def end_nan_retry(self) -> None:
        """Records that the retried request has produced an output with finite logits."""
        self.nan_retry = None

    def record_weight_change(self, model_hash: bytes) -> None:
        """Records that the stream's engine has new weights."""
        self.weights_changed = True
        self.prefer_weights(model_hash)

    def prefer_weights(self, model_hash: bytes) -> None:
        """Makes the next attempt prefer `model_hash`, which an update has put in place of the stream's own.

        A NaN retry keeps its old hash, so that success under other weights is not blamed on the first replica.
        """
        if not self.nan_retry:
            self.model_hash = model_hash

    def switch_numerics(self, model_hash: bytes, prefilled_by: bytes) -> None:
        """Makes the stream continue under `model_hash`, from KV pages that were computed under `prefilled_by`."""
        self.unfinished = {
            request_id: replace(request, prefilled_by=prefilled_by) for request_id, request in self.unfinished.items()
        }
        self.model_hash = model_hash
        self._page_keys = {}
