"""The ways to write one call's name and arguments."""

import ast
import functools
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.grammar.constraints import ANNOTATION_KEYWORDS, build_json_grammar, extract_subschema
from shoal.api.parsers.cursor import (
    WHITESPACE_CHARACTERS,
    MalformedCallError,
    ParseCoroutine,
    TextCursor,
    split_literal,
)
from shoal.api.parsers.grammar_builder import DSML_TOKEN, LarkGrammarBuilder
from shoal.api.protocol.openai import FunctionDefinition

_TELLING = ("type", "enum", "const", "anyOf", "oneOf", "allOf")


class ToolCallSink(Protocol):
    """Takes a call as it is read."""

    is_grammar_enforced: bool  # a grammar has made it

    def begin_call(self, name: str) -> FunctionDefinition:
        """Raises Malformed if there is no such tool."""

    def add_arguments(self, arguments: str) -> None:
        """Pieces of a JSON object."""


class CallSyntax(Protocol):
    @property
    def is_self_delimiting(self) -> bool:
        """It is known to be whole even if what should follow it is missing."""

    def read(self, cursor: TextCursor, draft: ToolCallSink) -> ParseCoroutine[None]: ...

    def build_rule(self, rules: LarkGrammarBuilder, tool: FunctionDefinition) -> str: ...

    def write(self, name: str, arguments: object) -> str: ...


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise MalformedCallError from None


