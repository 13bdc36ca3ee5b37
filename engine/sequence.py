"""A request's progress inside one engine: its tokens, how many of them are computed, and what it is waiting for."""

import copy
import enum
import time
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from shoal.engine.request import NON_FINITE_LOGITS_ERROR, FinishReason, Logprob, PrefillResult, Request, TokenOutput
from shoal.engine.sequence_parts import KVLoadState, KVState, ModelInputs, PromptLogprobs, SamplingConstraints


class WaitReason(enum.Enum):
    """Why a sequence cannot be scheduled now."""

    # It needs something that may depend on other sequences ending, such as a slot for its adapter.
    BLOCKED = enum.auto()
    # It has its pages, and what its next tokens need is on its way, such as loaded KV or an encoded image.
    INPUTS = enum.auto()
    # All its tokens are scheduled, and it needs the result of a step that is in flight.
    STEP = enum.auto()


class PrefillPlan(Protocol):
    """A way to compute a prompt other than token by token, in order. Blend uses it.

    A sequence has a plan until it is past the part of its prompt that the plan covers. The plan's *helpers* are further
    sequences, such as one for each document, whose KV it needs.
    """

    @property
    def helpers(self) -> "Collection[Sequence]":
        """The helper sequences, which hold pages on behalf of the sequence that has this plan."""

    @property
    def is_waiting(self) -> bool:
        """Returns whether neither the sequence nor a helper can run until other work has finished."""

    def next_helper(self) -> "Sequence | None":
        """Returns the helper that must run before the sequence itself, if there is one."""

    def try_prepare_inputs(self, seq: "Sequence") -> bool:
        """Starts whatever must precede the next chunk, and returns whether that chunk can run now."""

    def position_after(self, start: int, num_tokens: int) -> int:
        """Returns where a chunk ends that begins at `start` and computes `num_tokens` tokens."""

    def positions_between(self, start: int, stop: int) -> list[int]:
        """Returns the positions from `start` up to `stop` that must be computed."""


@dataclass(eq=False, slots=True)
class DraftState:
    """A sequence's part in speculative decoding. `Speculator` owns it."""

    parent: "Sequence | None" = None  # set on a copy that ends in draft tokens: the real sequence
    is_active: bool = False  # tokens are to be drafted for the sequence, which needs all its tokens on the host


