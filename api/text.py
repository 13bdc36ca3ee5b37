"""Text that is safe to send while more may follow: whole characters, and no part of a stop string."""

import codecs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    def __init__(self, stops: list[str], keep_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self.length = 0  # characters so far, held ones included
        self._stops, self._keep_stop = [stop for stop in stops if stop], keep_stop
        self._decoder = _Utf8Decoder("replace")
        self._held = ""

    def feed(self, data: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """The text that this token's bytes release."""
        new = self._decoder.decode(data, last)
        self.length += len(new)
        if not self._stops:
            return new
        text, old = self._held + new, len(self._held)
        if may_stop and (found := self._first_stop(text, old)):
            end, start = found
            self.stopped_by, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        cut = len(text) if last else min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def _first_stop(self, text: str, old: int) -> tuple[int, int] | None:
        """The end and start of the stop that is completed first by the characters after `old`."""
        starts = ((stop, text.find(stop, max(0, old - len(stop) + 1))) for stop in self._stops)
        return min(((start + len(stop), start) for stop, start in starts if start >= 0), default=None)


def _unfinished(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could still grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
