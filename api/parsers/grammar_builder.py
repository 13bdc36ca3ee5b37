"""A grammar in llguidance's Lark, as it is being put together."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shoal.api.grammar.constraints import check_grammar_size

DSML_TOKEN = "｜DSML｜"  # DeepSeek's token, which stands within its tags

_ANY_TEXT = "/(?s:.*)/"
_POSSIBLE_MARKER = re.compile(rf"({DSML_TOKEN}|<(?!/?{DSML_TOKEN})[^<>]*>|\[[/A-Z_]+\])")


class LarkGrammarBuilder:
    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the tokens that a grammar cannot spell, and must name by id."""
        self._markers = markers
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._size = 0

    def literal(self, text: str) -> str:
        return " ".join(f"<[{self._markers[p]}]>" if p in self._markers else _quoted(p) for p in self._pieces(text))

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """That text, and then the end."""
        first, *rest = self._pieces(end)
        if first in self._markers:
            head = f"{text}? {self.literal(first)}"
        elif rest and rest[0] == DSML_TOKEN:  # it follows a mere bracket, which the text may have too
            head = self._terminal(f"{text} {_quoted(first)}")
        else:
            head = self._lazy(text, first)
        return f"{head} {self.literal(''.join(rest))}"

    def text_not_starting_with(self, beginnings: list[str]) -> str:
        """Any that has none of those."""
        if not beginnings:
            return _ANY_TEXT
        options = " | ".join(map(_quoted, beginnings))
        return self._terminal(rf"{_ANY_TEXT} & ~(/\s*/ ({options}) {_ANY_TEXT})")

    def add_rule(self, body: str) -> str:
        self._lines.append(f"{(name := f'r{len(self._lines)}')}: {body}")
        return name

    def add_subgrammar(self, grammar: dict[str, Any]) -> str:
        self._size += len(json.dumps(grammar))
        check_grammar_size(self._size)
        self._parts.append(grammar | {"name": (name := f"g{len(self._parts)}")})
        return f"@{name}"

    def build(self, start: str) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._parts]})

    def _terminal(self, body: str) -> str:
        name = f"T{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _lazy(self, text: str, end: str) -> str:
        self._lines.append(f"{(name := f'r{len(self._lines)}')}[lazy]: {text} {_quoted(end)}")
        return name

    def _pieces(self, text: str) -> list[str]:
        pieces = [""]
        for piece in _POSSIBLE_MARKER.split(text):
            if piece in self._markers:
                pieces += [piece, ""]
            else:
                pieces[-1] += piece
        return list(filter(None, pieces))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