class Sequence:
    """One request in an engine. State that belongs to a feature is in a part of its own; see `sequence_parts.py`."""

    # Every step reads many attributes of every running sequence, which slots make much faster.
    __slots__ = (
        "__weakref__", "_arrival_time", "_has_output", "_in_flight_row", "_is_held", "_num_in_flight", "_queue_seconds",
        "arrival_step", "constraints", "draft", "inputs", "kv", "load", "max_num_tokens", "needs_single_chunk",
        "num_computed_tokens", "num_executed_tokens", "num_tokens", "prefill_plan", "priority_key", "prompt_logprobs",
        "request", "tokens",
    )  # fmt: skip

    def __init__(self, request: Request, max_model_len: int, needs_single_chunk: bool = False) -> None:
        sampling = request.sampling
        self.request = request
        self.needs_single_chunk = needs_single_chunk  # the model must see the whole prompt in one step
        self.tokens = array("i", request.prompt + request.output)
        self.num_tokens = len(self.tokens)  # also counts the tokens that steps in flight will deliver
        self.max_num_tokens = max_model_len  # the length at which the sequence ends
        max_new_tokens = 0 if request.pooling else sampling.max_tokens
        if max_new_tokens is not None:
            self.max_num_tokens = min(max_model_len, len(request.prompt) + max_new_tokens)
        self.num_computed_tokens = 0  # tokens that have been scheduled, or were found in the cache
        self.num_executed_tokens = 0  # tokens that went through the model, counting repeats after preemption
        self.priority_key = (request.priority, 0)  # the scheduler fills in the order of arrival
        self.arrival_step = 0

        # In `ModelInputs`, a start of `max_model_len` means "never", since no token has that position.
        second_segment_start = request.pooling.second_segment_start if request.pooling else None
        self.inputs = ModelInputs(
            lora_slot=None if request.adapter else -1,
            second_segment_start=second_segment_start or max_model_len,
            sparse_start=max_model_len,
        )
        self.prompt_logprobs = PromptLogprobs.for_request(request)
        self.kv = KVState()
        self.load = KVLoadState()
        self.constraints = SamplingConstraints()
        self.draft = DraftState()
        self.prefill_plan: PrefillPlan | None = None

        self._num_in_flight = 0  # tokens that launched steps will deliver
        self._in_flight_row = 0  # the index of the newest token in flight among its step's samples
        self._is_held = False  # no step may be scheduled until the next token has reached the host
        self._arrival_time = time.monotonic()
        self._queue_seconds: float | None = None
        self._has_output = False

    @property
    def has_token_in_flight(self) -> bool:
        """Returns whether the sequence's last token is still on the device."""
        return bool(self._num_in_flight)

    @property
    def num_generated_tokens(self) -> int:
        """The number of tokens generated in this engine, without those that a resumed request brought."""
        return self.num_tokens - len(self.request.prompt) - len(self.request.output)

    @property
    def page_holders(self) -> "tuple[Sequence, ...]":
        """The sequence itself, and any helpers that hold pages on its behalf."""
        return (self, *self.prefill_plan.helpers) if self.prefill_plan else (self,)

    @property
    def num_tokens_to_look_up(self) -> int:
        """The number of leading tokens to look up in the KV stores again when the sequence is admitted.

        It is 0 until the sequence has run, since the lookup at its arrival still holds. After a preemption it is all
        the tokens, since the stores may have received the pages that the sequence computed.
        """
        return len(self.tokens) if self.num_executed_tokens else 0

    @property
    def needs_last_token(self) -> bool:
        """Returns whether the host must see the token that is still on the device before the next is sampled."""
        return bool(self._num_in_flight and (self.constraints.grammar or self.constraints.logits_processors))

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are needed. That token must run even if its KV is cached."""
        logprobs = self.prompt_logprobs
        return logprobs.position if logprobs.position < logprobs.end else self.num_tokens - 1

    def wait_reason(self) -> WaitReason | None:
        """Returns why the sequence cannot be scheduled now, or None if it can. It changes nothing.

        Whatever a sequence may wait for belongs in this method.
        """
        inputs = self.inputs
        load = self.load
        grammar = self.constraints.grammar
        if inputs.lora_slot is None or (grammar and grammar.is_busy):
            return WaitReason.BLOCKED
        if load.remote_prefix and not self.kv.pages and not load.remote_prefix.is_resolved:
            return WaitReason.BLOCKED
        if (
            load.is_pending
            or (self.prefill_plan and self.prefill_plan.is_waiting)
            or (inputs.images and inputs.images.is_encoding)
        ):
            return WaitReason.INPUTS
        if self._is_held or self.num_computed_tokens >= self.num_tokens:
            return WaitReason.STEP
        if self._num_in_flight and self.num_tokens >= self.max_num_tokens:
            return WaitReason.STEP
        return None

    def try_prepare_inputs(self, stop: int) -> bool:
        """Starts preparing what the tokens before `stop` need, and returns whether they can run now."""
        if self.prefill_plan:
            return self.prefill_plan.try_prepare_inputs(self)
        images = self.inputs.images
        return not images or images.request_features(range(self.num_computed_tokens, stop))

    def release_image_features(self) -> None:
        """Lets go of the images' features. They are requested again if they are needed."""
        if self.inputs.images:
            self.inputs.images.release()

    def next_to_run(self) -> "Sequence":
        """Returns the sequence to run in this one's turn: itself, or a helper that its `prefill_plan` needs first."""
        if self.prefill_plan:
            return self.prefill_plan.next_helper() or self
        return self

    def span_cut_by(self, stop: int) -> range | None:
        """Returns the bidirectional span that has tokens both before `stop` and from it on, if there is one."""
        for span in self.inputs.bidirectional_spans:
            if span.start < stop < span.stop:
                return span
        return None

    def stop_at_span_end(self, stop: int) -> int:
        """Returns `stop`, or the end of the image that it cuts, if that image's tokens attend to each other both ways.

        The tokens from `stop` on then run in this step without counting as computed, and run again in the next.
        """
        span = self.span_cut_by(stop)
        return span.stop if span else stop

    def positions_until(self, stop: int) -> range | list[int]:
        """Returns the positions that a chunk ending at `stop` computes."""
        if self.prefill_plan:
            return self.prefill_plan.positions_between(self.num_computed_tokens, stop)
        return range(self.num_computed_tokens, stop)

    def token_slice(self, start: int, stop: int | None = None) -> "array[int]":
        """Returns tokens as a batch holds them.

        A token that is still on the device appears as -1 - i, where i is its index among its step's samples.
        """
        tokens = self.tokens[start:stop]
        if self._num_in_flight and (stop is None or stop > len(self.tokens)):
            tokens.append(-1 - self._in_flight_row)
        return tokens

    def with_draft_token(self, token: int) -> "Sequence | None":
        """Returns a copy of the sequence as it would be after `token`, which is sampled for like any other sequence.

        The copy shares this sequence's KV. Returns None if the token would end the sequence or is not allowed.
        """
        if self.num_tokens + 1 >= self.max_num_tokens or token in self.request.sampling.stop_token_ids:
            return None
        grammar = self.constraints.grammar
        if grammar:
            grammar = grammar.fork_with_token(token)
            if not grammar:
                return None
        draft_seq = copy.copy(self)
        draft_seq.draft = DraftState(self.draft.parent or self, self.draft.is_active)
        draft_seq.constraints = SamplingConstraints(grammar, self.constraints.logits_processors)
        draft_seq.tokens = self.tokens + array("i", [token])
        draft_seq.num_tokens += 1
        return draft_seq

    def matches_draft(self, draft_seq: "Sequence") -> bool:
        """Returns whether this sequence now has the tokens of `draft_seq`, which means that the draft was right.

        The token sampled for `draft_seq` is then this sequence's next token. Only the length and the last token are
        compared, so a sequence's draft copies must be checked in order. A BLOCKED sequence matches no draft.
        """
        if len(self.tokens) != len(draft_seq.tokens) or self.tokens[-1] != draft_seq.tokens[-1]:
            return False
        return self.wait_reason() is not WaitReason.BLOCKED

    def expect_token(self, row: int | None) -> None:
        """Records that the step just launched samples this sequence's next token, as its `row`-th sample.

        The next step may then use the token while it is still on the device. If `row` is None, or the sequence needs
        the token on the host first, it is not scheduled again until the token has been accepted.
        """
        constraints = self.constraints
        grammar = constraints.grammar
        if row is None or constraints.discard_sample or self.draft.is_active or (grammar and grammar.is_slow):
            self._is_held = True
        else:
            self._num_in_flight += 1
            self._in_flight_row = row
            self.num_tokens += 1

    def advance(self, stop: int) -> None:
        """Records that the tokens before `stop` have been scheduled."""
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrival_time
        num_host_tokens = len(self.tokens)  # a token that is still on the device does not count as executed
        if self.num_computed_tokens < num_host_tokens:
            self.num_executed_tokens += len(self.positions_until(stop if stop < num_host_tokens else num_host_tokens))
        self.num_computed_tokens = stop

    def reset_prompt_logprobs(self) -> None:
        """Discards the prompt's logprobs so that they are computed again, unless they have been sent already."""
        if not self._has_output:
            self.prompt_logprobs = PromptLogprobs.for_request(self.request)

    def rewind(self) -> None:
        """Makes the last token run again. It is called in place of `accept_token` when the sample is discarded."""
        self.constraints.discard_sample = False
        self._is_held = False
        self.num_computed_tokens = min(self.num_computed_tokens, self.num_tokens - 1)

    def accept_token(self, token: int, logprob: Logprob | None) -> TokenOutput:
        """Appends the sampled token and returns the output for it. A negative token means that sampling failed."""
        self._is_held = False
        if self._num_in_flight:
            self._num_in_flight -= 1
            self.num_tokens -= 1
        request = self.request
        constraints = self.constraints
        grammar = constraints.grammar
        if token < 0 or constraints.error or (grammar and grammar.error):
            return self._error_output(token)
        prefill = None
        if not self._has_output:
            self._has_output = True
            num_cached_tokens = max(0, len(self.tokens) - self.num_executed_tokens)
            prefill = PrefillResult(num_cached_tokens, self._queue_seconds or 0.0, self.prompt_logprobs.values)
        if len(self.tokens) >= self.max_num_tokens:  # the prompt was only to be scored or pooled
            return TokenOutput(request.id, None, finish_reason="stop" if request.pooling else "length", prefill=prefill)
        self.tokens.append(token)
        self.num_tokens += 1
        finish_reason: FinishReason | None = None
        if token in request.sampling.stop_token_ids:
            finish_reason = "stop"
        elif len(self.tokens) >= self.max_num_tokens:
            finish_reason = "length"
        elif grammar:
            grammar.accept_token(token)
        return TokenOutput(request.id, token, logprob, finish_reason, prefill)

    def _error_output(self, token: int) -> TokenOutput:
        """Returns the output that ends a sequence whose constraints or logits gave no usable token."""
        constraints = self.constraints
        if token < 0 and constraints.logits_processors and not constraints.error:
            constraints.error = "the logits processors left no token to choose"
        error = constraints.error
        if not error and constraints.grammar:
            error = constraints.grammar.error
        if error:
            return TokenOutput(self.request.id, None, finish_reason="error", error=error, is_client_error=True)
        return TokenOutput(self.request.id, None, finish_reason="error", error=NON_FINITE_LOGITS_ERROR)
