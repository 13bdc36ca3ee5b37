"""Turns tokens' bytes into text that is safe to stream: whole characters, and no part of a stop string."""

import bisect
import codecs


class IncrementalDetokenizer:
    """Decodes one choice's output, and holds back text that may be the start of a stop string.

    A character costs about the same however long the stops and the held text are.
    """

    __slots__ = ("_first_characters", "_held", "_keep_stop", "_partial_character", "_stops", "length", "stopped_by")

    def __init__(self, stops: list[str], keep_stop: bool = False) -> None:
        self.stopped_by: str | None = None  # the stop string that was found
        self.length = 0  # characters so far, held ones included
        self._stops = tuple(sorted(filter(None, stops)))
        self._keep_stop = keep_stop
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._partial_character = b""  # the beginning of a character
        self._held = ""

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """Returns the text that this token's bytes release."""
        return self.push(self.decode(data, last), may_stop=True, last=last)

    def decode(self, data: bytes, last: bool) -> str:
        """Returns the whole characters that these bytes complete, and keeps the rest unless they are the `last`."""
        data = self._partial_character + data
        new, used = codecs.utf_8_decode(data, "replace", last)
        self._partial_character = data[used:]
        self.length += len(new)
        return new

    def push(self, new: str, *, may_stop: bool, last: bool) -> str:
        """Returns the decoded text that can be sent now.

        With `may_stop`, a stop string ends it and sets `stopped_by`.
        """
        if not self._stops or (not self._held and self._first_characters.isdisjoint(new)):
            return new
        text = self._held + new
        if may_stop:
            for end in range(len(self._held) + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    self.stopped_by = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                    return text[: end if self._keep_stop else end - len(self.stopped_by)]
        cut = len(text) if last else next(i for i in range(len(text) + 1) if self._begins_a_stop(text[i:]))
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        """Returns whether the text is a proper prefix of a stop. If it is, the next stop in sorted order is one."""
        index = bisect.bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