@dataclass(frozen=True)
class JsonObjectSyntax:
    """{"name": "f", "arguments": {...}}"""

    key: str = "arguments"
    is_self_delimiting = True

    def read(self, cursor: TextCursor, draft: ToolCallSink) -> ParseCoroutine[None]:
        if draft.is_grammar_enforced:
            yield from cursor.expect('{"name": "')
            draft.begin_call((yield from cursor.read_name()))
            yield from cursor.expect(f'", "{self.key}":')
            yield from _object(cursor, draft)
            yield from cursor.expect("}")
            return
        pieces: list[str] = []
        yield from _at_brace(cursor)
        yield from cursor.read_value(pieces.append)
        call = from_json("".join(pieces))
        if not (isinstance(call.get("name"), str) and call.keys() <= {"name", "arguments", "parameters", "id", "type"}):
            raise MalformedCallError
        draft.begin_call(call["name"])
        arguments = call.get("arguments", call.get("parameters")) or {}
        draft.add_arguments(arguments if isinstance(arguments, str) else to_json(arguments))

    def build_rule(self, rules: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        head = rules.literal(f'{{"name": "{tool.name}", "{self.key}": ')
        return f'{head} {rules.add_subgrammar(build_json_grammar(tool.arguments_schema, tool.strict))} "}}"'

    def write(self, name: str, arguments: object) -> str:
        return to_json({"name": name, self.key: arguments})


@dataclass(frozen=True)
class NameThenJsonSyntax:
    """The name, something between, and a JSON object."""

    middle: str
    has_call_number: bool = False  # the name ends in a colon and the number of the call
    is_self_delimiting = True

    def read(self, cursor: TextCursor, draft: ToolCallSink) -> ParseCoroutine[None]:
        yield from cursor.skip()
        name = yield from cursor.read_name()
        draft.begin_call(re.sub(r":\d+$", "", name) if self.has_call_number else name)
        yield from cursor.expect(self.middle)
        yield from _object(cursor, draft)

    def build_rule(self, rules: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        number = " /:[0-9]{1,4}/ " if self.has_call_number else " "
        arguments = rules.add_subgrammar(build_json_grammar(tool.arguments_schema, tool.strict))
        return f"{rules.literal(tool.name)}{number}{rules.literal(self.middle)} {arguments}"

    def write(self, name: str, arguments: object) -> str:
        return f"{name}{':0' * self.has_call_number}{self.middle}{to_json(arguments)}"


@dataclass(frozen=True)
class KeyValueSyntax:
    """The name, and then each argument between marks of its own. Plain strings are bare, unless it is `python`."""

    middle: str
    before_key: str
    after_key: str
    after_value: str
    is_pythonic: bool = False  # commas part the arguments
    is_self_delimiting = False

    def read(self, cursor: TextCursor, draft: ToolCallSink) -> ParseCoroutine[None]:
        yield from cursor.skip()
        root = draft.begin_call((yield from cursor.read_name())).arguments_schema
        yield from cursor.expect(self.middle)
        yield from self._read_arguments(cursor, draft, root)

    def _read_arguments(self, cursor: TextCursor, draft: ToolCallSink, root: dict[str, Any]) -> ParseCoroutine[None]:
        """`root` is their schema."""
        properties = root.get("properties")
        opening = "{"
        while (yield from self._has_more(cursor, opening == "{")):
            key = yield from cursor.read_name(ends=split_literal(self.after_key)[0][0] + "\n")
            yield from cursor.expect(self.after_key)
            schema = properties.get(key.strip()) if isinstance(properties, dict) else None
            value = yield from self._value(cursor, schema, root, draft)
            draft.add_arguments(f"{opening}{to_json(key.strip())}: {value}")
            opening = ", "
        draft.add_arguments("{}" if opening == "{" else "}")

    def _has_more(self, cursor: TextCursor, first: bool) -> ParseCoroutine[bool]:
        if not self.is_pythonic:
            return (yield from cursor.accept(self.before_key))
        if not (first or (yield from cursor.accept(","))):
            return False
        yield from cursor.skip()
        return (yield from cursor.peek()) != ")"

    def _value(self, cursor: TextCursor, schema: object, root: object, draft: ToolCallSink) -> ParseCoroutine[str]:
        """As JSON."""
        pieces: list[str] = []
        if self.is_pythonic or (draft.is_grammar_enforced and not _is_bare(schema)):
            yield from cursor.skip()
            yield from cursor.read_value(pieces.append, "\"'")
            yield from cursor.expect(self.after_value)
            return _literal("".join(pieces))
        text = yield from self._bare_text(cursor)
        try:
            kinds = _kinds(schema, root)
            is_text = "string" in kinds and not ("null" in kinds and text in ("null", "None"))
            return to_json(text) if is_text else _literal(text.strip(WHITESPACE_CHARACTERS))
        except MalformedCallError:
            return to_json(text)

    def _bare_text(self, cursor: TextCursor) -> ParseCoroutine[str]:
        pieces: list[str] = []
        yield from cursor.read_until(split_literal(self.after_value)[:1], pieces.append)
        yield from cursor.expect(self.after_value)
        text = "".join(pieces)
        return text.removeprefix("\n").removesuffix("\n") if self.after_key.endswith("\n") else text

    def build_rule(self, rules: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        schema = tool.arguments_schema
        properties, required = schema.get("properties", {}), schema.get("required", [])
        listed = isinstance(properties, dict) and isinstance(required, list) and all(map(_is_key, properties))
        plain = schema.keys() <= ANNOTATION_KEYWORDS | {"type", "properties", "required", "additionalProperties"}
        if not (
            listed and all(isinstance(k, str) and k in properties for k in required) and (plain or not tool.strict)
        ):
            raise ApiError(
                f"this model's format cannot enforce the parameters of {quote_for_error(tool.name)}: "
                "they must be an object that only lists properties, with plain names",
                param="tools",
            )
        first = rest = ""  # the arguments from some one on: with none before them, and with some
        for key in reversed(properties):
            pair = rules.add_rule(" | ".join(self._pair(rules, key, properties[key], tool)))
            later = f'", " {pair}' if self.is_pythonic else pair
            if key in required:
                first, rest = f"{pair} {rest}", rules.add_rule(f"{later} {rest}")
            else:
                first = rules.add_rule(f"{pair} {rest} | {first}" if first else f"({pair} {rest})?")
                rest = rules.add_rule(f"({later})? {rest}")
        return f"{rules.literal(tool.name + self.middle)} {first}"

    def _pair(self, rules: LarkGrammarBuilder, key: str, schema: Any, tool: FunctionDefinition) -> Iterator[str]:
        head = self._head(key, _is_bare(schema))
        if self.is_pythonic or not _is_bare(schema):
            value = rules.add_subgrammar(
                build_json_grammar(extract_subschema(tool.arguments_schema, schema), tool.strict)
            )
            yield f"{rules.literal(head)} {value} {rules.literal(self.after_value)}"
        elif "enum" in schema:
            yield from (rules.literal(f"{head}{option}{self.after_value}") for option in schema["enum"])
        else:
            end = split_literal(self.after_value)[0]
            yield f"{rules.literal(head)} {rules.text_until(end)} {rules.literal(self.after_value.partition(end)[2])}"

    def write(self, name: str, arguments: object) -> str:
        named = arguments if isinstance(arguments, dict) else {"arguments": arguments}  # they were cut short, say
        pairs = (
            f"{self._head(key, isinstance(value, str))}"
            f"{value if isinstance(value, str) and not self.is_pythonic else to_json(value)}{self.after_value}"
            for key, value in named.items()
        )
        return name + self.middle + (", " if self.is_pythonic else "").join(pairs)

    def _head(self, key: str, bare: bool) -> str:
        """Returns what comes before a value, which is a `bare` string or JSON."""
        return f"{self.before_key}{key}{self.after_key}"


@dataclass(frozen=True)
class TypedKeyValueSyntax(KeyValueSyntax):
    """DeepSeek's DSML, in which each argument's tag says whether it is a bare string or JSON."""

    middle: str = '">\n'
    before_key: str = f'<{DSML_TOKEN}parameter name="'
    after_key: str = '" string="'
    after_value: str = f"</{DSML_TOKEN}parameter>\n"

    def _read_arguments(self, cursor: TextCursor, draft: ToolCallSink, root: dict[str, Any]) -> ParseCoroutine[None]:
        yield from cursor.skip()
        if (yield from cursor.peek()) == "{":  # the model sometimes writes one object in place of the tags
            yield from _object(cursor, draft)
        else:
            yield from super()._read_arguments(cursor, draft, root)

    def _value(self, cursor: TextCursor, schema: object, root: object, draft: ToolCallSink) -> ParseCoroutine[str]:
        if (yield from cursor.accept('false">')):
            return (yield from super()._value(cursor, {}, root, draft))
        yield from cursor.expect('true">')
        return to_json((yield from self._bare_text(cursor)))

    def _head(self, key: str, bare: bool) -> str:
        return f'{super()._head(key, bare)}{to_json(bare)}">'


def _at_brace(cursor: TextCursor) -> ParseCoroutine[None]:
    yield from cursor.skip()
    if (yield from cursor.peek()) != "{":
        raise MalformedCallError


def _object(cursor: TextCursor, draft: ToolCallSink) -> ParseCoroutine[None]:
    yield from _at_brace(cursor)
    yield from cursor.read_value(draft.add_arguments)


def _is_key(key: str) -> bool:
    return bool(re.fullmatch(r'[^\s<>=)"]([^\n<>="]*[^\s<>="])?', key))


def _is_bare(schema: Any) -> bool:
    """Whether a grammar can enforce it on text with no quotes. Any other string is made to be JSON."""
    if not (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() <= ANNOTATION_KEYWORDS | {"type", "enum"}
    ):
        return False
    options = schema.get("enum", [""])
    return isinstance(options, list) and bool(options) and all(isinstance(o, str) and "<" not in o for o in options)


def _kinds(schema: object, root: object) -> list[object]:
    """The types that the schema names or implies, as far as its first parts tell."""
    kinds: list[object] = []
    todo = [schema]
    for one in itertools.islice(todo, 64):
        if not isinstance(one, dict):
            continue
        lists = {key: value if isinstance(value := one.get(key, []), list) else [value] for key in _TELLING}
        kinds += lists["type"] + ["string" for value in lists["enum"] + lists["const"] if isinstance(value, str)]
        todo += lists["anyOf"] + lists["oneOf"] + lists["allOf"]
        if isinstance(target := one.get("$ref"), str):
            steps = target.split("/")[1:]
            todo.append(functools.reduce(lambda node, step: isinstance(node, dict) and node.get(step), steps, root))
    return kinds


def _literal(text: str) -> str:
    """JSON or Python, as JSON."""
    try:
        from_json(text)
        return text
    except MalformedCallError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            from_json(converted := to_json(ast.literal_eval(text)))
        return converted
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        raise MalformedCallError from None
