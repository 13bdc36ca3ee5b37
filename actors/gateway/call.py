"""One call, from its submission to its last output, whatever carries it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.metrics import CallMeter
from shoal.actors.gateway.stream import Stream, Wakeup
from shoal.actors.gateway.visit import Visit
from shoal.api.errors import ApiError
from shoal.api.job import Choice
from shoal.api.replies import Reply
from shoal.engine.request import Output


class Call:
    """Within `running`, its reader takes the choices that have news, for as long as any is `left`."""

    __slots__ = ("_account", "_inbox", "_meter", "_model", "_news", "_stream_of", "_streams", "_visit", "left", "reply")

    def __init__(self, fleet: Fleet, reply: Reply, visit: Visit) -> None:
        self.reply, self._model, self._account = reply, fleet.model(reply.job.model), fleet.accounts[visit.tenant or ""]
        self._meter = CallMeter(fleet.metrics, reply.job, self._account.name, visit.arrived)
        self._visit, self._streams, visit.job = visit, visit.streams, reply.job
        self._stream_of: dict[str, Stream] = {}
        self._inbox: list[Output] = []
        self._news = Wakeup()
        self.left = len(reply.job.choices)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Submits the call, and on the way out aborts what is left of it."""
        deadline = self._set_deadline()
        opened = False
        try:
            await self._vet()
            self._open()
            opened = True
            yield
        except ApiError as error:
            self._visit.error = error  # a stream has sent its status already
            raise
        finally:
            if deadline:
                deadline.cancel()
            if opened:
                self._meter.close()
            for stream in self._streams:
                self._model.dispatcher.abort(stream, list(stream.unfinished))

    @property
    def error(self) -> ApiError | None:
        """Why it has failed, if it has. The outputs that came before are still to be taken."""
        for stream in self._streams:
            if stream.error:
                return stream.error
        return None

    def on_news(self, callback: Callable[[], None] | None) -> None:
        """Has the callback called whenever there may be outputs or an error, for a reader that does not await."""
        self._news.callback = callback

    async def next_news(self) -> list[Choice]:
        """Waits until some choices have news, and returns them. A call that has failed raises its error."""
        while not (moved := self.advance()):
            if error := self.error:
                raise error
            await self._news.wait()
        return moved

    def advance(self) -> list[Choice]:
        """Takes all the outputs that have come, and returns the choices that have news. So a reader that falls behind
        gets fewer, larger lots."""
        moved = self.reply.job.feed(self._inbox)
        self._inbox.clear()
        for choice in moved:
            self._meter.observe(choice)
            if choice.finish_reason:
                self.left -= 1
                finished = choice.request.id
                self._model.dispatcher.abort(self._stream_of[finished], [finished])  # the engine knows no stop strings
        return moved

    async def progress(self) -> AsyncGenerator[list[Choice]]:
        """Runs the call, and yields the choices that have news. Closing it aborts what is left."""
        async with self.running():
            while self.left:
                yield await self.next_news()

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
        self._model.adapters.resolve(self.reply.job, self._visit.tenant)
        choices = self.reply.job.choices
        for requests in self.reply.parts():
            stream = self._model.dispatcher.open(requests, self._account)
            stream.inbox = self._inbox
            stream.news = self._news
            stream.rids = {request.id: choices[request.id].rids for request in requests}
            self._streams.append(stream)
            self._stream_of |= dict.fromkeys(stream.rids, stream)

    def _set_deadline(self) -> asyncio.TimerHandle | None:
        if not (seconds := self.reply.job.body.timeout):
            return None

        def expire() -> None:
            for stream in self._streams:
                self._model.dispatcher.fail(stream, self._late())

        return asyncio.get_running_loop().call_later(seconds, expire)
