"""Runs one API call, over HTTP or gRPC, from its submission to the router until its last output."""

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

_MAX_OUTPUTS_PER_BATCH = 2048  # outputs that are detokenized in one iteration of the event loop
_MAX_EAGER_CHOICES = 8  # if more choices than this have updates, their events are encoded lazily
_ACCOUNTING_INTERVAL = 256  # outputs between two updates of the call's memory reservation
_ACCOUNTING_LOGPROBS = 8192  # the interval is shorter if its outputs would hold more logprobs than this

# Estimates of memory use.
_TOKEN_BYTES = 64  # a processed token, with its text
_LOGPROB_BYTES = 40  # the fixed part of a processed token's logprobs
_PENDING_OUTPUT_BYTES = 400  # an output that has not been processed
_PENDING_TOP_LOGPROB_BYTES = 130  # each top logprob of such an output


class InferenceCall:
    """Submits a call's requests to the router, and turns their outputs into updates of the call's choices.

    A reader enters `running`, and then takes updates for as long as `num_unfinished` is above zero. It either awaits
    `wait_for_outputs`, or sets a callback and calls `process_outputs`. `iter_updates` wraps the first way.
    """

    __slots__ = (
        "_account",
        "_accounting_interval",
        "_context",
        "_failure",
        "_meter",
        "_model",
        "_num_uncounted_outputs",
        "_output_signal",
        "_pending_outputs",
        "_resources",
        "_retained_bytes",
        "_stream_of",
        "_streams",
        "is_truncated",
        "num_unfinished",
        "reply",
        "time_slicer",
    )

    def __init__(self, fleet: FleetView, reply: Reply, context: RequestContext, resources: CallResources) -> None:
        processor = reply.output_processor
        self.reply = reply
        self.time_slicer = resources.time_slicer
        self.num_unfinished = len(processor.choices)
        self.is_truncated = False  # some events were dropped because the call had failed
        self._model = fleet.get_model(processor.model_name)
        self._account = fleet.accounts[context.tenant or ""]
        self._meter = CallMeter(fleet.metrics, processor, self._account.name, context.arrival_time)
        self._context = context
        self._resources = resources
        self._streams = context.streams  # shared, so that the log and the traces see the streams
        self._stream_of: dict[str, RequestStream] = {}  # by request id
        self._pending_outputs: list[TokenOutput] = []  # all the streams append to this list
        self._output_signal = OutputSignal()
        self._retained_bytes = resources.memory_reservation.size_bytes  # the call's memory, without pending outputs
        self._num_uncounted_outputs = 0  # processed outputs that `_retained_bytes` does not include yet
        outputs_per_interval = _ACCOUNTING_LOGPROBS // (1 + processor.max_alternatives)
        self._accounting_interval = max(1, min(_ACCOUNTING_INTERVAL, outputs_per_interval))
        self._failure: ApiError | None = None  # an error of the whole call, rather than of one stream
        context.output_processor = processor
        resources.timeout_seconds = processor.body.timeout

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Submits the call on entry, and aborts its unfinished requests on exit."""
        deadline_timer = self._start_deadline_timer()
        submitted = False
        try:
            await self._validate_grammars()
            self._submit()
            submitted = True
            yield
        except ApiError as error:
            self._context.error = error  # a streamed response has already sent status 200
            raise
        finally:
            if deadline_timer:
                deadline_timer.cancel()
            self._output_signal.idle_callback = None
            if submitted:
                self._meter.close()
            for stream in self._streams:
                self._model.router.abort(stream, list(stream.unfinished))

    @property
    def error(self) -> ApiError | None:
        """The error that ended the call. It is None until all earlier outputs have been processed."""
        if self._pending_outputs:
            return None
        if self._failure:
            return self._failure
        for stream in self._streams:
            if stream.error:
                return stream.error
        return None

    def set_output_callback(self, callback: Callable[[], None] | None) -> None:
        """Sets the function to call whenever there may be new outputs or an error, for a reader that does not await."""
        self._output_signal.callback = callback

    async def wait_for_outputs(self) -> list[ChoiceState]:
        """Waits until some choices have updates, and returns them. Raises the call's error if it has failed."""
        while True:
            if updated := self.process_outputs():
                return updated
            if error := self.error:
                raise error
            if not self._pending_outputs:
                await self._output_signal.wait()
            await self.time_slicer.wait_for_turn(urgent=len(self._pending_outputs) <= self._accounting_interval)

    def process_outputs(self) -> list[ChoiceState]:
        """Detokenizes the pending outputs, and returns the choices that they updated.

        A reader that falls behind therefore gets fewer, larger updates.
        """
        pending = self._pending_outputs
        outputs = pending if len(pending) <= _MAX_OUTPUTS_PER_BATCH else pending[:_MAX_OUTPUTS_PER_BATCH]
        self._num_uncounted_outputs += len(outputs)
        if self._num_uncounted_outputs >= self._accounting_interval:
            self._count_processed_memory(outputs)
        updated = self.reply.output_processor.process_outputs(outputs)
        del pending[:_MAX_OUTPUTS_PER_BATCH]
        if pending:
            # The batch did not take all the outputs, so the reader must come back for the rest.
            self._output_signal.set()
        for choice in updated:
            self._meter.observe(choice)
            if choice.finish_reason:
                self.num_unfinished -= 1
                request_id = choice.request.id
                # The engine does not see stop strings, so it may still be running the request.
                self._model.router.abort(self._stream_of[request_id], [request_id])
        return updated

    def encode_events(self, updated: list[ChoiceState]) -> ServerSentEvents:
        """Encodes the choices' updates as server-sent events.

        Short events are returned as bytes. Long ones are a lazy iterator, which must be consumed before the next
        `process_outputs`.
        """
        if len(updated) == 1:
            return self.reply.take_events(updated[0])
        if len(updated) > _MAX_EAGER_CHOICES:
            return self._iter_event_parts(map(self.reply.take_events, updated))
        events = list(map(self.reply.take_events, updated))
        short_events = [choice_events for choice_events in events if isinstance(choice_events, bytes)]
        return b"".join(short_events) if len(short_events) == len(events) else self._iter_event_parts(iter(events))

    def _iter_event_parts(self, all_events: Iterator[ServerSentEvents]) -> Iterator[bytes]:
        """Yields the bytes of each choice's events, and stops between two choices if the call has failed."""
        for events in all_events:
            if isinstance(events, bytes):
                yield events
            else:
                yield from events
            if self._failure:
                self.is_truncated = True
                self._pending_outputs.clear()
                return

    async def iter_updates(self) -> AsyncGenerator[list[ChoiceState]]:
        """Runs the call, and yields the choices that have updates. Closing the generator aborts the call."""
        async with self.running():
            while self.num_unfinished:
                yield await self.wait_for_outputs()
                if self._pending_outputs:
                    await self.time_slicer.wait_for_turn()

    async def _validate_grammars(self) -> None:
        """Checks that the call's grammars compile. A tenant that is over its quota is refused first."""
        processor = self.reply.output_processor
        if any(request.grammar for request in processor.requests()):
            self._account.check_quota()
            validation = self._model.grammar_validator.validate(processor, self._account.name)
            await self._resources.run_with_deadline(validation)

    def _submit(self) -> None:
        """Resolves adapter names, submits the requests to the router, and becomes the reader of their streams."""
        processor = self.reply.output_processor
        self._model.lora_resolver.resolve(processor, self._context.tenant)
        groups = self.reply.group_requests()
        streams = self._model.router.submit_groups(groups, self._account)
        for requests, stream in zip(groups, streams, strict=True):
            abort_ids = {request.id: processor.choices[request.id].rids for request in requests}
            stream.attach_reader(self._pending_outputs, self._output_signal, abort_ids)
            self._streams.append(stream)
            self._stream_of |= dict.fromkeys(abort_ids, stream)
        self._output_signal.idle_callback = self._count_pending_memory

    def _start_deadline_timer(self) -> asyncio.TimerHandle | None:
        """Starts the timer that fails the call at its deadline. Returns None if the call has no timeout."""
        seconds = self._resources.seconds_left
        if seconds is None:
            return None
        return asyncio.get_running_loop().call_later(seconds, lambda: self._fail(self._resources.deadline_error()))

    def _fail(self, error: ApiError) -> None:
        self._failure = error
        self._output_signal.idle_callback = None
        for stream in self._streams:
            self._model.router.fail(stream, error)

    def _count_processed_memory(self, outputs: list[TokenOutput]) -> None:
        """Adds the uncounted outputs to the call's memory, assuming that each is as large as the last of `outputs`."""
        last = outputs[-1]
        size_bytes = _TOKEN_BYTES + len(last.pooled)
        if last.logprob and self.reply.keeps_logprobs:
            size_bytes += (
                _LOGPROB_BYTES
                + estimate_logprob_bytes(len(last.logprob.top_logprobs) + len(last.logprob.token_id_logprobs))
                + len(last.logprob.allowed_token_ids)
                + len(last.logprob.routed_experts)
            )
        self._retained_bytes += size_bytes * self._num_uncounted_outputs
        self._num_uncounted_outputs = 0
        self._resize_reservation(self._retained_bytes)

    def _count_pending_memory(self) -> None:
        """Counts the memory of the outputs that pile up while the reader is busy or its client is slow."""
        pending = self._pending_outputs
        # This runs for each new output, but the reservation is resized only once in each interval.
        if pending and len(pending) % self._accounting_interval == 0:
            output_bytes = _PENDING_OUTPUT_BYTES
            if logprob := pending[-1].logprob:
                num_alternatives = len(logprob.top_logprobs) + len(logprob.token_id_logprobs)
                output_bytes += _PENDING_TOP_LOGPROB_BYTES * num_alternatives + len(logprob.allowed_token_ids)
            self._resize_reservation(self._retained_bytes + output_bytes * len(pending))

    def _resize_reservation(self, size_bytes: int) -> None:
        """Records the call's memory use, and fails the call if the gateway's memory budget chooses to evict it.

        Outputs arrive whether or not there is memory for them, so the call cannot wait for memory. The call fails on
        the event loop's next iteration, because the router may be in the middle of delivering its outputs.
        """
        reservation = self._resources.memory_reservation
        reservation.resize(size_bytes)
        if reservation.budget.should_evict(reservation) and not self._failure:
            self._failure = out_of_memory_error()
            asyncio.get_running_loop().call_soon(self._fail, self._failure)
