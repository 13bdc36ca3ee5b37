"""A call's requests, as the gateway keeps them.

A request is its prompt, its seed and its tokens so far, all of which are here. Sent to another replica, it goes
on with the very tokens that it would have had.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from shoal.actors.gateway.accounts import Account
from shoal.actors.wire import LaneInfo, short_key
from shoal.api.errors import ApiError
from shoal.engine.keys import page_keys
from shoal.engine.request import Output, Request

Outcome = Literal["finished", "aborted", "moved", "lost", "frozen", "retracted", "not_finite"]


@dataclass(slots=True)
class Leg:
    """A stream's stay in one lane, for the log and the traces."""

    replica: str
    node: str
    began: float
    answered: float | None = None  # when its first output came
    queue_seconds: float = 0.0  # before that, in the engine
    heard: float = 0.0  # when its last output came
    cached_tokens: int = 0
    tokens: int = 0
    ended: float = 0.0
    outcome: Outcome = "finished"

    def note(self, output: Output, now: float) -> None:
        self.heard = now
        if output.token is not None:
            self.tokens += 1
        if output.start and not self.answered:
            self.answered, self.queue_seconds = now, output.start.queue_seconds
            self.cached_tokens = output.start.cached_tokens


class Wakeup:
    """Tells the one reader of a call's outputs that there may be more. That happens for each token, so it is lighter
    than an `asyncio.Event`, and remembers nothing: the reader looks for news before it waits."""

    __slots__ = ("_waiter", "callback", "idle")

    def __init__(self) -> None:
        self.callback: Callable[[], None] | None = None  # for a reader that is no task
        self.idle: Callable[[], None] | None = None  # is called instead while the reader is not listening
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        if self.callback:
            self.callback()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif self.idle:
            self.idle()

    def wait(self) -> asyncio.Future[None]:
        # `get_running_loop` makes a system call, so it is asked only once.
        loop = self._waiter.get_loop() if self._waiter else asyncio.get_running_loop()
        self._waiter = loop.create_future()
        return self._waiter


@dataclass(eq=False, slots=True)
class Stream:
    """The unfinished requests of one call. They stay in one lane, where they share their prompt."""

    unfinished: dict[str, Request]
    account: Account
    priority: int
    arrived: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # in the gateway's queue
    heard: float | None = None  # when its last output came
    model_hash: bytes | None = None  # of the lane that it began on
    renewed: bool = False  # the weights have changed under it
    long: bool = False  # it is for the prefill pool, until its next output
    divided: bool = False  # it has been in that pool for that reason, so it may change its numerics to leave
    legs: list[Leg] = field(default_factory=list)
    crashes: int = 0  # replicas that have died under it since its last output
    doubt: tuple[str, str] | None = None  # a replica that gave NaN, and for which request
    error: ApiError | None = None
    inbox: list[Output] = field(default_factory=list)  # the streams of one call share this and `news`
    news: Wakeup = field(default_factory=Wakeup)
    rids: dict[str, set[str]] = field(default_factory=dict)  # that a trainer may abort each request by
    _keys: dict[bytes, tuple[int, list[int]]] = field(default_factory=dict)

    @property
    def placements(self) -> int:
        return len(self.legs)

    @property
    def adapter(self) -> str:
        return next(iter(self.unfinished.values())).adapter

    @property
    def tokens(self) -> int:
        """That an empty cache would have to compute."""
        prompts = {id(request.prompt): len(request.prompt) for request in self.unfinished.values()}
        return sum(prompts.values()) + sum(len(request.output) for request in self.unfinished.values())

    @property
    def decodes(self) -> bool:
        """Whether it may go on after its first output."""
        first = next(iter(self.unfinished.values()))
        return not first.pooling and first.sampling.max_tokens not in (0, 1)

    def adopt(self, model_hash: bytes, prefilled_by: bytes) -> None:
        """For going on under other numerics, from the KV of the ones before."""
        self.unfinished = {name: replace(one, prefilled_by=prefilled_by) for name, one in self.unfinished.items()}
        self.model_hash, self._keys = model_hash, {}

    def keys(self, lane: LaneInfo) -> list[int]:
        """Of its first request's pages."""
        first = next(iter(self.unfinished.values()))
        length = len(first.prompt) + len(first.output)
        if self._keys.get(lane.model_hash, (None,))[0] != length:
            keys = page_keys(lane.model_hash, first, lane.page_size)
            self._keys[lane.model_hash] = length, list(map(short_key, keys))
        return self._keys[lane.model_hash][1]

    def wire_id(self, request_id: str, back: int = 0) -> str:
        """New for each placement, so that an output that was under way from an earlier one is not taken."""
        return f"{request_id}.{self.placements - back}"

    def to_send(self, pace: int | None) -> list[Request]:
        """A prompt's scores come with its first token, and are not needed twice."""
        requests = []
        for request in self.unfinished.values():
            sampling = replace(request.sampling, prompt_logprobs=None) if request.output else request.sampling
            before = self.wire_id(request.id, back=1) if self.renewed else ""
            requests.append(replace(request, id=self.wire_id(request.id), sampling=sampling, pace=pace, heir_of=before))
        return requests

    async def outputs(self) -> list[Output]:
        """Takes all that has come since the last call, once there is any."""
        while not self.inbox:
            if self.error:
                raise self.error
            await self.news.wait()
        outputs = self.inbox.copy()
        self.inbox.clear()
        return outputs
