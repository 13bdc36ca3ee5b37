"""A place in a text that is still being written.

Each method is a generator that yields while it cannot yet tell. What it returns depends on the whole text alone, so a
reader built of these gives the same result however the text is cut into chunks.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
ParseCoroutine: TypeAlias = Generator[None, None, T]
TextCallback: TypeAlias = Callable[[str], object]

WHITESPACE_CHARACTERS = " \t\r\n"
NAME_DELIMITERS = WHITESPACE_CHARACTERS + "\"'`<>()[]{},\\"


class MalformedCallError(Exception):
    """The text up to the cursor is no call after all."""


@functools.cache
def split_literal(literal: str) -> list[str]:
    """Models vary in the white space between these."""
    return re.findall(r"[^\s>\]]*[>\]]|[^\s>\]]+", literal)


class TextCursor:
    def __init__(self) -> None:
        self.text, self.position, self.is_complete = "", 0, False

    def peek(self) -> ParseCoroutine[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = WHITESPACE_CHARACTERS) -> ParseCoroutine[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def read_name(self, ends: str = NAME_DELIMITERS) -> ParseCoroutine[str]:
        start = self.position
        while (yield from self.peek()) not in ends:
            self.position += 1
        return self.text[start : self.position]

    def expect(self, literal: str) -> ParseCoroutine[None]:
        for word in split_literal(literal):
            yield from self.skip()
            while not self.is_complete and self._may_become(word, self.position):
                yield
            if not self.text.startswith(word, self.position):
                raise MalformedCallError
            self.position += len(word)

    def accept(self, literal: str) -> ParseCoroutine[bool]:
        """It moves only if the literal is there."""
        start = self.position
        try:
            yield from self.expect(literal)
        except MalformedCallError:
            self.position = start
            return False
        return True

    def is_at_end(self) -> ParseCoroutine[bool]:
        """But for white space. It does not move."""
        start = self.position
        yield from self.skip()
        ended, self.position = self.position == len(self.text), start
        return ended

    def read_until(self, marks: Sequence[str], emit: TextCallback) -> ParseCoroutine[str]:
        """Passes on the text before the first of the marks, and stops there. Gives the mark, or nothing at the end."""
        while True:
            text = self.text
            tail = range(
                len(text) if self.is_complete else max(self.position, len(text) - max(map(len, marks), default=0)),
                len(text),
            )
            sure = next((at for at in tail if any(self._may_become(mark, at) for mark in marks)), len(text))
            found = [(at, mark) for mark in marks if 0 <= (at := text.find(mark, self.position)) < sure]
            stop, mark = min(found, key=lambda one: (one[0], -len(one[1])), default=(sure, ""))
            emit(text[self.position : stop])
            self.position = stop
            if mark or self.is_complete:
                return mark
            yield

    def read_value(self, emit: TextCallback, quotes: str = '"') -> ParseCoroutine[None]:
        """Passes on one value of JSON or Python. It only finds its end, and does not check it."""
        depth, quote, escaped, start = 0, "", False, self.position
        while True:
            if self.position == len(self.text):
                emit(self.text[start:])
                start = self.position
            if not (character := (yield from self.peek())):
                raise MalformedCallError
            if not (depth or quote) and character in WHITESPACE_CHARACTERS + ",)]}<":
                break
            if character == "<" and not quote:  # the next mark, after brackets that were left open
                emit(self.text[start : self.position])
                raise MalformedCallError
            self.position += 1
            if quote:
                quote, escaped = "" if character == quote and not escaped else quote, character == "\\" and not escaped
            elif character in quotes:
                quote = character
            else:
                depth += (character in "([{") - (character in ")]}")
            if not (depth or quote) and character in quotes + ")]}":
                break
        emit(self.text[start : self.position])

    def _may_become(self, literal: str, at: int) -> bool:
        return len(self.text) - at < len(literal) and literal.startswith(self.text[at:])
