"""The parts of a sequence's state. Each has one owner, which its docstring names, and which alone should change it."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shoal.engine.encoder_cache import ImageInputs
from shoal.engine.request import Logprob, Request
from shoal.engine.sampling.grammar_manager import GrammarState

# Edits one row of logits, given the prompt's tokens and the output's.
LogitsProcessor = Callable[[list[int], list[int], Any], Any]

_NO_POSITIONS = range(0)


@dataclass(eq=False, slots=True)
class KVState:
    """The KV cache that a sequence holds. `KVCacheManager` and its pools own it."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))  # the page table of the full-attention layers
    num_shared_pages: int = 0  # this many leading pages are in the prefix cache, and so are read-only
    page_keys: list[bytes] = field(default_factory=list)  # the keys of the full pages, as far as they have been needed
    is_reproducible: bool = True  # the KV follows from the tokens and the current weights, so others may share it
    was_unshareable: bool = False  # `is_reproducible` has been false, so a step in flight may have read such KV
    num_draft_tokens: int = 0  # draft tokens that follow the computed tokens in a step that is in flight

    hybrid_pages: dict[int, int] = field(default_factory=dict)  # hybrid cache pages, by the position where each ends
    hybrid_cached_until: int = 0  # hybrid pages up to this position have been offered to the prefix cache
    fork_position: int = 0  # the end of the prefix whose full-attention pages the sequence found cached
    frozen_position: int = 0  # the position of a recurrent state that must not change, though it ends no page

    query_slots: dict[int, int] = field(default_factory=dict)  # slots of saved queries, by index in the page table


@dataclass(eq=False)
class ExternalMatch:
    """The prefix that can be loaded from outside the engine. Sequences that begin with the same tokens share one."""

    offloads: bool  # a KV store receives the pages that the sequences compute, so they can be loaded after preemption
    num_pages: int = 0  # leading pages that are worth loading
    is_resolved: bool = True  # False while another thread is still finding out `num_pages`


@dataclass(eq=False, slots=True)
class KVLoadState:
    """A sequence's load of KV from a store or another replica. `KVLoadTracker` owns it."""

    remote_prefix: ExternalMatch | None = None
    is_pending: bool = False  # the sequence waits for pages that are being loaded


@dataclass(eq=False, slots=True)
class ModelInputs:
    """What the forward pass needs besides tokens. The engine sets it on arrival, and `LoraSlotTracker` the slot."""

    lora_slot: int | None  # -1 for the base model, and None while the adapter is being loaded
    second_segment_start: int  # the position where the second text of a pair begins; `max_model_len` if there is none
    sparse_start: int  # the position of the first token that attends sparsely; `max_model_len` if none does
    images: ImageInputs | None = None
    # Runs of positions in which each token attends to the later ones too. A chunk may begin within one, but must then
    # compute all the rest of it.
    bidirectional_spans: tuple[range, ...] = ()


@dataclass(eq=False, slots=True)
class SamplingConstraints:
    """What restricts a sequence's next token, and what went wrong in applying that. The sampler owns it."""

    grammar: GrammarState | None = None
    logits_processors: list[tuple[str, LogitsProcessor]] = field(default_factory=list)  # each with its name
    discard_sample: bool = False  # the grammar's mask was late for the launched step, so its token must not be used
    error: str | None = None  # ends the sequence in place of its next token


@dataclass(eq=False, slots=True)
class PromptLogprobs:
    """A sequence's progress in computing the logprobs of its prompt. `Sequence` owns it."""

    start: int  # the position whose logits or routed experts give the first of `values`
    scored_start: int  # the positions before this one are wanted only for their routed experts
    position: int  # the logits before this position have been scheduled, or are not wanted
    end: int  # the logits from this position on score no prompt token; 0 if the request wants none
    values: list[Logprob] = field(default_factory=list)

    @classmethod
    def for_request(cls, request: Request) -> "PromptLogprobs":
        """Returns the state before any of the request's prompt has run."""
        sampling = request.sampling
        start = sampling.prompt_entries_start
        if start is None:
            return cls(0, 0, 0, 0)
        end = len(request.prompt) - 1
        scored_start = end if sampling.prompt_logprobs is None else min(end, sampling.prompt_logprobs_start)
        return cls(start, scored_start, start, end)

    @property
    def has_values_in_flight(self) -> bool:
        """Returns whether a launched step has yet to deliver some of `values`."""
        return self.start + len(self.values) < self.position

    def skip_position(self, value: Logprob) -> None:
        """Takes the next position's value from a cache, so that its logits are not needed."""
        self.values.append(value)
        self.position += 1

    def take_positions(self, stop: int) -> range:
        """Marks as scheduled, and returns, the positions before `stop` whose logits score the next prompt token."""
        if self.position >= self.end:
            return _NO_POSITIONS
        positions = range(self.position, min(stop, self.end))
        self.position += len(positions)
        return positions
