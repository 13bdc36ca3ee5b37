"""Remembers which MoE experts each token went through, so that a request for them can use the prefix cache.

A token's experts follow from the same things as its KV, so they are keyed like its page. They are kept in the leader's
host memory, and only for requests that ask: a step routes a token through the last layer only if it needs its logits.
A prompt's token whose experts are not here runs again, even if its KV is cached.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator

from shoal.engine.cache.keys import page_key
from shoal.engine.request import Logprob
from shoal.engine.sequence import Sequence

_MAX_BYTES = 512 << 20
_ENTRY_BYTES = 250  # a token's key and its place in the dictionary
_NO_TOKENS = array("i")


class RoutedExpertCache:
    """Each token's routed experts, by a key of everything up to that token. The least recently used go first."""

    def __init__(self, page_size: int, parent_key: Callable[[Sequence, int], bytes]) -> None:
        """`parent_key` returns the key that precedes that of a sequence's page, given the page's index."""
        self._page_size = page_size
        self._parent_key = parent_key
        self._experts: OrderedDict[bytes, bytes] = OrderedDict()

    def record(self, seq: Sequence, start: int, entries: list[Logprob]) -> None:
        """Keeps the experts in `entries`, which are those of the sequence's tokens from position `start` on."""
        if seq.kv.was_unshareable or not (entries and entries[0].routed_experts):
            return
        for key, entry in zip(self._keys(seq, start, start + len(entries)), entries, strict=True):
            self._experts[key] = entry.routed_experts
            self._experts.move_to_end(key)
        capacity = _MAX_BYTES // (_ENTRY_BYTES + len(entries[0].routed_experts))
        while len(self._experts) > capacity:
            self._experts.popitem(last=False)

    def fill(self, seq: Sequence) -> None:
        """Gives the sequence the known experts of its next prompt tokens, as far as they need no logprob."""
        progress = seq.prompt_logprobs
        if seq.kv.was_unshareable or progress.has_values_in_flight:
            return
        for key in self._keys(seq, progress.position, progress.scored_start):
            experts = self._experts.get(key)
            if experts is None:
                return
            self._experts.move_to_end(key)
            progress.skip_position(Logprob.unscored(experts))

    def clear(self) -> None:
        self._experts.clear()

    def _keys(self, seq: Sequence, start: int, stop: int) -> Iterator[bytes]:
        """Yields each position's key: a hash of all that its page's key covers but the tokens, then those so far."""
        size = self._page_size
        for first in range(start - start % size, stop, size):
            prefix = page_key(self._parent_key(seq, first // size), _NO_TOKENS, first, size, seq.request)
            for position in range(max(first, start), min(first + size, stop)):
                yield prefix + seq.tokens[first : position + 1].tobytes()
