"""Keeps sequences within their grammars: after each token, which tokens may follow.

A mask usually takes microseconds, and is made on the engine's thread. Compiling, catching up with a resumed output,
and the masks of a grammar that has proved slow are left to other threads, while only that sequence waits.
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
_CACHED_SECONDS = 5.0  # of compiling, which stands for the memory that they hold
_ALLOWANCE, _CREDIT = 0.001, 0.03  # seconds for each mask; and how far past that a grammar may go before it is slow


@dataclass
class _CompiledGrammar:
    matcher: "LLMatcher"  # only copied
    seconds: float
    debt: float = 0.0


class GrammarState:
    """One sequence's. Only one thread works on it at a time: the engine's leaves it alone while it is `busy`."""

    def __init__(self, guides: "GrammarManager") -> None:
        self.bitmask = b""  # a bit for each token
        self.error: str | None = None
        self.is_busy = False
        self.is_closed = False
        self._guides = guides

    @property
    def is_slow(self) -> bool:
        return not self.error and self._compiled.debt >= _CREDIT

    def start(self, compiled: _CompiledGrammar, output: list[int]) -> None:
        self._compiled, self._matcher = compiled, compiled.matcher.deep_copy()
        self._consume(output)

    def accept_token(self, token: int) -> None:
        if self.is_slow:
            self._guides.run_in_background(self, lambda: self._consume([token]), compiling=False)
        else:
            self._consume([token])

    def fork_with_token(self, token: int) -> "GrammarState | None":
        """A copy that has taken the token, unless that is not allowed or would take long."""
        if self.error or self.is_slow or not self.bitmask[token // 8] >> token % 8 & 1:
            return None
        later = copy.copy(self)
        later._matcher = self._matcher.deep_copy()
        later._consume([token])
        return None if later.error else later

    def _consume(self, tokens: list[int]) -> None:
        from shoal.engine.sampling.grammar import matcher_error_message

        began, compiled = time.thread_time(), self._compiled
        if tokens:
            self._matcher.consume_tokens(tokens)
        self.bitmask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.error = f"the grammar could not be followed: {matcher_error_message(self._matcher)}"
        if len(tokens) <= 1:
            compiled.debt = min(max(0, compiled.debt + time.thread_time() - began - _ALLOWANCE), 10 * _CREDIT)


class GrammarManager:
    """`wake` is called, from another thread, when a guide stops being busy. With none, all is done at once."""

    def __init__(self, card: ModelConfig, wake: Callable[[], object] | None) -> None:
        self._card, self._wake = card, wake
        self._cache: OrderedDict[str, _CompiledGrammar] = OrderedDict()
        self._lock, self._building = threading.Lock(), threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._compiling = ThreadPoolExecutor(2, "grammar", _step_back)
        self._masking = ThreadPoolExecutor(1, "mask", _step_back)
        if wake:  # building it holds the GIL, so not while streams run
            with contextlib.suppress(ValueError):
                self._own_compiler()

    def create_state(self, request: Request) -> GrammarState:
        guide, known = GrammarState(self), self._recall(request.grammar)
        if known and not request.output and known.seconds + known.debt < _CREDIT:
            guide.start(known, [])
        else:
            self.run_in_background(
                guide, lambda: guide.start(self._compile(request.grammar), request.output), compiling=not known
            )
        return guide

    def run_in_background(self, guide: GrammarState, work: Callable[[], None], compiling: bool) -> None:
        def run() -> None:
            try:
                if not guide.is_closed:
                    work()
            except ValueError as error:
                guide.error = f"the grammar cannot be used: {error}"
            finally:
                guide.is_busy = False
                if self._wake:
                    self._wake()

        guide.is_busy = True
        (self._compiling if compiling else self._masking).submit(run) if self._wake else run()

    def _own_compiler(self) -> "GrammarCompiler":
        from shoal.engine.sampling.grammar import (
            GrammarCompiler,  # so that an engine can run where llguidance is not installed
        )

        with self._building:
            card = self._card
            self._compiler = self._compiler or GrammarCompiler(
                card.tokenizer.to_str(), card.vocab_size, card.eos_token_ids
            )
            return self._compiler

    def _recall(self, grammar: str) -> _CompiledGrammar | None:
        with self._lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
            return self._cache.get(grammar)

    def _compile(self, grammar: str) -> _CompiledGrammar:
        if known := self._recall(grammar):
            return known
        compiler = self._own_compiler()
        began = time.thread_time()
        compiled = _CompiledGrammar(compiler.compile(grammar), time.thread_time() - began)
        with self._lock:
            cache = self._cache
            while len(cache) >= MAX_CACHED_GRAMMARS or sum(other.seconds for other in cache.values()) > _CACHED_SECONDS:
                cache.popitem(last=False)
            cache[grammar] = compiled
        return compiled


def _step_back() -> None:
    if sys.platform == "linux":  # elsewhere the whole process would
        os.nice(5)
