"""Placing a model's requests on its replicas, and moving them when a replica goes.

A request is its prompt, its seed and its tokens so far, all of which are kept here. Sent to another
replica, it goes on with the very tokens that it would have had.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace

from shoal.actors import link
from shoal.actors.messages import Report
from shoal.actors.policies.routing import Candidate, choose_replica
from shoal.api.errors import ApiError
from shoal.engine.request import Output, Request

WAIT_FOR_REPLICA_SECONDS = 300
MAX_CRASHES = 3  # replicas that may die under a call, with no token between, before it is blamed


@dataclass(eq=False)
class Stream:
    """The unfinished requests of one call. They stay in one lane, where they share their prompt."""

    unfinished: dict[str, Request]
    lane: "_Lane | None" = None
    numerics: str | None = None  # of the replica that it began on
    crashes: int = 0
    error: ApiError | None = None
    inbox: list[Output] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)

    async def outputs(self) -> list[Output]:
        """All that has come since the last call, so a reader that falls behind gets fewer, larger lots."""
        while not self.inbox:
            if self.error:
                raise self.error
            self.news.clear()
            await self.news.wait()
        outputs, self.inbox = self.inbox, []
        return outputs

    def fail(self, error: ApiError) -> None:
        self.error = error
        self.news.set()


@dataclass(eq=False)
class _Lane:
    """One scheduler of a replica. There is just one, unless attention is data-parallel."""

    link: link.Link[link.ToGateway, link.ToReplica]
    numerics: str | None
    streams: dict[str, Stream] = field(default_factory=dict)  # by request id


class Dispatcher:
    def __init__(self, max_unfinished: int) -> None:
        self._max_unfinished = max_unfinished
        self._replicas: dict[str, list[_Lane]] = {}
        self._listed: dict[str, Report] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._unplaced: dict[Stream, asyncio.TimerHandle] = {}

    @property
    def ready(self) -> bool:
        return bool(self._replicas)

    @property
    def held(self) -> int:
        """Requests that wait here for a replica."""
        return sum(len(stream.unfinished) for stream in self._unplaced)

    def open(self, requests: list[Request]) -> Stream:
        limit = self._max_unfinished
        if len(requests) > limit:
            raise ApiError(f"the call has {len(requests)} choices, and the server queues at most {limit}")
        placed = sum(len(lane.streams) for lanes in self._replicas.values() for lane in lanes)
        if len(requests) + self.held + placed > limit:
            raise ApiError(f"the queue is full ({limit} requests); try again shortly", 429, code="queue_full")
        stream = Stream({request.id: request for request in requests})
        self._place(stream)
        return stream

    def abort(self, stream: Stream, ids: list[str]) -> None:
        ids = [request_id for request_id in ids if stream.unfinished.pop(request_id, None)]
        if stream.lane and ids:
            for request_id in ids:
                del stream.lane.streams[request_id]
            stream.lane.link.send(link.Abort(ids))
        if not stream.unfinished and stream in self._unplaced:
            self._unplaced.pop(stream).cancel()

    def update(self, listed: dict[str, Report], expelled: tuple[str, ...]) -> None:
        """A replica that is merely not listed keeps its link: the controller may have just restarted."""
        self._listed = listed
        for name in listed.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(self._follow(name))
        for name in self._replicas.keys() & expelled:
            self._replicas[name][0].link.cut()

    async def _follow(self, name: str) -> None:
        """Keeps links to the replica for as long as it is listed."""
        try:
            while report := self._listed.get(name):
                with contextlib.suppress(OSError), contextlib.ExitStack() as links:
                    lanes = []
                    for address in report.addresses:
                        lanes.append(_Lane(await link.connect(address), report.numerics))
                        links.callback(lanes[-1].link.cut)
                    await self._use(name, lanes)
                await asyncio.sleep(1)
        finally:
            del self._followers[name]

    async def _use(self, name: str, lanes: list[_Lane]) -> None:
        """Until the first link ends: a replica's lanes live and die together."""
        self._replicas[name] = lanes
        for stream in list(self._unplaced):
            self._unplaced.pop(stream).cancel()
            self._place(stream)
        readers, crashed = [asyncio.create_task(self._read(lane)) for lane in lanes], True
        try:
            ended, _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
            crashed = not any(reader.result() for reader in ended)
        finally:
            del self._replicas[name]
            for reader in readers:
                reader.cancel()
            for stream in dict.fromkeys(stream for lane in lanes for stream in lane.streams.values()):
                stream.lane = None
                stream.crashes += crashed
                if stream.crashes < MAX_CRASHES:
                    self._place(stream)
                else:
                    stream.fail(ApiError(f"{MAX_CRASHES} replicas in a row died while holding this request", 500))

    async def _read(self, lane: _Lane) -> bool:
        """Whether the link ended in good order."""
        async for message in lane.link:
            if isinstance(message, link.Leaving):
                return True
            self._receive(lane, message.outputs)
        return False

    def _receive(self, lane: _Lane, outputs: list[Output]) -> None:
        for output in outputs:
            stream = lane.streams.get(output.id)
            if stream is None:  # aborted since
                continue
            if output.finish:
                del lane.streams[output.id], stream.unfinished[output.id]
            elif output.token is not None:
                stream.unfinished[output.id].output.append(output.token)
            stream.crashes = 0
            stream.inbox.append(output)
            stream.news.set()

    def _place(self, stream: Stream) -> None:
        if not self._replicas:
            late = ApiError(f"no replica became ready within {WAIT_FOR_REPLICA_SECONDS} seconds", 503)
            self._unplaced[stream] = asyncio.get_running_loop().call_later(WAIT_FOR_REPLICA_SECONDS, stream.fail, late)
            return
        lanes = {f"{name}/{i}": lane for name, own in self._replicas.items() for i, lane in enumerate(own)}
        candidates = (Candidate(name, len(lane.streams), lane.numerics) for name, lane in lanes.items())
        stream.lane = lane = lanes[choose_replica(candidates, stream.numerics)]
        stream.numerics = stream.numerics or lane.numerics
        lane.streams |= dict.fromkeys(stream.unfinished, stream)
        lane.link.send(link.Submit.of([_to_resume(request) for request in stream.unfinished.values()]))


def _to_resume(request: Request) -> Request:
    """The prompt's scores came with the first token, and are not needed twice."""
    return replace(request, sampling=replace(request.sampling, prompt_logprobs=None)) if request.output else request
