"""One call, from its submission to its last output, whatever carries it."""

import asyncio
from collections.abc import AsyncGenerator

from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.metrics import CallMeter
from shoal.actors.gateway.stream import Stream, collect
from shoal.actors.gateway.visit import Visit
from shoal.api.errors import ApiError
from shoal.api.job import Choice
from shoal.api.replies import Reply


class Call:
    def __init__(self, fleet: Fleet, reply: Reply, visit: Visit) -> None:
        self.reply, self._model, self._account = reply, fleet.model(reply.job.model), fleet.accounts[visit.tenant or ""]
        self._meter = CallMeter(fleet.metrics, reply.job, self._account.name, visit.arrived)
        self._visit, self._streams, visit.job = visit, visit.streams, reply.job
        self._stream_of: dict[str, Stream] = {}
        self.left = len(reply.job.choices)

    async def progress(self) -> AsyncGenerator[list[Choice]]:
        """The choices that have news. Closing it aborts what is left."""
        job, dispatcher = self.reply.job, self._model.dispatcher
        deadline, opened = self._set_deadline(), False
        try:
            await self._vet()
            self._open()
            opened = True
            while self.left:
                moved = job.feed(await collect(self._streams))
                self._meter.observe(moved)
                for finished in (choice.request.id for choice in moved if choice.finish_reason):
                    self.left -= 1
                    dispatcher.abort(self._stream_of[finished], [finished])  # the engine knows no stop strings
                if moved:
                    yield moved
        except ApiError as error:
            self._visit.error = error  # a stream has sent its status already
            raise
        finally:
            if deadline:
                deadline.cancel()
            if opened:
                self._meter.close()
            for stream in self._streams:
                dispatcher.abort(stream, list(stream.unfinished))

    async def _vet(self) -> None:
        if any(request.grammar for request in self.reply.job.requests()):
            self._account.check()
            try:
                async with asyncio.timeout(self.reply.job.body.timeout):
                    await self._model.vetter.vet(self.reply.job, self._account.name)
            except TimeoutError:
                raise self._late() from None

    def _late(self) -> ApiError:
        message = f"the call did not finish within its timeout of {self.reply.job.body.timeout:g} s"
        return ApiError(message, 504, code="deadline_exceeded")

    def _open(self) -> None:
        self._model.adapters.resolve(self.reply.job)
        news, choices = asyncio.Event(), self.reply.job.choices
        for requests in self.reply.parts():
            self._streams.append(stream := self._model.dispatcher.open(requests, self._account))
            stream.news, stream.rids = news, {request.id: choices[request.id].rids for request in requests}
            self._stream_of |= dict.fromkeys(stream.rids, stream)

    def _set_deadline(self) -> asyncio.TimerHandle | None:
        if not (seconds := self.reply.job.body.timeout):
            return None

        def expire() -> None:
            for stream in self._streams:
                self._model.dispatcher.fail(stream, self._late())

        return asyncio.get_running_loop().call_later(seconds, expire)
