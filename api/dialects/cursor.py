"""A place in a text that is still being written.

Each method is a generator that yields while it cannot yet tell. What it returns depends on the whole text alone, so a
reader built of these gives the same result however the text is cut into chunks.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

SPACE = " \t\r\n"
NOT_IN_NAMES = SPACE + "\"'`<>()[]{},\\"


class Malformed(Exception):
    """The text up to the cursor is no call after all."""


@functools.cache
def words(literal: str) -> list[str]:
    """Models vary in the white space between these."""
    return re.findall(r"[^\s>\]]*[>\]]|[^\s>\]]+", literal)


class Cursor:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def name(self, ends: str = NOT_IN_NAMES) -> Reading[str]:
        start = self.at
        while (yield from self.peek()) not in ends:
            self.at += 1
        return self.text[start : self.at]

    def expect(self, literal: str) -> Reading[None]:
        for word in words(literal):
            yield from self.skip()
            while not self.ended and self._may_become(word, self.at):
                yield
            if not self.text.startswith(word, self.at):
                raise Malformed
            self.at += len(word)

    def take(self, literal: str) -> Reading[bool]:
        """It moves only if the literal is there."""
        start = self.at
        try:
            yield from self.expect(literal)
        except Malformed:
            self.at = start
            return False
        return True

    def at_end(self) -> Reading[bool]:
        """But for white space. It does not move."""
        start = self.at
        yield from self.skip()
        ended, self.at = self.at == len(self.text), start
        return ended

    def until(self, marks: Sequence[str], emit: Emit) -> Reading[str]:
        """Passes on the text before the first of the marks, and stops there. Gives the mark, or nothing at the end."""
        while True:
            text = self.text
            tail = range(
                len(text) if self.ended else max(self.at, len(text) - max(map(len, marks), default=0)), len(text)
            )
            sure = next((at for at in tail if any(self._may_become(mark, at) for mark in marks)), len(text))
            found = [(at, mark) for mark in marks if 0 <= (at := text.find(mark, self.at)) < sure]
            stop, mark = min(found, key=lambda one: (one[0], -len(one[1])), default=(sure, ""))
            emit(text[self.at : stop])
            self.at = stop
            if mark or self.ended:
                return mark
            yield

    def value(self, emit: Emit, quotes: str = '"') -> Reading[None]:
        """Passes on one value of JSON or Python. It only finds its end, and does not check it."""
        depth, quote, escaped, start = 0, "", False, self.at
        while True:
            if self.at == len(self.text):
                emit(self.text[start:])
                start = self.at
            if not (character := (yield from self.peek())):
                raise Malformed
            if not (depth or quote) and character in SPACE + ",)]}<":
                break
            if character == "<" and not quote:  # the next mark, after brackets that were left open
                emit(self.text[start : self.at])
                raise Malformed
            self.at += 1
            if quote:
                quote, escaped = "" if character == quote and not escaped else quote, character == "\\" and not escaped
            elif character in quotes:
                quote = character
            else:
                depth += (character in "([{") - (character in ")]}")
            if not (depth or quote) and character in quotes + ")]}":
                break
        emit(self.text[start : self.at])

    def _may_become(self, literal: str, at: int) -> bool:
        return len(self.text) - at < len(literal) and literal.startswith(self.text[at:])
