"""Text that is safe to send while more may follow: whole characters, and no part of a stop string."""

import bisect
import codecs


class IncrementalDetokenizer:
    """A character costs about the same however long the stops and the held text are."""

    __slots__ = ("_first_characters", "_held", "_keep_stop", "_partial", "_stops", "length", "stopped_by")

    def __init__(self, stops: list[str], keep_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self.length = 0  # characters so far, held ones included
        self._stops, self._keep_stop = tuple(sorted(filter(None, stops))), keep_stop
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._partial = b""  # the beginning of a character
        self._held = ""

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """The text that this token's bytes release."""
        return self.push(self.decode(data, last), may_stop=True, last=last)

    def decode(self, data: bytes, last: bool) -> str:
        data = self._partial + data
        new, used = codecs.utf_8_decode(data, "replace", last)
        self._partial = data[used:]
        self.length += len(new)
        return new

    def push(self, new: str, *, may_stop: bool, last: bool) -> str:
        """Of the decoded text, the part that stops apply to."""
        if not self._stops or (not self._held and self._first_characters.isdisjoint(new)):
            return new
        text = self._held + new
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                self.stopped_by = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return text[: end if self._keep_stop else end - len(self.stopped_by)]
        cut = len(text) if last else next(i for i in range(len(text) + 1) if self._begins_a_stop(text[i:]))
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        """Of the stops that sort after a text, the first extends it if any does."""
        index = bisect.bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
