"""Builds a grammar in llguidance's variant of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shoal.api.grammar.constraints import check_grammar_size
from shoal.api.parsers.cursor import MINIMAX_TOKEN

DSML_TOKEN = "｜DSML｜"  # DeepSeek's token, which stands within its tags

_ANY_TEXT = "/(?s:.*)/"
_POSSIBLE_MARKER = re.compile(rf"({re.escape(MINIMAX_TOKEN)}|{DSML_TOKEN}|<(?!/?{DSML_TOKEN})[^<>]*>|\[[/A-Z_]+\])")


class LarkGrammarBuilder:
    """Collects the rules of one grammar. Its methods return Lark expressions, to be used in further rules."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """Takes the ids of the marker tokens, which a grammar cannot spell as text and must name by id."""
        self._markers = markers
        self._lines: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._size = 0

    def literal(self, text: str) -> str:
        """Returns an expression that matches exactly this text."""
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else _quoted(piece)
            for piece in self._split_at_markers(text)
        )

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Returns an expression that matches the expression `text` and then the literal `end`."""
        first, *rest = self._split_at_markers(end)
        if first in self._markers:
            head = f"{text}? {self.literal(first)}"
        elif rest and rest[0] == DSML_TOKEN:  # it follows a mere bracket, which the text may have too
            head = self._add_terminal(f"{text} {_quoted(first)}")
        else:
            head = self._add_lazy_rule(text, first)
        return f"{head} {self.literal(''.join(rest))}"

    def nonempty_text_until(self, end: str, patterns: list[str]) -> str:
        """Returns an expression for a text that matches all the terminals in `patterns`, and then the token `end`."""
        text = " & ".join(["/(?s:.+)/", *patterns, f"~({_ANY_TEXT} {_quoted(end)} {_ANY_TEXT})"])
        if end in self._markers:
            return f"{self._add_terminal(text)} {self.literal(end)}"
        return self._add_lazy_rule(self._add_terminal(text), end)

    def members_in_order(self, members: list[tuple[str, bool]], separator: str) -> str:
        """Returns an expression for members with `separator` between them. Each says whether it is required."""
        # Both match the members from one on: `first` if none came before them, and `rest` if some did.
        first = rest = ""
        for expression, is_required in reversed(members):
            member = self.add_rule(expression)
            later = f"{self.literal(separator)} {member}"
            if is_required:
                first = f"{member} {rest}"
                rest = self.add_rule(f"{later} {rest}")
            else:
                first = self.add_rule(f"{member} {rest} | {first}" if first else f"({member} {rest})?")
                rest = self.add_rule(f"({later})? {rest}")
        return first

    def text_not_starting_with(self, beginnings: list[str]) -> str:
        """Returns an expression for any text that, after white space, starts with none of these."""
        if not beginnings:
            return _ANY_TEXT
        options = " | ".join(map(_quoted, beginnings))
        return self._add_terminal(rf"{_ANY_TEXT} & ~(/\s*/ ({options}) {_ANY_TEXT})")

    def add_rule(self, body: str) -> str:
        """Adds a rule, and returns its name."""
        name = self.declare_rule()
        self.define_rule(name, body)
        return name

    def declare_rule(self) -> str:
        """Returns the name of a new rule, which other rules may use before `define_rule` gives its body."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define_rule(self, name: str, body: str) -> None:
        """Gives a declared rule its body."""
        self._lines[int(name.removeprefix("r"))] = f"{name}: {body}"

    def add_subgrammar(self, grammar: dict[str, Any]) -> str:
        """Adds another grammar, such as a JSON Schema's, and returns a reference to it."""
        self._size += len(json.dumps(grammar))
        check_grammar_size(self._size)
        name = f"g{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"

    def build(self, start: str) -> str:
        """Returns the serialized grammar whose start rule is that expression."""
        return json.dumps(
            {"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._subgrammars]}
        )

    def _add_terminal(self, body: str) -> str:
        name = f"T{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _add_lazy_rule(self, text: str, end: str) -> str:
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}[lazy]: {text} {_quoted(end)}")
        return name

    def _split_at_markers(self, text: str) -> list[str]:
        pieces = [""]
        for piece in _POSSIBLE_MARKER.split(text):
            if piece in self._markers:
                pieces += [piece, ""]
            else:
                pieces[-1] += piece
        return list(filter(None, pieces))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
