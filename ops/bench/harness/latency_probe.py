"""Runs plain streams and a /health poller, and records the longest that a gateway makes them wait.

They run in a process of their own, so that the work of sending a heavy load does not delay them.
"""

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import aiohttp
import psutil

_POLL_SECONDS = 0.02


@dataclass
class ProbeMaxima:
    """The worst values that the probe saw during one interval."""

    stream_wait_seconds: float = 0.0  # seconds between two events of a stream
    health_wait_seconds: float = 0.0
    # The gateway's CPU seconds within one wait for /health, which a busy host does not raise.
    health_cpu_seconds: float = 0.0
    memory_bytes: int = 0  # the gateway's resident bytes
    unhealthy: bool = False  # some model had no replica that answered


class LatencyProbe:
    """The benchmark's handle on the probe's process."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def take_maxima(self) -> ProbeMaxima:
        """Returns the worst values since the last call, and starts a new interval."""
        self._pipe.send(None)
        try:
            maxima: ProbeMaxima = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("a plain stream or a call of /health failed") from None
        return maxima


@contextlib.contextmanager
def run_latency_probe(
    url: str, headers: dict[str, str], model: str, streams: int, tokens: int, gateway: int
) -> Iterator[LatencyProbe]:
    """Runs the probe in its own process during the block.

    Each stream asks for `tokens` tokens, again and again. `gateway` is the gateway's process id.
    """
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=_ProbeProcess(url, headers, model, tokens, gateway).main, args=(streams, child_pipe), daemon=True
    )
    process.start()
    child_pipe.close()
    try:
        yield LatencyProbe(parent_pipe)
    finally:
        process.kill()
        process.join()


class _ProbeProcess:
    """The probe's process, which runs plain streams, polls /health and keeps the maxima."""

    def __init__(self, url: str, headers: dict[str, str], model: str, tokens: int, gateway: int) -> None:
        self._url = url
        self._headers = headers
        self._body = {"model": model, "prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        self._gateway = gateway
        self._maxima = ProbeMaxima()

    def main(self, streams: int, pipe: Connection) -> None:
        asyncio.run(self._run(streams, pipe))

    async def _run(self, streams: int, pipe: Connection) -> None:
        async with aiohttp.ClientSession(self._url, timeout=aiohttp.ClientTimeout(), raise_for_status=True) as session:
            await asyncio.gather(
                self._report_maxima(pipe), self._poll_health(session), *(self._stream(session) for _ in range(streams))
            )

    async def _report_maxima(self, pipe: Connection) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if pipe.poll():
                pipe.recv()
                pipe.send(self._maxima)
                self._maxima = ProbeMaxima()

    async def _stream(self, session: aiohttp.ClientSession) -> None:
        while True:
            async with session.post("/v1/completions", json=self._body, headers=self._headers) as reply:
                last_event_time = time.monotonic()
                async for _ in reply.content.iter_any():
                    now = time.monotonic()
                    self._maxima.stream_wait_seconds = max(self._maxima.stream_wait_seconds, now - last_event_time)
                    last_event_time = now

    async def _poll_health(self, session: aiohttp.ClientSession) -> None:
        """Times /health and samples the gateway's memory. Each call opens a connection, as a load balancer's does."""
        gateway = psutil.Process(self._gateway)
        while True:
            began = time.monotonic()
            cpu = sum(gateway.cpu_times()[:2])
            async with session.get("/health", headers={"connection": "close"}, raise_for_status=False) as reply:
                await reply.read()
            maxima = self._maxima
            maxima.unhealthy = maxima.unhealthy or not reply.ok
            maxima.health_wait_seconds = max(maxima.health_wait_seconds, time.monotonic() - began)
            maxima.health_cpu_seconds = max(maxima.health_cpu_seconds, sum(gateway.cpu_times()[:2]) - cpu)
            maxima.memory_bytes = max(maxima.memory_bytes, gateway.memory_info().rss)
            await asyncio.sleep(_POLL_SECONDS)
