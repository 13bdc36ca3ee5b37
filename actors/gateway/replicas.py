"""A gateway's links to one model's replicas."""

import asyncio
import contextlib

from shoal.actors import link, wire
from shoal.actors.gateway.disaggregation import pass_on
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.handover import hand_over
from shoal.actors.gateway.lane import Lane
from shoal.actors.messages import Report


class Replicas:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._listed: dict[str, Report] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}

    def update(self, listed: dict[str, Report], expelled: tuple[str, ...]) -> None:
        """A replica that is merely not listed keeps its link: the controller may have just restarted."""
        self._listed = listed
        for name in listed.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(self._follow(name))
        for lane in self._dispatcher.lanes:
            if lane.replica in expelled:
                lane.link.cut()

    async def _follow(self, name: str) -> None:
        """Keeps links to the replica for as long as it is listed."""
        try:
            while report := self._listed.get(name):
                with contextlib.suppress(OSError), contextlib.ExitStack() as links:
                    lanes = []
                    for number, info in enumerate(report.lanes):
                        peer = links.enter_context(await link.connect(info.address, wire.ToGateway))
                        lanes.append(Lane(report, number, peer))
                        first = await lanes[-1].link.receive(link.PATIENCE_SECONDS)  # with all that it has cached
                        assert isinstance(first, wire.News)
                        lanes[-1].learn(first)
                    await self._use(lanes)
                await asyncio.sleep(1)
        finally:
            del self._followers[name]

    async def _use(self, lanes: list[Lane]) -> None:
        """Until the first link ends, since a replica's lanes live and die together; or until it has left."""
        leaving = asyncio.Event()

        async def leave() -> None:
            await leaving.wait()
            await hand_over(self._dispatcher, lanes)

        self._dispatcher.add_lanes(lanes)
        tasks = [asyncio.create_task(work) for work in (leave(), *(self._read(lane, lanes, leaving) for lane in lanes))]
        tasks += [asyncio.create_task(pass_on(self._dispatcher, lane)) for lane in lanes if lane.prefills]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._dispatcher.remove_lanes(lanes)

    async def _read(self, lane: Lane, fellows: list[Lane], leaving: asyncio.Event) -> None:
        async for message in lane.link:
            lane.silent_ticks = 0
            if isinstance(message, wire.News):
                self._dispatcher.receive(lane, message)
            elif isinstance(message, wire.Prepared):
                lane.prepared(message.ticket, message)
            elif isinstance(message, wire.Fetched):
                self._dispatcher.meter.transferred(message.size)
            else:
                for fellow in fellows:
                    fellow.leaving = True
                self._dispatcher.review_lanes()
                leaving.set()
