"""Drafts by prompt lookup: it proposes the token that followed the sequence's last tokens when they last occurred.

It takes the longest match, in the sequence itself or in another sample of the same prompt.
"""

from array import array
from collections import deque
from weakref import WeakKeyDictionary, WeakValueDictionary

from shoal.engine.sequence import Sequence
from shoal.engine.speculation.drafter import DraftToken

MATCH_LENGTHS = (2, 3, 5, 10)  # in tokens, one for each level of confidence
MAX_LOOKBACK_TOKENS = 32768  # how far back it searches the sequence itself
MAX_SIBLINGS = 16  # how many of the latest samples of the same prompt it searches too
SIBLING_WINDOW_TOKENS = 1024  # how far it searches each of those, on either side of the sequence's position

_Samples = deque["array[int]"]


class NgramDrafter:
    """A `Drafter` that needs no model."""

    relative_cost = 0.0

    def __init__(self) -> None:
        self._by_prompt: WeakValueDictionary[tuple[object, ...], _Samples] = WeakValueDictionary()
        self._samples: WeakKeyDictionary[Sequence, _Samples] = WeakKeyDictionary()

    def propose(self, seqs: list[Sequence]) -> list[DraftToken | None]:
        return [self._look_up(seq) for seq in seqs]

    def invalidate_pages(self, pages: set[int]) -> None:
        pass

    def _look_up(self, seq: Sequence) -> DraftToken | None:
        parent = seq.draft.parent or seq
        start = max(0, len(seq.request.prompt) - MATCH_LENGTHS[-1])
        texts = [seq.tokens[-MAX_LOOKBACK_TOKENS:].tobytes()]
        for other in self._siblings(parent):
            if other is not parent.tokens:
                stop = min(len(other), seq.num_tokens + SIBLING_WINDOW_TOKENS)
                texts.append(other[max(start, stop - 2 * SIBLING_WINDOW_TOKENS) : stop].tobytes())
        best = None
        for confidence, length in enumerate(MATCH_LENGTHS):
            suffix = seq.tokens[-length:].tobytes()
            token = None
            while texts and token is None:
                token = _token_after(suffix, texts[0])
                if token is None:
                    del texts[0]  # a text without this match has no longer one either
            if token is None:
                break
            best = DraftToken(token, confidence)
        return best

    def _siblings(self, seq: Sequence) -> _Samples:
        """Returns the tokens of the latest samples of the sequence's prompt, with its own.

        Only requests that could share its KV pages count, since an accepted draft token shows in a reply's timing.
        """
        if seq not in self._samples:
            request = seq.request
            images = (image.digest for image in request.images)
            prompt = request.cache_salt, request.adapter, seq.tokens[: len(request.prompt)].tobytes(), *images
            self._samples[seq] = self._by_prompt.setdefault(prompt, deque(maxlen=MAX_SIBLINGS))
            self._samples[seq].append(seq.tokens)
        return self._samples[seq]


def _token_after(suffix: bytes, text: bytes) -> int | None:
    """Returns the token after the last occurrence of `suffix` that has one. Both arguments are packed int32."""
    offset = text.rfind(suffix, 0, len(text) - 4)
    while offset > 0 and offset % 4:  # it begins within a token
        offset = text.rfind(suffix, 0, offset + len(suffix) - 1)
    if offset < 0:
        return None
    offset += len(suffix)
    return array("i", text[offset : offset + 4])[0]
