"""A call's requests, as the gateway keeps them.

A request is its prompt, its seed and its tokens so far, all of which are here. Sent to another replica, it goes
on with the very tokens that it would have had.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.protocol.engine_messages import EngineInfo, short_key
from shoal.api.errors import ApiError
from shoal.engine.cache.keys import page_keys
from shoal.engine.request import Request, TokenOutput

AttemptOutcome = Literal["finished", "aborted", "moved", "lost", "frozen", "retracted", "not_finite"]


@dataclass(slots=True)
class Attempt:
    """A stream's stay in one lane, for the log and the traces."""

    replica_id: str
    node: str
    start_time: float
    first_output_time: float | None = None  # when its first output came
    queue_seconds: float = 0.0  # before that, in the engine
    last_output_time: float = 0.0  # when its last output came
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    end_time: float = 0.0
    outcome: AttemptOutcome = "finished"

    def record_output(self, output: TokenOutput, now: float) -> None:
        self.last_output_time = now
        if output.token is not None:
            self.num_output_tokens += 1
        if output.prefill and not self.first_output_time:
            self.first_output_time, self.queue_seconds = now, output.prefill.queue_seconds
            self.num_cached_tokens = output.prefill.cached_tokens


class OutputSignal:
    """Tells the one reader of a call's outputs that there may be more. That happens for each token, so it is lighter
    than an `asyncio.Event`, and remembers nothing: the reader looks for news before it waits."""

    __slots__ = ("_waiter", "callback", "idle_callback")

    def __init__(self) -> None:
        self.callback: Callable[[], None] | None = None  # for a reader that is no task
        self.idle_callback: Callable[[], None] | None = None  # is called instead while the reader is not listening
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        if self.callback:
            self.callback()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif self.idle_callback:
            self.idle_callback()

    def wait(self) -> asyncio.Future[None]:
        # `get_running_loop` makes a system call, so it is asked only once.
        loop = self._waiter.get_loop() if self._waiter else asyncio.get_running_loop()
        self._waiter = loop.create_future()
        return self._waiter


@dataclass(eq=False, slots=True)
class RequestStream:
    """The unfinished requests of one call. They stay in one lane, where they share their prompt."""

    unfinished: dict[str, Request]
    account: TenantAccount
    priority: int
    arrival_time: float = field(default_factory=time.monotonic)
    queue_seconds: float = 0.0  # in the gateway's queue
    last_output_time: float | None = None  # when its last output came
    model_hash: bytes | None = None  # of the lane that it began on
    weights_changed: bool = False  # the weights have changed under it
    needs_prefill: bool = False  # it is for the prefill pool, until its next output
    is_disaggregated: bool = False  # it has been in that pool for that reason, so it may change its numerics to leave
    attempts: list[Attempt] = field(default_factory=list)
    num_crashes: int = 0  # replicas that have died under it since its last output
    nan_retry: tuple[str, str] | None = None  # a replica that gave NaN, and for which request
    error: ApiError | None = None
    pending_outputs: list[TokenOutput] = field(default_factory=list)  # the streams of one call share this and `news`
    output_signal: OutputSignal = field(default_factory=OutputSignal)
    abort_ids: dict[str, set[str]] = field(default_factory=dict)  # that a trainer may abort each request by
    _keys: dict[bytes, tuple[int, list[int]]] = field(default_factory=dict)

    @property
    def num_attempts(self) -> int:
        return len(self.attempts)

    @property
    def adapter(self) -> str:
        return next(iter(self.unfinished.values())).adapter

    @property
    def num_tokens(self) -> int:
        """That an empty cache would have to compute."""
        prompts = {id(request.prompt): len(request.prompt) for request in self.unfinished.values()}
        return sum(prompts.values()) + sum(len(request.output) for request in self.unfinished.values())

    @property
    def needs_decode(self) -> bool:
        """Whether it may go on after its first output."""
        first = next(iter(self.unfinished.values()))
        return not first.pooling and first.sampling.max_tokens not in (0, 1)

    def switch_numerics(self, model_hash: bytes, prefilled_by: bytes) -> None:
        """For going on under other numerics, from the KV of the ones before."""
        self.unfinished = {name: replace(one, prefilled_by=prefilled_by) for name, one in self.unfinished.items()}
        self.model_hash, self._keys = model_hash, {}

    def short_page_keys(self, lane: EngineInfo) -> list[int]:
        """Of its first request's pages."""
        first = next(iter(self.unfinished.values()))
        length = len(first.prompt) + len(first.output)
        if self._keys.get(lane.model_hash, (None,))[0] != length:
            keys = page_keys(lane.model_hash, first, lane.page_size)
            self._keys[lane.model_hash] = length, list(map(short_key, keys))
        return self._keys[lane.model_hash][1]

    def wire_id(self, request_id: str, back: int = 0) -> str:
        """New for each placement, so that an output that was under way from an earlier one is not taken."""
        return f"{request_id}.{self.num_attempts - back}"

    def build_engine_requests(self, pace: int | None) -> list[Request]:
        """A prompt's scores come with its first token, and are not needed twice."""
        requests = []
        for request in self.unfinished.values():
            sampling = replace(request.sampling, prompt_logprobs=None) if request.output else request.sampling
            before = self.wire_id(request.id, back=1) if self.weights_changed else ""
            requests.append(
                replace(
                    request, id=self.wire_id(request.id), sampling=sampling, max_chunk_tokens=pace, resumes_from=before
                )
            )
        return requests

    async def next_outputs(self) -> list[TokenOutput]:
        """Takes all that has come since the last call, once there is any."""
        while not self.pending_outputs:
            if self.error:
                raise self.error
            await self.output_signal.wait()
        outputs = self.pending_outputs.copy()
        self.pending_outputs.clear()
        return outputs
