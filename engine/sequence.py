"""A request's progress inside one engine."""

import copy
import time
from array import array
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from shoal.engine.encoder_cache import ImageInputs
from shoal.engine.request import NON_FINITE_LOGITS_ERROR, FinishReason, Logprob, PrefillResult, Request, TokenOutput
from shoal.engine.sampling.grammar_manager import GrammarState

if TYPE_CHECKING:
    from shoal.engine.long_context.blend import BlendState

LogitsProcessor = Callable[[list[int], list[int], Any], Any]  # edits a row of logits, given the prompt and the output

_NO_POSITIONS = range(0)


@dataclass(eq=False)
class ExternalMatch:
    """What can be had from outside the engine, for sequences that begin with the same tokens."""

    offloads: bool  # what they compute is stored too, and can be had again after preemption
    num_pages: int = 0  # leading ones that are worth bringing
    is_resolved: bool = True  # until then, another thread is finding that out


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Sequence:
    """A request in an engine. Every step reads many fields of every running one, which slots make much faster."""

    request: Request
    context: InitVar[int]
    needs_single_chunk: bool = False  # as `DecoderSpec.whole`

    tokens: "array[int]" = field(init=False)
    num_tokens: int = field(init=False)  # of `tokens`, and of those that launched steps will deliver
    max_num_tokens: int = field(init=False)  # the length at which it ends
    second_segment_start: int = field(init=False)  # the position where the second text of a pair begins
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    _awaited: int = 0  # tokens that launched steps will deliver
    _awaited_row: int = 0  # where the newest of them is among its step's samples
    _held: bool = False  # it is to get a token that no step can name before then

    lora_slot: int | None = field(init=False)  # None while it waits for its adapter
    external_match: ExternalMatch | None = None
    is_loading_kv: bool = False  # it waits for pages that are being brought
    grammar: GrammarState | None = None
    images: ImageInputs | None = None
    sparse_start: int = field(init=False)  # the position of its first row that attends to a list of pages
    logits_processors: list[tuple[str, LogitsProcessor]] = field(default_factory=list)
    discard_sample: bool = False  # its row was launched, and its mask was then not ready in time
    error: str | None = None  # why it ends, in place of its next token
    draft_parent: "Sequence | None" = None  # of a guess: the sequence as it is
    is_drafting: bool = False  # it is to be guessed for, which takes all its tokens on the host

    # The scheduler's and the cache's:
    num_computed_tokens: int = 0  # tokens whose rows have been scheduled, or need not be
    num_draft_tokens: int = 0  # rows after those, of guesses, in a step that is under way
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    num_shared_pages: int = 0  # this many leading pages are in the prefix index, and so are read-only
    page_keys: list[bytes] = field(default_factory=list)  # of the full pages, as far as they have been needed
    hybrid_pages: dict[int, int] = field(default_factory=dict)  # its pages there, by the position where each ends
    hybrid_cached_until: int = 0  # those up to this position have been offered to the index
    fork_position: int = 0  # where its tokens left the cached ones
    frozen_position: int = 0  # where it has a state that must not change, though it ends no page
    query_slots: dict[int, int] = field(default_factory=dict)
    blend: "BlendState | None" = None
    arrival_step: int = 0
    priority_key: tuple[int, int] = field(init=False)
    num_executed_tokens: int = 0
    prompt_logprobs_position: int = field(init=False)  # the prompt is scored, or about to be, up to this token
    prompt_logprobs_end: int = field(init=False)  # the last token that is to be scored; 0 if none is
    is_kv_reproducible: bool = True  # its KV follows from its tokens and the current weights, so others may share it

    _arrived: float = field(default_factory=time.monotonic)
    _queue_seconds: float | None = None
    _started: bool = False

    def __post_init__(self, context: int) -> None:
        request = self.request
        self.tokens = array("i", request.prompt + request.output)
        self.num_tokens = len(self.tokens)
        wanted = 0 if request.pooling else request.sampling.max_tokens
        self.max_num_tokens = context if wanted is None else min(context, len(request.prompt) + wanted)
        self.second_segment_start = (request.pooling and request.pooling.second_segment_start) or context
        self.lora_slot = None if request.adapter else -1
        self.sparse_start = context
        self.priority_key = (request.priority, 0)
        self.prompt_logprobs_position = request.sampling.prompt_logprobs_start
        self.prompt_logprobs_end = 0 if request.sampling.prompt_logprobs is None else len(request.prompt) - 1

    @property
    def has_token_in_flight(self) -> bool:
        return bool(self._awaited)

    @property
    def num_generated_tokens(self) -> int:
        """In this engine."""
        return self.num_tokens - len(self.request.prompt) - len(self.request.output)

    @property
    def is_blocked(self) -> bool:
        """It waits for something that no step of its own will bring."""
        if self.lora_slot is None or (self.external_match and not self.pages and not self.external_match.is_resolved):
            return True
        return self.grammar is not None and self.grammar.is_busy

    @property
    def is_waiting_for_inputs(self) -> bool:
        """It has its room, and waits for what others are bringing for its next rows. So it keeps its rank."""
        if self.is_loading_kv or (
            self.blend and (self.blend.is_probing or any(part.is_loading_kv for part in self.blend.documents))
        ):
            return True
        return self.images is not None and self.images.is_encoding

    @property
    def document_sequences(self) -> "list[Sequence]":
        """Sequences that hold pages on its behalf."""
        return [*self.blend.documents] if self.blend else []

    @property
    def is_kv_self_contained(self) -> bool:
        """Its own pages have all that it has computed, so it could go on from them alone."""
        return not self.blend

    @property
    def num_tokens_to_look_up(self) -> int:
        """Leading tokens that a store may have, though nobody has looked: those of one that was preempted."""
        return len(self.tokens) if self.num_executed_tokens else 0

    @property
    def needs_last_token(self) -> bool:
        """Its next token cannot be sampled until the host has seen the one that is still on the device."""
        return bool(self._awaited and (self.grammar or self.logits_processors))

    @property
    def is_ready(self) -> bool:
        """Whether it can take rows now. Whatever a sequence may wait for belongs in this test."""
        if (
            self.num_computed_tokens >= self.num_tokens
            or self._held
            or (self._awaited and self.num_tokens >= self.max_num_tokens)
        ):
            return False
        return not (self.is_waiting_for_inputs or self.is_blocked)

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are needed. Its row must run even if its KV is cached."""
        return (
            self.prompt_logprobs_position
            if self.prompt_logprobs_position < self.prompt_logprobs_end
            else self.num_tokens - 1
        )

    def take_prompt_logprob_positions(self, stop: int) -> range:
        """Takes the positions before `stop` whose logits are to score the next prompt token."""
        if self.prompt_logprobs_position >= self.prompt_logprobs_end:
            return _NO_POSITIONS
        positions = range(self.prompt_logprobs_position, min(stop, self.prompt_logprobs_end))
        self.prompt_logprobs_position += len(positions)
        return positions

    def prepare_inputs(self, stop: int) -> bool:
        """For its next rows, up to there. If not, it is `filling` until they have come."""
        if self.blend:
            return self.blend.prepare_inputs(self.num_computed_tokens)
        return not self.images or self.images.prepare_inputs(range(self.num_computed_tokens, stop))

    def release_inputs(self) -> None:
        """They are made again if it needs them."""
        if self.images:
            self.images.release()

    def next_to_run(self) -> "Sequence":
        return (self.blend and self.blend.next_document()) or self

    def chunk_end(self, rows: int, logits: int) -> int:
        """Where its next chunk may end, within a step's budgets. A listed row costs as one with logits does."""
        stop = self.blend.chunk_end(self.num_computed_tokens, rows) if self.blend else self.num_computed_tokens + rows
        if stop > self.num_tokens:
            stop = self.num_tokens
        if (
            stop - self.num_computed_tokens <= logits and self.prompt_logprobs_position >= self.prompt_logprobs_end
        ):  # enough even if each row costs one
            return stop
        return min(stop, min(self.first_logits_position, max(self.num_computed_tokens, self.sparse_start)) + logits)

    def positions_until(self, stop: int) -> range | list[int]:
        return (
            self.blend.positions_between(self.num_computed_tokens, stop)
            if self.blend
            else range(self.num_computed_tokens, stop)
        )

    def token_slice(self, start: int, stop: int | None = None) -> "array[int]":
        """Tokens as a batch holds them: one that is still on the device appears as its code."""
        tokens = self.tokens[start:stop]
        if self._awaited and (stop is None or stop > len(self.tokens)):
            tokens.append(-1 - self._awaited_row)
        return tokens

    def with_draft_token(self, token: int) -> "Sequence | None":
        """The sequence as it would be after that token, to be sampled for as any other. None if it would end there,
        or may not go that way."""
        if self.num_tokens + 1 >= self.max_num_tokens or token in self.request.sampling.stop_token_ids:
            return None
        guess = copy.copy(self)
        guess.draft_parent = self.draft_parent or self
        guess.tokens = self.tokens + array("i", [token])
        guess.num_tokens += 1
        guess.grammar = self.grammar and self.grammar.fork_with_token(token)
        return guess if guess.grammar or not self.grammar else None

    def matches_draft(self, guess: "Sequence") -> bool:
        """If so, what was sampled for that is its own next token. Its earlier guesses must have been asked about."""
        return len(self.tokens) == len(guess.tokens) and self.tokens[-1] == guess.tokens[-1] and not self.is_blocked

    def expect_token(self, row: int | None) -> None:
        """The step that was just launched samples this sequence's next token, as its `row`-th. With None,
        the sequence waits until that token is accepted."""
        if row is None or self.discard_sample or self.is_drafting or (self.grammar and self.grammar.is_slow):
            self._held = True
        else:
            self._awaited += 1
            self._awaited_row = row
            self.num_tokens += 1

    def advance(self, stop: int) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrived
        if self.num_computed_tokens < len(self.tokens):  # the row of a token that is still on the device does not count
            self.num_executed_tokens += len(self.positions_until(min(stop, len(self.tokens))))
        self.num_computed_tokens = stop

    def reset_prompt_logprobs(self) -> None:
        """Of a prompt that is to be scored again, unless they have been sent."""
        if not self._started:
            self.prompt_logprobs, self.prompt_logprobs_position = [], self.request.sampling.prompt_logprobs_start

    def rewind(self) -> None:
        """In place of `accept`, if it is void."""
        self.discard_sample = self._held = False
        self.num_computed_tokens, self.num_draft_tokens = min(self.num_computed_tokens, self.num_tokens - 1), 0

    def accept_token(self, token: int, score: Logprob | None) -> TokenOutput:
        """Takes what was sampled after the last token."""
        self._held = False
        if self._awaited:
            self._awaited -= 1
            self.num_tokens -= 1
        request = self.request
        if token < 0 and self.logits_processors:
            self.error = self.error or "the logits processors left no token to choose"
        refusal = self.error or (self.grammar and self.grammar.error)
        if refusal:
            return TokenOutput(request.id, None, finish_reason="error", error=refusal, is_client_error=True)
        if token < 0:
            return TokenOutput(request.id, None, finish_reason="error", error=NON_FINITE_LOGITS_ERROR)
        start = None
        if not self._started:
            self._started = True
            start = PrefillResult(
                max(0, len(self.tokens) - self.num_executed_tokens), self._queue_seconds or 0.0, self.prompt_logprobs
            )
        if len(self.tokens) >= self.max_num_tokens:  # the prompt was only to be scored or pooled
            return TokenOutput(request.id, None, finish_reason="stop" if request.pooling else "length", prefill=start)
        self.tokens.append(token)
        self.num_tokens += 1
        finish: FinishReason | None = None
        if token in request.sampling.stop_token_ids:
            finish = "stop"
        elif len(self.tokens) >= self.max_num_tokens:
            finish = "length"
        elif self.grammar:
            self.grammar.accept_token(token)
        return TokenOutput(request.id, token, score, finish, start)
