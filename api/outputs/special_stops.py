"""Stop strings that hold special tokens.

A reply's text usually leaves special tokens out, so such a stop would never be found in it. Each of these tokens gets
one private character instead, which stands for it in the text and in the stops, and is dropped before a client sees it.
"""

import functools
import re

from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.tokenization.vocabulary import Vocabulary

_FIRST_STAND_IN = 0x100000  # Unicode's last plane is for private use


class SpecialStops:
    def __init__(self, words: Vocabulary, stops: tuple[str, ...]) -> None:
        joined = "\0".join(stops)
        named = {
            text: token
            for text, token in words.marker_token_ids.items()
            if token in words.special_token_ids and text in joined
        }
        self.stop_strings_by_token = {
            token: text for text, token in named.items() if text in stops
        }  # each is a stop by itself
        self.placeholders = {token: chr(_FIRST_STAND_IN + number) for number, token in enumerate(named.values())}
        self.stops = list(stops)  # with their other spellings
        self._dropped = dict.fromkeys(map(ord, self.placeholders.values()))
        self._spelled = {ord(self.placeholders[token]): text for text, token in named.items()}
        if named:
            names = re.compile("|".join(map(re.escape, sorted(named, key=len, reverse=True))))
            self.stops += [names.sub(lambda name: self.placeholders[named[name[0]]], stop) for stop in stops]

    def remove_placeholders(self, text: str) -> str:
        """Returns the text without stand-ins."""
        return text.translate(self._dropped)

    def expand_placeholders(self, text: str) -> str:
        """Returns the text with each stand-in written as its token."""
        return text.translate(self._spelled)


class SpecialStopFinder:
    """Finds one choice's stops in text that has stand-ins, and gives the text that its client is to see."""

    def __init__(self, special: SpecialStops, stops: list[str], keep_stop: bool) -> None:
        self.special = special
        self.stopped_by: str | None = None
        self.has_text = False  # other than stand-ins
        self._keep_stop = keep_stop
        self._with_stand_ins = IncrementalDetokenizer(special.stops, keep_stop=False)
        self._visible = IncrementalDetokenizer(stops, keep_stop)  # a stand-in may lie within a plain stop

    def push(self, new: str, *, may_stop: bool, last: bool) -> str:
        """Works as `TextStream.push` does."""
        self.has_text = self.has_text or bool(self.special.remove_placeholders(new))
        text = self.special.remove_placeholders(self._with_stand_ins.push(new, may_stop=may_stop, last=last))
        found = self._with_stand_ins.stopped_by
        text = self._visible.push(text, may_stop=may_stop, last=last or bool(found))
        self.stopped_by = self._visible.stopped_by
        if found and not self.stopped_by:
            self.stopped_by = self.special.expand_placeholders(found)
            text += self.stopped_by if self._keep_stop else ""
        return text


@functools.lru_cache(maxsize=32)
def find_special_stops(words: Vocabulary, stops: tuple[str, ...]) -> SpecialStops | None:
    """Returns None if no stop holds a special token."""
    found = SpecialStops(words, stops)
    return found if found.placeholders else None
