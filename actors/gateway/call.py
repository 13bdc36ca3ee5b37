"""One call, from its submission to its last output, whatever carries it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

from shoal.actors.gateway.budget import out_of_memory
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.metrics import CallMeter
from shoal.actors.gateway.resources import CallResources
from shoal.actors.gateway.stream import Stream, Wakeup
from shoal.actors.gateway.visit import Visit
from shoal.api.errors import ApiError
from shoal.api.job import Choice
from shoal.api.replies import Events, Reply
from shoal.api.scores import score_bytes
from shoal.engine.request import Output

_OUTPUTS_AT_ONCE = 2048  # that are turned into text in one turn of the loop
_EVENTS_AT_ONCE = 8  # of the choices of one call, that are encoded in one go
_COUNT_EVERY = 256  # outputs, after which their memory is counted
_TOKEN_BYTES = 64  # of memory, for a token of a reply with its text
_OUTPUT_BYTES = 400  # for an output that has not been taken
_ALTERNATIVE_BYTES = 130  # and for each of its top logprobs


class Call:
    """Within `running`, its reader takes the choices that have news, for as long as any is `left`."""

    __slots__ = (
        "_account",
        "_failure",
        "_inbox",
        "_kept_bytes",
        "_meter",
        "_model",
        "_news",
        "_resources",
        "_stream_of",
        "_streams",
        "_taken",
        "_visit",
        "cut_short",
        "left",
        "reply",
        "turns",
    )

    def __init__(self, fleet: Fleet, reply: Reply, visit: Visit, resources: CallResources) -> None:
        self.reply, self._model, self._account = reply, fleet.model(reply.job.model), fleet.accounts[visit.tenant or ""]
        self._meter = CallMeter(fleet.metrics, reply.job, self._account.name, visit.arrived)
        self._visit, self._streams, visit.job = visit, visit.streams, reply.job
        self._stream_of: dict[str, Stream] = {}
        self._inbox: list[Output] = []
        self._news = Wakeup()
        self._resources = resources
        self.turns = resources.turns
        resources.timeout = reply.job.body.timeout
        self._kept_bytes = resources.memory.size  # without the outputs in the inbox
        self._taken = 0  # outputs, since their memory was last counted
        self._failure: ApiError | None = None  # of the call as a whole, as against one of its streams
        self.cut_short = False  # some events were left out, since the call had failed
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
            self._news.idle = None
            if opened:
                self._meter.close()
            for stream in self._streams:
                self._model.dispatcher.abort(stream, list(stream.unfinished))

    @property
    def error(self) -> ApiError | None:
        """Why it has failed, if it has and the outputs that came before have been taken."""
        if self._inbox:
            return None
        if self._failure:
            return self._failure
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
            if not self._inbox:
                await self._news.wait()
            await self.turns.take(urgent=len(self._inbox) <= _COUNT_EVERY)
        return moved

    def advance(self) -> list[Choice]:
        """Takes the outputs that have come, and returns the choices that have news. So a reader that falls behind
        gets fewer, larger lots."""
        inbox = self._inbox
        outputs = inbox if len(inbox) <= _OUTPUTS_AT_ONCE else inbox[:_OUTPUTS_AT_ONCE]
        self._taken += len(outputs)
        if self._taken >= _COUNT_EVERY:
            self._count_taken(outputs)
        moved = self.reply.job.feed(outputs)
        del inbox[:_OUTPUTS_AT_ONCE]
        if inbox:
            self._news.set()
        for choice in moved:
            self._meter.observe(choice)
            if choice.finish_reason:
                self.left -= 1
                finished = choice.request.id
                self._model.dispatcher.abort(self._stream_of[finished], [finished])  # the engine knows no stop strings
        return moved

    def events(self, moved: list[Choice]) -> Events:
        """Returns the choices' news as server-sent events, which must be read before the next `advance`."""
        if len(moved) == 1:
            return self.reply.events(moved[0])
        if len(moved) > _EVENTS_AT_ONCE:
            return self._event_pieces(map(self.reply.events, moved))
        events = list(map(self.reply.events, moved))
        short = [one for one in events if isinstance(one, bytes)]
        return b"".join(short) if len(short) == len(events) else self._event_pieces(iter(events))

    def _event_pieces(self, events: Iterator[Events]) -> Iterator[bytes]:
        for one in events:
            yield from [one] if isinstance(one, bytes) else one
            if self._failure:
                self.cut_short = True
                self._inbox.clear()
                return

    async def progress(self) -> AsyncGenerator[list[Choice]]:
        """Runs the call, and yields the choices that have news. Closing it aborts what is left."""
        async with self.running():
            while self.left:
                yield await self.next_news()
                if self._inbox:
                    await self.turns.take()

    async def _vet(self) -> None:
        if any(request.grammar for request in self.reply.job.requests()):
            self._account.check()
            await self._resources.in_time(self._model.vetter.vet(self.reply.job, self._account.name))

    def _open(self) -> None:
        self._model.adapters.resolve(self.reply.job, self._visit.tenant)
        choices = self.reply.job.choices
        parts = self.reply.parts()
        for requests, stream in zip(parts, self._model.dispatcher.open_parts(parts, self._account), strict=True):
            stream.inbox = self._inbox
            stream.news = self._news
            stream.rids = {request.id: choices[request.id].rids for request in requests}
            self._streams.append(stream)
            self._stream_of |= dict.fromkeys(stream.rids, stream)
        self._news.idle = self._count_waiting

    def _set_deadline(self) -> asyncio.TimerHandle | None:
        seconds = self._resources.seconds_left
        if seconds is None:
            return None
        return asyncio.get_running_loop().call_later(seconds, lambda: self._fail(self._resources.late()))

    def _fail(self, error: ApiError) -> None:
        self._failure = error
        self._news.idle = None
        for stream in self._streams:
            self._model.dispatcher.fail(stream, error)

    def _count_taken(self, outputs: list[Output]) -> None:
        """Counts the memory of the outputs that were taken, as if all were like the last."""
        last = outputs[-1]
        size = _TOKEN_BYTES + len(last.vector)
        if last.score and self.reply.keeps_scores:
            size += 40 + score_bytes(len(last.score.top)) + len(last.score.allowed) + len(last.score.experts)
        self._kept_bytes += size * self._taken
        self._taken = 0
        self._hold(self._kept_bytes)

    def _count_waiting(self) -> None:
        """Counts the memory of the outputs that pile up while the reader is busy or its client is behind."""
        if self._inbox and len(self._inbox) % _COUNT_EVERY == 0:
            score = self._inbox[-1].score
            size = _OUTPUT_BYTES + (_ALTERNATIVE_BYTES * len(score.top) + len(score.allowed) if score else 0)
            self._hold(self._kept_bytes + size * len(self._inbox))

    def _hold(self, size: int) -> None:
        """Outputs cannot wait for memory. If there is none, the call fails, once the dispatcher has done with them."""
        share = self._resources.memory
        share.resize(size)
        if share.budget.must_yield(share) and not self._failure:
            self._failure = out_of_memory()
            asyncio.get_running_loop().call_soon(self._fail, self._failure)
