"""A position in a text that is still being generated.

Each method is a generator that yields while it needs more text. What it returns depends on the whole text alone, so a
parser built of these gives the same result however the text is cut into chunks.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
ParseCoroutine: TypeAlias = Generator[None, None, T]
TextCallback: TypeAlias = Callable[[str], object]

WHITESPACE_CHARACTERS = " \t\r\n"
MINIMAX_TOKEN = "]<]minimax[>["  # MiniMax M3's token, which stands before each of its tags
NAME_DELIMITERS = WHITESPACE_CHARACTERS + "\"'`<>()[]{},\\"


class MalformedCallError(Exception):
    """The text up to the cursor turned out not to be a tool call."""


@functools.cache
def split_literal(literal: str) -> list[str]:
    """Splits a literal into its words and tags, between which models vary in their white space."""
    return re.findall(rf"{re.escape(MINIMAX_TOKEN)}[^\s>\]]*>?|[^\s>\]]*[>\]]|[^\s>\]]+", literal)


class TextCursor:
    """Reads a text to which its owner appends. The owner sets `is_complete` when no more will come."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_complete = False

    def peek(self) -> ParseCoroutine[str]:
        """Returns the next character without moving, or "" at the end."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = WHITESPACE_CHARACTERS) -> ParseCoroutine[None]:
        """Moves past any of these characters."""
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def read_name(self, ends: str = NAME_DELIMITERS) -> ParseCoroutine[str]:
        """Returns the text up to the next character in `ends`, or up to the end."""
        start = self.position
        while (yield from self.peek()) not in ends:
            self.position += 1
        return self.text[start : self.position]

    def expect(self, literal: str) -> ParseCoroutine[None]:
        """Moves past the literal, with any white space before its parts, or raises MalformedCallError."""
        for word in split_literal(literal):
            yield from self.skip()
            while not self.is_complete and self._is_unfinished_match(word, self.position):
                yield
            if not self.text.startswith(word, self.position):
                raise MalformedCallError
            self.position += len(word)

    def accept(self, literal: str) -> ParseCoroutine[bool]:
        """Moves past the literal if it is there, and returns whether it was."""
        start = self.position
        try:
            yield from self.expect(literal)
        except MalformedCallError:
            self.position = start
            return False
        return True

    def is_at_end(self) -> ParseCoroutine[bool]:
        """Returns whether only white space is left, without moving."""
        start = self.position
        yield from self.skip()
        ended = self.position == len(self.text)
        self.position = start
        return ended

    def read_until(self, marks: Sequence[str], emit: TextCallback) -> ParseCoroutine[str]:
        """Emits the text before the first of the marks, and stops there. Returns the mark, or "" at the end."""
        while True:
            text = self.text
            # The text's tail is held back if it may be the start of a mark.
            tail_start = len(text)
            if not self.is_complete:
                tail_start = max(self.position, len(text) - max(map(len, marks), default=0))
            tail = range(tail_start, len(text))
            safe_end = next(
                (at for at in tail if any(self._is_unfinished_match(mark, at) for mark in marks)), len(text)
            )
            found = []
            for mark in marks:
                at = text.find(mark, self.position)
                if 0 <= at < safe_end:
                    found.append((at, mark))
            stop, mark = min(found, key=lambda match: (match[0], -len(match[1])), default=(safe_end, ""))
            emit(text[self.position : stop])
            self.position = stop
            if mark or self.is_complete:
                return mark
            yield

    def read_value(self, emit: TextCallback, quotes: str = '"') -> ParseCoroutine[None]:
        """Emits one JSON or Python value. It only finds the value's end, and does not check it."""
        depth = 0
        quote = ""
        escaped = False
        start = self.position
        while True:
            if self.position == len(self.text):
                emit(self.text[start:])
                start = self.position
            character = yield from self.peek()
            if not character:
                raise MalformedCallError
            if not (depth or quote) and character in WHITESPACE_CHARACTERS + ",)]}<":
                break
            if character == "<" and not quote:  # the next tag, after brackets that were left open
                emit(self.text[start : self.position])
                raise MalformedCallError
            self.position += 1
            if quote:
                if character == quote and not escaped:
                    quote = ""
                escaped = character == "\\" and not escaped
            elif character in quotes:
                quote = character
            else:
                depth += (character in "([{") - (character in ")]}")
            if not (depth or quote) and character in quotes + ")]}":
                break
        emit(self.text[start : self.position])

    def _is_unfinished_match(self, literal: str, at: int) -> bool:
        """Returns whether the text from `at` on is a proper prefix of the literal."""
        return len(self.text) - at < len(literal) and literal.startswith(self.text[at:])
