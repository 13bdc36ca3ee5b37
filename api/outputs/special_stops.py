"""Finds stop strings that contain special tokens.

A reply's text usually leaves special tokens out, so such a stop would never be found in it. Each of these tokens gets a
placeholder instead: one private-use character, which stands for it in the text and in the stops, and is removed before
a client sees it.
"""

import functools
import re

from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.tokenization.vocabulary import Vocabulary

_FIRST_PLACEHOLDER = 0x100000  # Unicode's last plane is for private use


class SpecialStops:
    """The placeholders of the special tokens that a list of stop strings contains."""

    def __init__(self, vocabulary: Vocabulary, stops: tuple[str, ...]) -> None:
        joined = "\0".join(stops)
        token_ids = {
            text: token
            for text, token in vocabulary.marker_token_ids.items()
            if token in vocabulary.special_token_ids and text in joined
        }
        # The tokens that are each a whole stop string.
        self.stop_strings_by_token = {token: text for text, token in token_ids.items() if text in stops}
        self.placeholders = {token: chr(_FIRST_PLACEHOLDER + number) for number, token in enumerate(token_ids.values())}
        self.stops = list(stops)  # as given, and then spelled with placeholders
        self._removal_table = dict.fromkeys(map(ord, self.placeholders.values()))
        self._expansion_table = {ord(self.placeholders[token]): text for text, token in token_ids.items()}
        if token_ids:
            names = re.compile("|".join(map(re.escape, sorted(token_ids, key=len, reverse=True))))
            self.stops += [names.sub(lambda name: self.placeholders[token_ids[name[0]]], stop) for stop in stops]

    def remove_placeholders(self, text: str) -> str:
        """Returns the text without placeholders."""
        return text.translate(self._removal_table)

    def expand_placeholders(self, text: str) -> str:
        """Returns the text with each placeholder written as its token."""
        return text.translate(self._expansion_table)


class SpecialStopFinder:
    """Finds one choice's stops in text that has placeholders, and returns the text that its client is to see."""

    def __init__(self, special: SpecialStops, stops: list[str], keep_stop: bool) -> None:
        self.special = special
        self.stopped_by: str | None = None
        self.has_text = False  # whether anything but placeholders has come
        self._keep_stop = keep_stop
        self._with_placeholders = IncrementalDetokenizer(special.stops, keep_stop=False)
        self._visible = IncrementalDetokenizer(stops, keep_stop)  # a placeholder may lie within a plain stop

    def push(self, new: str, *, may_stop: bool, last: bool) -> str:
        """Returns the text that can be sent now, as `IncrementalDetokenizer.push` does."""
        self.has_text = self.has_text or bool(self.special.remove_placeholders(new))
        text = self.special.remove_placeholders(self._with_placeholders.push(new, may_stop=may_stop, last=last))
        found = self._with_placeholders.stopped_by
        text = self._visible.push(text, may_stop=may_stop, last=last or bool(found))
        self.stopped_by = self._visible.stopped_by
        if found and not self.stopped_by:
            self.stopped_by = self.special.expand_placeholders(found)
            text += self.stopped_by if self._keep_stop else ""
        return text


@functools.lru_cache(maxsize=32)
def find_special_stops(vocabulary: Vocabulary, stops: tuple[str, ...]) -> SpecialStops | None:
    """Returns the placeholders for these stops, or None if no stop contains a special token."""
    found = SpecialStops(vocabulary, stops)
    return found if found.placeholders else None
