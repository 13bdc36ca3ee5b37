"""One call, from its submission to its last output, whatever carries it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.routing.stream import OutputSignal, RequestStream
from shoal.actors.gateway.server.memory_budget import out_of_memory_error
from shoal.actors.gateway.server.resources import CallResources
from shoal.actors.gateway.telemetry.context import RequestContext
from shoal.actors.gateway.telemetry.metrics import CallMeter
from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import ChoiceState
from shoal.api.outputs.packed_logprobs import estimate_logprob_bytes
from shoal.api.outputs.replies import Reply, ServerSentEvents
from shoal.engine.request import TokenOutput

_OUTPUTS_AT_ONCE = 2048  # that are turned into text in one turn of the loop
_EVENTS_AT_ONCE = 8  # of the choices of one call, that are encoded in one go
_COUNT_EVERY = 256  # outputs, after which their memory is counted
_TOKEN_BYTES = 64  # of memory, for a token of a reply with its text
_OUTPUT_BYTES = 400  # for an output that has not been taken
_ALTERNATIVE_BYTES = 130  # and for each of its top logprobs


class InferenceCall:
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
        "is_truncated",
        "num_unfinished",
        "reply",
        "time_slicer",
    )

    def __init__(self, fleet: FleetView, reply: Reply, visit: RequestContext, resources: CallResources) -> None:
        self.reply, self._model, self._account = (
            reply,
            fleet.get_model(reply.output_processor.model_name),
            fleet.accounts[visit.tenant or ""],
        )
        self._meter = CallMeter(fleet.metrics, reply.output_processor, self._account.name, visit.arrival_time)
        self._visit, self._streams, visit.job = visit, visit.streams, reply.output_processor
        self._stream_of: dict[str, RequestStream] = {}
        self._inbox: list[TokenOutput] = []
        self._news = OutputSignal()
        self._resources = resources
        self.time_slicer = resources.time_slicer
        resources.timeout_seconds = reply.output_processor.body.timeout
        self._kept_bytes = resources.memory_reservation.size_bytes  # without the outputs in the inbox
        self._taken = 0  # outputs, since their memory was last counted
        self._failure: ApiError | None = None  # of the call as a whole, as against one of its streams
        self.is_truncated = False  # some events were left out, since the call had failed
        self.num_unfinished = len(reply.output_processor.choices)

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
            self._news.idle_callback = None
            if opened:
                self._meter.close()
            for stream in self._streams:
                self._model.router.abort(stream, list(stream.unfinished))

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

    def set_output_callback(self, callback: Callable[[], None] | None) -> None:
        """Has the callback called whenever there may be outputs or an error, for a reader that does not await."""
        self._news.callback = callback

    async def wait_for_outputs(self) -> list[ChoiceState]:
        """Waits until some choices have news, and returns them. A call that has failed raises its error."""
        while not (moved := self.process_outputs()):
            if error := self.error:
                raise error
            if not self._inbox:
                await self._news.wait()
            await self.time_slicer.wait_for_turn(urgent=len(self._inbox) <= _COUNT_EVERY)
        return moved

    def process_outputs(self) -> list[ChoiceState]:
        """Takes the outputs that have come, and returns the choices that have news. So a reader that falls behind
        gets fewer, larger lots."""
        inbox = self._inbox
        outputs = inbox if len(inbox) <= _OUTPUTS_AT_ONCE else inbox[:_OUTPUTS_AT_ONCE]
        self._taken += len(outputs)
        if self._taken >= _COUNT_EVERY:
            self._count_taken(outputs)
        moved = self.reply.output_processor.process_outputs(outputs)
        del inbox[:_OUTPUTS_AT_ONCE]
        if inbox:
            self._news.set()
        for choice in moved:
            self._meter.observe(choice)
            if choice.finish_reason:
                self.num_unfinished -= 1
                finished = choice.request.id
                self._model.router.abort(self._stream_of[finished], [finished])  # the engine knows no stop strings
        return moved

    def encode_events(self, moved: list[ChoiceState]) -> ServerSentEvents:
        """Returns the choices' news as server-sent events, which must be read before the next `advance`."""
        if len(moved) == 1:
            return self.reply.take_events(moved[0])
        if len(moved) > _EVENTS_AT_ONCE:
            return self._event_pieces(map(self.reply.take_events, moved))
        events = list(map(self.reply.take_events, moved))
        short = [one for one in events if isinstance(one, bytes)]
        return b"".join(short) if len(short) == len(events) else self._event_pieces(iter(events))

    def _event_pieces(self, events: Iterator[ServerSentEvents]) -> Iterator[bytes]:
        for one in events:
            yield from [one] if isinstance(one, bytes) else one
            if self._failure:
                self.is_truncated = True
                self._inbox.clear()
                return

    async def iter_updates(self) -> AsyncGenerator[list[ChoiceState]]:
        """Runs the call, and yields the choices that have news. Closing it aborts what is left."""
        async with self.running():
            while self.num_unfinished:
                yield await self.wait_for_outputs()
                if self._inbox:
                    await self.time_slicer.wait_for_turn()

    async def _vet(self) -> None:
        if any(request.grammar for request in self.reply.output_processor.requests()):
            self._account.check_quota()
            await self._resources.run_with_deadline(
                self._model.grammar_validator.validate(self.reply.output_processor, self._account.name)
            )

    def _open(self) -> None:
        self._model.lora_resolver.resolve(self.reply.output_processor, self._visit.tenant)
        choices = self.reply.output_processor.choices
        parts = self.reply.group_requests()
        for requests, stream in zip(parts, self._model.router.submit_parts(parts, self._account), strict=True):
            stream.pending_outputs = self._inbox
            stream.output_signal = self._news
            stream.abort_ids = {request.id: choices[request.id].rids for request in requests}
            self._streams.append(stream)
            self._stream_of |= dict.fromkeys(stream.abort_ids, stream)
        self._news.idle_callback = self._count_waiting

    def _set_deadline(self) -> asyncio.TimerHandle | None:
        seconds = self._resources.seconds_left
        if seconds is None:
            return None
        return asyncio.get_running_loop().call_later(seconds, lambda: self._fail(self._resources.deadline_error()))

    def _fail(self, error: ApiError) -> None:
        self._failure = error
        self._news.idle_callback = None
        for stream in self._streams:
            self._model.router.fail(stream, error)

    def _count_taken(self, outputs: list[TokenOutput]) -> None:
        """Counts the memory of the outputs that were taken, as if all were like the last."""
        last = outputs[-1]
        size = _TOKEN_BYTES + len(last.pooled)
        if last.logprob and self.reply.keeps_logprobs:
            size += (
                40
                + estimate_logprob_bytes(len(last.logprob.top_logprobs))
                + len(last.logprob.allowed_token_ids)
                + len(last.logprob.routed_experts)
            )
        self._kept_bytes += size * self._taken
        self._taken = 0
        self._hold(self._kept_bytes)

    def _count_waiting(self) -> None:
        """Counts the memory of the outputs that pile up while the reader is busy or its client is behind."""
        if self._inbox and len(self._inbox) % _COUNT_EVERY == 0:
            score = self._inbox[-1].logprob
            size = _OUTPUT_BYTES + (
                _ALTERNATIVE_BYTES * len(score.top_logprobs) + len(score.allowed_token_ids) if score else 0
            )
            self._hold(self._kept_bytes + size * len(self._inbox))

    def _hold(self, size: int) -> None:
        """Outputs cannot wait for memory. If there is none, the call fails, once the dispatcher has done with them."""
        share = self._resources.memory_reservation
        share.resize(size)
        if share.budget.should_evict(share) and not self._failure:
            self._failure = out_of_memory_error()
            asyncio.get_running_loop().call_soon(self._fail, self._failure)
