"""Measures one model's latency and load at a gateway, for the controller's autoscaler.

Time in which the model had no available engine, or was paused by a trainer, says nothing about load. It is left out of
every latency here. The latencies that Prometheus shows are measured by `CallMeter`, and include it.
"""

import time
from collections.abc import Mapping
from dataclasses import replace

from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol.control import ModelDemand
from shoal.engine.request import TokenOutput


class _LatencyTotals:
    """The sum and the number of the latencies measured since the last heartbeat."""

    __slots__ = ("count", "seconds")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.count = 0

    def pop(self) -> tuple[float, int]:
        """Returns the sum and the number, and resets both."""
        totals = (self.seconds, self.count)
        self.seconds = 0.0
        self.count = 0
        return totals


class DemandTracker:
    """Accumulates time to first token (TTFT) and time per output token (TPOT), and builds `ModelDemand`."""

    def __init__(self) -> None:
        self._ttft = {False: _LatencyTotals(), True: _LatencyTotals()}  # by `RequestStream.needs_prefill`
        self._tpot = _LatencyTotals()
        self._last_outage_time = time.monotonic()

    def record_not_serving(self) -> None:
        """Records that the model is paused or has no available engine at this moment."""
        self._last_outage_time = time.monotonic()

    def record_output(self, stream: RequestStream, output: TokenOutput, now: float) -> None:
        """Measures the latency of an output that is about to be delivered. This runs for every token."""
        previous_time = stream.last_output_time
        if previous_time is None:
            ttft = self._ttft[stream.needs_prefill]
            ttft.seconds += self.wait_seconds(stream, now)
            ttft.count += 1
        elif self._last_outage_time < previous_time < now and not output.prefill:
            tpot = self._tpot
            tpot.seconds += now - previous_time
            tpot.count += 1

    def wait_seconds(self, stream: RequestStream, now: float) -> float:
        """Returns the time since the stream arrived or the last outage ended, whichever was later."""
        return now - max(stream.arrival_time, self._last_outage_time)

    def collect(
        self,
        waiting: list[RequestStream],
        pending_tokens: Mapping[RequestStream, int],
        num_dispatched_streams: int,
        num_sequences: int,
        is_serving: bool,
    ) -> ModelDemand:
        """Returns the model's demand, and resets the latency totals.

        `waiting` are the streams at the gateway. `pending_tokens` has the uncached tokens of each dispatched stream
        that has had no output from its engine yet. `is_serving` is False during an outage.
        """
        backlog = {**pending_tokens, **{stream: stream.num_tokens for stream in waiting}}
        return replace(
            self._collect_pool(backlog, is_serving, is_prefill=False),
            num_calls=len(waiting) + num_dispatched_streams,
            num_sequences=num_sequences,
            num_queued_sequences=sum(len(stream.unfinished) for stream in waiting),
            tpot=self._tpot.pop(),
            prefill=self._collect_pool(backlog, is_serving, is_prefill=True),
        )

    def _collect_pool(self, backlog: Mapping[RequestStream, int], is_serving: bool, is_prefill: bool) -> ModelDemand:
        """Returns one pool's share of the backlog, which maps streams to the tokens that they need computed."""
        now = time.monotonic()
        pool_backlog = {stream: tokens for stream, tokens in backlog.items() if stream.needs_prefill == is_prefill}
        waits = [self.wait_seconds(stream, now) for stream in pool_backlog if stream.last_output_time is None]
        return ModelDemand(
            num_calls=len(pool_backlog),
            num_sequences=sum(len(stream.unfinished) for stream in pool_backlog),
            num_queued_tokens=sum(pool_backlog.values()),
            longest_wait_seconds=max(waits, default=0.0) if is_serving else 0.0,
            num_awaiting_first_token=len(waits),
            ttft=self._ttft[is_prefill].pop(),
        )
