"""Plain streams and a /health poller, which note the longest that a gateway makes them wait.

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
    stream_wait_seconds: float = 0.0  # seconds between two events of a stream
    health_wait_seconds: float = 0.0
    health_cpu_seconds: float = (
        0.0  # the gateway's CPU seconds within one wait for /health, which a busy host does not raise
    )
    memory_bytes: int = 0  # the gateway's resident bytes
    unhealthy: bool = False  # some model had no replica that answered


class LatencyProbe:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def take_maxima(self) -> ProbeMaxima:
        """Returns the worst since the last call."""
        self._pipe.send(None)
        try:
            worst: ProbeMaxima = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("a plain stream or a call of /health failed") from None
        return worst


@contextlib.contextmanager
def run_latency_probe(
    url: str, headers: dict[str, str], model: str, streams: int, tokens: int, gateway: int
) -> Iterator[LatencyProbe]:
    """Each stream asks for that many tokens, again and again. `gateway` is a process id."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(
        target=_ProbeProcess(url, headers, model, tokens, gateway).main, args=(streams, theirs), daemon=True
    )
    process.start()
    theirs.close()
    try:
        yield LatencyProbe(ours)
    finally:
        process.kill()
        process.join()


class _ProbeProcess:
    def __init__(self, url: str, headers: dict[str, str], model: str, tokens: int, gateway: int) -> None:
        self._url = url
        self._headers = headers
        self._body = {"model": model, "prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        self._gateway = gateway
        self._worst = ProbeMaxima()

    def main(self, streams: int, pipe: Connection) -> None:
        asyncio.run(self._run(streams, pipe))

    async def _run(self, streams: int, pipe: Connection) -> None:
        async with aiohttp.ClientSession(self._url, timeout=aiohttp.ClientTimeout(), raise_for_status=True) as session:
            await asyncio.gather(
                self._answer(pipe), self._poll(session), *(self._stream(session) for _ in range(streams))
            )

    async def _answer(self, pipe: Connection) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if pipe.poll():
                pipe.recv()
                pipe.send(self._worst)
                self._worst = ProbeMaxima()

    async def _stream(self, session: aiohttp.ClientSession) -> None:
        while True:
            async with session.post("/v1/completions", json=self._body, headers=self._headers) as reply:
                heard = time.monotonic()
                async for _ in reply.content.iter_any():
                    now = time.monotonic()
                    self._worst.stream_wait_seconds = max(self._worst.stream_wait_seconds, now - heard)
                    heard = now

    async def _poll(self, session: aiohttp.ClientSession) -> None:
        """Each call has a new connection, as a load balancer's has."""
        gateway = psutil.Process(self._gateway)
        while True:
            began = time.monotonic()
            cpu = sum(gateway.cpu_times()[:2])
            async with session.get("/health", headers={"connection": "close"}, raise_for_status=False) as reply:
                await reply.read()
            worst = self._worst
            worst.unhealthy = worst.unhealthy or not reply.ok
            worst.health_wait_seconds = max(worst.health_wait_seconds, time.monotonic() - began)
            worst.health_cpu_seconds = max(worst.health_cpu_seconds, sum(gateway.cpu_times()[:2]) - cpu)
            worst.memory_bytes = max(worst.memory_bytes, gateway.memory_info().rss)
            await asyncio.sleep(_POLL_SECONDS)
