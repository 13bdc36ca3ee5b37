"""Tries each new grammar in a process that can be lost, before any replica sees it."""

import asyncio
import contextlib
import hashlib
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict, defaultdict
from dataclasses import replace

from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import OutputProcessor
from shoal.models.config import ModelConfig

COMPILE_SECONDS = 5  # of processor time
_WORKERS = 2
_PATIENCE_SECONDS = 120
_CACHED_BYTES = 64 << 20
_LINE_BYTES = 64 << 20

GrammarVerdict = tuple[str, None] | tuple[None, str]  # the grammar to use, or why there is none


class GrammarValidator:
    def __init__(self, card: ModelConfig) -> None:
        self._card = card
        self._verdicts: OrderedDict[bytes, GrammarVerdict] = OrderedDict()
        self._bytes = 0
        self._trying: dict[bytes, asyncio.Task[GrammarVerdict]] = {}
        self._places = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_WORKERS))  # so tenants take turns
        self._workers = asyncio.LifoQueue[Process | None]()  # the second is started only if the first is busy
        for _ in range(_WORKERS):
            self._workers.put_nowait(None)

    async def validate(self, job: OutputProcessor, tenant: str = "") -> None:
        """Raises ApiError, or leaves in the requests the grammars to use."""
        fit = {grammar: await self._judge(grammar, tenant) for grammar in {r.grammar for r in job.requests()} - {""}}
        for choice in job.choices.values() if fit else ():
            choice.request = replace(choice.request, grammar=fit.get(choice.request.grammar, ""))

    async def close(self) -> None:
        for worker in filter(None, [await self._workers.get() for _ in range(_WORKERS)]):
            await _end(worker)

    async def _judge(self, grammar: str, tenant: str) -> str:
        key, places = hashlib.sha256(grammar.encode()).digest(), self._places[tenant]
        if key not in self._verdicts and key not in self._trying:
            await places.acquire()  # a call that is given up while it waits here leaves no work behind
            if key in self._verdicts or key in self._trying:
                places.release()
            else:
                self._trying[key] = asyncio.create_task(self._try(key, grammar))
                self._trying[key].add_done_callback(lambda _: places.release())
        if verdict := self._verdicts.get(key):
            self._verdicts.move_to_end(key)
        else:
            verdict = await asyncio.shield(self._trying[key])
        if verdict[0] is None:
            raise ApiError(f"the schema or grammar cannot be used: {verdict[1]}", code="invalid_grammar")
        return verdict[0]

    async def _try(self, key: bytes, grammar: str) -> GrammarVerdict:
        worker = await self._workers.get()
        try:
            if not worker or worker.returncode is not None:
                worker = await self._start()
            try:
                verdict = await _ask(worker, grammar)
            except ConnectionError:
                late = await worker.wait() == -signal.SIGPROF
                verdict = None, f"compiling it takes {f'over {COMPILE_SECONDS} seconds' if late else 'too much memory'}"
                if not late:  # something else may have ended it
                    return verdict
            except TimeoutError:
                await _end(worker)
                raise ApiError("the server is too busy to compile the grammar", 503) from None
            self._remember(key, verdict)
            return verdict
        finally:
            self._workers.put_nowait(worker)
            del self._trying[key]

    def _remember(self, key: bytes, verdict: GrammarVerdict) -> None:
        self._verdicts[key] = verdict
        self._bytes += _size(verdict)
        while self._bytes > _CACHED_BYTES:
            self._bytes -= _size(self._verdicts.popitem(last=False)[1])

    async def _start(self) -> Process:
        """It ends when its input does, and so with the gateway."""
        command = (sys.executable, "-P", "-m", "shoal.engine.sampling.grammar", str(COMPILE_SECONDS))
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_LINE_BYTES
        )
        try:
            tokenizer = await asyncio.to_thread(self._card.tokenizer.to_str)
            await _ask(worker, [tokenizer, self._card.vocab_size, sorted(self._card.eos_token_ids)])
        except OSError:
            await _end(worker)
            raise ApiError("the process that checks grammars could not be started", 503) from None
        return worker


async def _ask(worker: Process, question: object) -> GrammarVerdict:
    assert worker.stdin and worker.stdout
    async with asyncio.timeout(_PATIENCE_SECONDS):
        worker.stdin.write(json.dumps(question).encode() + b"\n")
        await worker.stdin.drain()
        if not (line := await worker.stdout.readline()).endswith(b"\n"):
            raise ConnectionError
    grammar, error = json.loads(line)
    return (grammar, None) if grammar else (None, error)


async def _end(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()


def _size(verdict: GrammarVerdict) -> int:
    return 256 + len(verdict[0] or verdict[1] or "")
