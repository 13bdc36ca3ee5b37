"""Guesses that the text goes on as it did the last time that it had these tokens."""

from array import array
from collections import deque
from weakref import WeakKeyDictionary, WeakValueDictionary

from shoal.engine.sequence import Sequence
from shoal.engine.speculation.drafter import DraftToken

MATCH_LENGTHS = (2, 3, 5, 10)  # of a match, for each level of confidence
MAX_LOOKBACK_TOKENS = 32768  # tokens that it looks back
MAX_SIBLINGS = 16  # latest samples of the same prompt, whose outputs it searches too
SIBLING_WINDOW_TOKENS = 1024  # tokens of each, either side of its own place

_Samples = deque["array[int]"]


class NgramDrafter:
    relative_cost = 0.0

    def __init__(self) -> None:
        self._by_prompt: WeakValueDictionary[tuple[object, ...], _Samples] = WeakValueDictionary()
        self._samples: WeakKeyDictionary[Sequence, _Samples] = WeakKeyDictionary()

    def propose(self, tips: list[Sequence]) -> list[DraftToken | None]:
        return [self._look_up(tip) for tip in tips]

    def invalidate_pages(self, pages: set[int]) -> None:
        pass

    def _look_up(self, tip: Sequence) -> DraftToken | None:
        seq, start = tip.draft_parent or tip, max(0, len(tip.request.prompt) - MATCH_LENGTHS[-1])
        texts = [tip.tokens[-MAX_LOOKBACK_TOKENS:].tobytes()]
        for other in self._siblings(seq):
            if other is not seq.tokens:
                stop = min(len(other), tip.num_tokens + SIBLING_WINDOW_TOKENS)
                texts.append(other[max(start, stop - 2 * SIBLING_WINDOW_TOKENS) : stop].tobytes())
        best = None
        for confidence, length in enumerate(MATCH_LENGTHS):
            ending = tip.tokens[-length:].tobytes()
            while texts and (token := _after(ending, texts[0])) is None:
                del texts[0]  # it has no longer match either
            if not texts or token is None:
                break
            best = DraftToken(token, confidence)
        return best

    def _siblings(self, seq: Sequence) -> _Samples:
        """Only those that could share its pages, since a draft that is taken shows in the timing."""
        if seq not in self._samples:
            asked = seq.request
            images = (image.digest for image in asked.images)
            prompt = asked.cache_salt, asked.adapter, seq.tokens[: len(asked.prompt)].tobytes(), *images
            self._samples[seq] = self._by_prompt.setdefault(prompt, deque(maxlen=MAX_SIBLINGS))
            self._samples[seq].append(seq.tokens)
        return self._samples[seq]


def _after(ending: bytes, text: bytes) -> int | None:
    """The token after the last place that has those, of the places that have one after them."""
    at = text.rfind(ending, 0, len(text) - 4)
    while at > 0 and at % 4:  # it begins within a token
        at = text.rfind(ending, 0, at + len(ending) - 1)
    return None if at < 0 else array("i", text[(at := at + len(ending)) : at + 4])[0]
