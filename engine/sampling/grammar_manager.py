"""Constrained decoding: works out, after each token, which tokens a sequence's grammar allows next.

A mask usually takes microseconds, and is made on the engine's thread. Other threads do the compiling, the catching up
with a resumed output, and the masks of a grammar that averages over a millisecond. Only that sequence waits meanwhile.
"""

import contextlib
import copy
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.engine.request import Request
from shoal.models.config import ModelConfig

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from shoal.engine.sampling.grammar import GrammarCompiler

MAX_CACHED_GRAMMARS = 128
_MAX_CACHED_COMPILE_SECONDS = 5.0  # the cached grammars' total time to compile, which stands in for their memory
_MASK_ALLOWANCE_SECONDS = 0.001  # the time that a mask may take
_MAX_DEBT_SECONDS = 0.03  # how far past that allowance a grammar may get before it counts as slow


@dataclass
class _CompiledGrammar:
    """A cached grammar, which all its sequences share."""

    matcher: "LLMatcher"  # stays at the grammar's start; each sequence advances a copy
    seconds: float  # the processor time that compiling took
    debt: float = 0.0  # the seconds by which its recent masks have exceeded their allowance


class GrammarState:
    """One sequence's position in its grammar.

    Only one thread works on it at a time: the engine's thread leaves it alone while `is_busy` is set.
    """

    def __init__(self, manager: "GrammarManager") -> None:
        self.bitmask = b""  # a bit for each token of the vocabulary, set if the token may come next
        self.error: str | None = None
        self.is_busy = False
        self.is_closed = False
        self._manager = manager

    @property
    def is_slow(self) -> bool:
        """Returns whether the grammar's masks take so long that they are made on another thread."""
        return not self.error and self._compiled.debt >= _MAX_DEBT_SECONDS

    def start(self, compiled: _CompiledGrammar, output: list[int]) -> None:
        """Begins at the grammar's start, and consumes the output that a resumed request already has."""
        self._compiled = compiled
        self._matcher = compiled.matcher.deep_copy()
        self._consume(output)

    def accept_token(self, token: int) -> None:
        """Consumes a sampled token and computes the next mask, in the background if the grammar is slow."""
        if self.is_slow:
            self._manager.run_in_background(self, lambda: self._consume([token]), compiling=False)
        else:
            self._consume([token])

    def fork_with_token(self, token: int) -> "GrammarState | None":
        """Returns a copy that has consumed the token, or None if the token is not allowed or the grammar is slow."""
        if self.error or self.is_slow or not self.bitmask[token // 8] >> token % 8 & 1:
            return None
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        fork._consume([token])
        return None if fork.error else fork

    def _consume(self, tokens: list[int]) -> None:
        from shoal.engine.sampling.grammar import matcher_error_message

        start_time = time.thread_time()
        compiled = self._compiled
        if tokens:
            self._matcher.consume_tokens(tokens)
        self.bitmask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.error = f"the grammar could not be followed: {matcher_error_message(self._matcher)}"
        if len(tokens) <= 1:
            debt = compiled.debt + time.thread_time() - start_time - _MASK_ALLOWANCE_SECONDS
            compiled.debt = min(max(0, debt), 10 * _MAX_DEBT_SECONDS)


class GrammarManager:
    """Compiles and caches an engine's grammars, and runs their slow work on background threads.

    `wake` is called from another thread when a state stops being busy. Without `wake`, all the work is synchronous.
    """

    def __init__(self, model_config: ModelConfig, wake: Callable[[], object] | None) -> None:
        self._model_config = model_config
        self._wake = wake
        self._cache: OrderedDict[str, _CompiledGrammar] = OrderedDict()
        self._lock = threading.Lock()
        self._compiler_lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._compiling = ThreadPoolExecutor(2, "grammar", _lower_priority)
        self._masking = ThreadPoolExecutor(1, "mask", _lower_priority)
        if wake:  # building the compiler holds the GIL, so it is done before any request runs
            with contextlib.suppress(ValueError):
                self._get_compiler()

    def create_state(self, request: Request) -> GrammarState:
        """Returns the state for a new request. It is busy at first, unless its grammar is cached and quick."""
        state = GrammarState(self)
        cached = self._get_cached(request.grammar)
        if cached and not request.output and cached.seconds + cached.debt < _MAX_DEBT_SECONDS:
            state.start(cached, [])
        else:
            self.run_in_background(
                state, lambda: state.start(self._compile(request.grammar), request.output), compiling=not cached
            )
        return state

    def run_in_background(self, state: GrammarState, work: Callable[[], None], compiling: bool) -> None:
        """Runs `work` with the state marked busy. A ValueError from it becomes the state's error."""

        def run() -> None:
            try:
                if not state.is_closed:
                    work()
            except ValueError as error:
                state.error = f"the grammar cannot be used: {error}"
            finally:
                state.is_busy = False
                if self._wake:
                    self._wake()

        state.is_busy = True
        if not self._wake:
            run()
        elif compiling:
            self._compiling.submit(run)
        else:
            self._masking.submit(run)

    def _get_compiler(self) -> "GrammarCompiler":
        # Imported here, so that an engine can run where llguidance is not installed.
        from shoal.engine.sampling.grammar import GrammarCompiler

        with self._compiler_lock:
            model_config = self._model_config
            self._compiler = self._compiler or GrammarCompiler(
                model_config.tokenizer.to_str(), model_config.vocab_size, model_config.eos_token_ids
            )
            return self._compiler

    def _get_cached(self, grammar: str) -> _CompiledGrammar | None:
        with self._lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
            return self._cache.get(grammar)

    def _compile(self, grammar: str) -> _CompiledGrammar:
        if cached := self._get_cached(grammar):
            return cached
        compiler = self._get_compiler()
        start_time = time.thread_time()
        compiled = _CompiledGrammar(compiler.compile(grammar), time.thread_time() - start_time)
        with self._lock:
            cache = self._cache
            while (
                len(cache) >= MAX_CACHED_GRAMMARS
                or sum(other.seconds for other in cache.values()) > _MAX_CACHED_COMPILE_SECONDS
            ):
                cache.popitem(last=False)
            cache[grammar] = compiled
        return compiled


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere, this would affect the whole process and not just the thread
        os.nice(5)
