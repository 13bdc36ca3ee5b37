"""Compiles each new grammar in a separate process, before any replica sees it.

That process enforces the limits on time and memory, so a grammar that exceeds them costs only a disposable process.
"""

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

COMPILE_SECONDS = 5  # CPU time that one grammar may take
_NUM_WORKERS = 2
_REPLY_TIMEOUT_SECONDS = 120  # wall-clock time, which only an overloaded host exceeds
_MAX_CACHE_BYTES = 64 << 20
_MAX_LINE_BYTES = 64 << 20  # the longest reply from a worker

GrammarVerdict = tuple[str, None] | tuple[None, str]  # (the grammar to use, None) or (None, the error)


class GrammarValidator:
    """Validates one model's grammars in a small pool of worker processes, and caches the verdicts."""

    def __init__(self, model_config: ModelConfig) -> None:
        self._model_config = model_config
        self._verdicts: OrderedDict[bytes, GrammarVerdict] = OrderedDict()  # an LRU cache, by the grammar's hash
        self._cache_bytes = 0
        self._compilations: dict[bytes, asyncio.Task[GrammarVerdict]] = {}  # in progress, by the grammar's hash
        # Each tenant may queue only a few compilations for the workers, so that tenants take turns.
        self._tenant_slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_NUM_WORKERS))
        # None stands for a worker that has not been started. The second starts only if the first is busy.
        self._workers = asyncio.LifoQueue[Process | None]()
        for _ in range(_NUM_WORKERS):
            self._workers.put_nowait(None)

    async def validate(self, processor: OutputProcessor, tenant: str = "") -> None:
        """Replaces each request's grammar with its validated form. Raises ApiError if a grammar cannot be used."""
        grammars = {request.grammar for request in processor.requests()} - {""}
        if not grammars:
            return
        validated = {grammar: await self._validate_grammar(grammar, tenant) for grammar in grammars}
        for choice in processor.choices.values():
            choice.request = replace(choice.request, grammar=validated.get(choice.request.grammar, ""))

    async def close(self) -> None:
        """Waits for the compilations in progress, and kills the workers."""
        for worker in filter(None, [await self._workers.get() for _ in range(_NUM_WORKERS)]):
            await _kill_worker(worker)

    async def _validate_grammar(self, grammar: str, tenant: str) -> str:
        """Returns a grammar's validated form, from the cache or from a compilation that concurrent calls share."""
        key = hashlib.sha256(grammar.encode()).digest()
        slots = self._tenant_slots[tenant]
        if key not in self._verdicts and key not in self._compilations:
            await slots.acquire()  # a call that is cancelled while it waits here leaves no work behind
            if key in self._verdicts or key in self._compilations:
                slots.release()
            else:
                self._compilations[key] = asyncio.create_task(self._compile(key, grammar))
                self._compilations[key].add_done_callback(lambda _: slots.release())
        if verdict := self._verdicts.get(key):
            self._verdicts.move_to_end(key)
        else:
            verdict = await asyncio.shield(self._compilations[key])
        if verdict[0] is None:
            raise ApiError(f"the schema or grammar cannot be used: {verdict[1]}", code="invalid_grammar")
        return verdict[0]

    async def _compile(self, key: bytes, grammar: str) -> GrammarVerdict:
        """Compiles a grammar in the next free worker, and caches the verdict unless it may be wrong."""
        worker = await self._workers.get()
        try:
            if not worker or worker.returncode is not None:
                worker = await self._start_worker()
            try:
                verdict = await _call_worker(worker, grammar)
            except ConnectionError:
                if await worker.wait() != -signal.SIGPROF:  # not cached: something else may have killed the worker
                    return None, "compiling it takes too much memory"
                verdict = (None, f"compiling it takes over {COMPILE_SECONDS} seconds")
            except TimeoutError:
                await _kill_worker(worker)
                raise ApiError("the server is too busy to compile the grammar", 503) from None
            self._cache_verdict(key, verdict)
            return verdict
        finally:
            self._workers.put_nowait(worker)
            del self._compilations[key]

    def _cache_verdict(self, key: bytes, verdict: GrammarVerdict) -> None:
        self._verdicts[key] = verdict
        self._cache_bytes += _verdict_bytes(verdict)
        while self._cache_bytes > _MAX_CACHE_BYTES:
            _, oldest = self._verdicts.popitem(last=False)
            self._cache_bytes -= _verdict_bytes(oldest)

    async def _start_worker(self) -> Process:
        """Starts a worker and sends it the tokenizer. It exits when its input closes, and so with the gateway."""
        command = (sys.executable, "-P", "-m", "shoal.engine.sampling.grammar", str(COMPILE_SECONDS))
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_MAX_LINE_BYTES
        )
        try:
            tokenizer = await asyncio.to_thread(self._model_config.tokenizer.to_str)
            await _call_worker(
                worker, [tokenizer, self._model_config.vocab_size, sorted(self._model_config.eos_token_ids)]
            )
        except OSError:
            await _kill_worker(worker)
            raise ApiError("the process that checks grammars could not be started", 503) from None
        return worker


async def _call_worker(worker: Process, message: object) -> GrammarVerdict:
    """Sends a worker one line of JSON, and returns its verdict. Raises ConnectionError if the worker has died."""
    assert worker.stdin and worker.stdout
    async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
        worker.stdin.write(json.dumps(message).encode() + b"\n")
        await worker.stdin.drain()
        line = await worker.stdout.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError
    grammar, error = json.loads(line)
    return (grammar, None) if grammar else (None, error)


async def _kill_worker(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()


def _verdict_bytes(verdict: GrammarVerdict) -> int:
    """Estimates the bytes that a verdict takes in the cache."""
    return 256 + len(verdict[0] or verdict[1] or "")
