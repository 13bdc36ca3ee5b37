"""The syntaxes in which models write one tool call's name and arguments."""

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

MAX_NESTING = 64  # levels of arrays and objects in a syntax other than JSON

_TYPE_KEYWORDS = ("type", "enum", "const", "anyOf", "oneOf", "allOf")


class ToolCallSink(Protocol):
    """Receives a tool call as it is read."""

    is_grammar_enforced: bool  # whether a grammar constrained the text

    def begin_call(self, name: str) -> FunctionDefinition:
        """Starts a call and returns its tool. Raises MalformedCallError if there is no such tool."""

    def add_arguments(self, arguments: str) -> None:
        """Receives the next piece of the call's arguments, which add up to a JSON object."""


class CallSyntax(Protocol):
    """Reads, writes and constrains the body of a tool call, without the tags around it."""

    @property
    def is_self_delimiting(self) -> bool:
        """True if a call is known to be whole even when the tag that should follow it is missing."""

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        """Reads one call into the sink, or raises MalformedCallError."""

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        """Returns the Lark expression that matches the calls of a tool."""

    def write(self, name: str, arguments: object) -> str:
        """Returns a call as the model would write it."""


def to_json(value: object) -> str:
    """Returns strict JSON, with non-ASCII characters as they are."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def name_arguments(arguments: object) -> dict[str, Any]:
    """Returns a call's arguments by name. Those that were cut short, say, are no object, and are given one name."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def from_json(text: str) -> Any:
    """Decodes JSON, or raises MalformedCallError."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise MalformedCallError from None


@dataclass(frozen=True)
class JsonObjectSyntax:
    """A call that is one JSON object: `{"name": "f", "arguments": {...}}`."""

    key: str = "arguments"  # the key of the arguments
    is_self_delimiting = True

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        if sink.is_grammar_enforced:
            yield from cursor.expect('{"name": "')
            sink.begin_call((yield from cursor.read_name()))
            yield from cursor.expect(f'", "{self.key}":')
            yield from _read_object(cursor, sink)
            yield from cursor.expect("}")
            return
        pieces: list[str] = []
        yield from _skip_to_brace(cursor)
        yield from cursor.read_value(pieces.append)
        call = from_json("".join(pieces))
        if not (isinstance(call.get("name"), str) and call.keys() <= {"name", "arguments", "parameters", "id", "type"}):
            raise MalformedCallError
        sink.begin_call(call["name"])
        arguments = call.get("arguments", call.get("parameters")) or {}
        sink.add_arguments(arguments if isinstance(arguments, str) else to_json(arguments))

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        head = builder.literal(f'{{"name": "{tool.name}", "{self.key}": ')
        return f'{head} {builder.add_subgrammar(build_json_grammar(tool.arguments_schema, tool.strict))} "}}"'

    def write(self, name: str, arguments: object) -> str:
        return to_json({"name": name, self.key: arguments})


@dataclass(frozen=True)
class NameThenJsonSyntax:
    """A call that is the name, then the text `middle`, then the arguments as a JSON object."""

    middle: str
    has_call_number: bool = False  # the name ends in a colon and the number of the call
    id_tag: str = ""  # this tag and an id may follow the name
    is_self_delimiting = True

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        yield from cursor.skip()
        name = yield from cursor.read_name()
        sink.begin_call(re.sub(r":\d+$", "", name) if self.has_call_number else name)
        if self.id_tag and (yield from cursor.accept(self.id_tag)):
            yield from cursor.read_name()
        yield from cursor.expect(self.middle)
        yield from _read_object(cursor, sink)

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        number = " /:[0-9]{1,4}/ " if self.has_call_number else " "
        call_id = f"({builder.literal(self.id_tag)} /[0-9A-Za-z]{{9}}/)? " if self.id_tag else ""
        arguments = builder.add_subgrammar(build_json_grammar(tool.arguments_schema, tool.strict))
        return f"{builder.literal(tool.name)}{number}{call_id}{builder.literal(self.middle)} {arguments}"

    def write(self, name: str, arguments: object) -> str:
        number = ":0" if self.has_call_number else ""
        return f"{name}{number}{self.middle}{to_json(arguments)}"


@dataclass(frozen=True)
class KeyValueSyntax:
    """A call that is the name, then the text `middle`, then each argument between its own tags.

    Strings have no quotes, unless the syntax `is_pythonic`.
    """

    middle: str
    before_key: str
    after_key: str
    after_value: str
    is_pythonic: bool = False  # commas separate the arguments, and values are Python literals
    is_self_delimiting = False

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        yield from cursor.skip()
        root = sink.begin_call((yield from cursor.read_name())).arguments_schema
        yield from cursor.expect(self.middle)
        yield from self._read_arguments(cursor, sink, root)

    def _read_arguments(self, cursor: TextCursor, sink: ToolCallSink, root: dict[str, Any]) -> ParseCoroutine[None]:
        """Reads the arguments, whose schema is `root`, and passes them on as one JSON object."""
        properties = root.get("properties")
        opening = "{"
        while (yield from self._has_more(cursor, opening == "{")):
            key = yield from cursor.read_name(ends=split_literal(self.after_key)[0][0] + "\n")
            yield from cursor.expect(self.after_key)
            schema = properties.get(key.strip()) if isinstance(properties, dict) else None
            value = yield from self._read_value(cursor, schema, root, sink)
            sink.add_arguments(f"{opening}{to_json(key.strip())}: {value}")
            opening = ", "
        sink.add_arguments("{}" if opening == "{" else "}")

    def _has_more(self, cursor: TextCursor, first: bool) -> ParseCoroutine[bool]:
        """Moves to the next argument's key, and returns whether there is one."""
        if not self.is_pythonic:
            return (yield from cursor.accept(self.before_key))
        if not (first or (yield from cursor.accept(","))):
            return False
        yield from cursor.skip()
        return (yield from cursor.peek()) != ")"

    def _read_value(self, cursor: TextCursor, schema: object, root: object, sink: ToolCallSink) -> ParseCoroutine[str]:
        """Reads one argument's value, and returns it as JSON. The schema decides whether bare text is a string."""
        pieces: list[str] = []
        if self.is_pythonic or (sink.is_grammar_enforced and not _is_bare_string(schema)):
            yield from cursor.skip()
            yield from cursor.read_value(pieces.append, "\"'")
            yield from cursor.expect(self.after_value)
            return literal_to_json("".join(pieces))
        text = yield from self._read_bare_text(cursor)
        try:
            types = _find_types(schema, root)
            is_text = "string" in types and not ("null" in types and text in ("null", "None"))
            return to_json(text) if is_text else literal_to_json(text.strip(WHITESPACE_CHARACTERS))
        except MalformedCallError:
            return to_json(text)

    def _read_bare_text(self, cursor: TextCursor) -> ParseCoroutine[str]:
        pieces: list[str] = []
        yield from cursor.read_until(split_literal(self.after_value)[:1], pieces.append)
        yield from cursor.expect(self.after_value)
        text = "".join(pieces)
        return text.removeprefix("\n").removesuffix("\n") if self.after_key.endswith("\n") else text

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        schema = tool.arguments_schema
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        listed = isinstance(properties, dict) and isinstance(required, list) and all(map(_is_plain_key, properties))
        plain = schema.keys() <= ANNOTATION_KEYWORDS | {"type", "properties", "required", "additionalProperties"}
        is_enforceable = (
            listed
            and all(isinstance(key, str) and key in properties for key in required)
            and (plain or not tool.strict)
        )
        if not is_enforceable:
            raise ApiError(
                f"this model's format cannot enforce the parameters of {quote_for_error(tool.name)}: "
                "they must be an object that only lists properties, with plain names",
                param="tools",
            )
        members = [
            (" | ".join(self._iter_argument_rules(builder, key, member, tool)), key in required)
            for key, member in properties.items()
        ]
        arguments = builder.members_in_order(members, ", " if self.is_pythonic else "")
        return f"{builder.literal(tool.name + self.middle)} {arguments}"

    def _iter_argument_rules(
        self, builder: LarkGrammarBuilder, key: str, schema: Any, tool: FunctionDefinition
    ) -> Iterator[str]:
        """Yields the alternative Lark expressions for one argument."""
        head = self._write_key(key, _is_bare_string(schema))
        if _is_plain_boolean(schema):  # Nemotron 3, for one, spells them as Python does
            yield from (
                builder.literal(f"{head}{word}{self.after_value}") for word in ("true", "false", "True", "False")
            )
        elif self.is_pythonic or not _is_bare_string(schema):
            value = builder.add_subgrammar(
                build_json_grammar(extract_subschema(tool.arguments_schema, schema), tool.strict)
            )
            yield f"{builder.literal(head)} {value} {builder.literal(self.after_value)}"
        elif "enum" in schema:
            yield from (builder.literal(f"{head}{option}{self.after_value}") for option in schema["enum"])
        else:
            end = split_literal(self.after_value)[0]
            after_end = self.after_value.partition(end)[2]
            yield f"{builder.literal(head)} {builder.text_until(end)} {builder.literal(after_end)}"

    def write(self, name: str, arguments: object) -> str:
        pairs = []
        for key, value in name_arguments(arguments).items():
            is_string = isinstance(value, str)
            text = value if is_string and not self.is_pythonic else to_json(value)
            pairs.append(f"{self._write_key(key, is_string)}{text}{self.after_value}")
        separator = ", " if self.is_pythonic else ""
        return name + self.middle + separator.join(pairs)

    def _write_key(self, key: str, bare: bool) -> str:
        """Returns what comes before a value, which is a `bare` string or JSON."""
        return f"{self.before_key}{key}{self.after_key}"


@dataclass(frozen=True)
class TypedKeyValueSyntax(KeyValueSyntax):
    """DeepSeek's DSML, in which each argument's tag says whether it is a bare string or JSON."""

    middle: str = '">\n'
    before_key: str = f'<{DSML_TOKEN}parameter name="'
    after_key: str = '" string="'
    after_value: str = f"</{DSML_TOKEN}parameter>\n"

    def _read_arguments(self, cursor: TextCursor, sink: ToolCallSink, root: dict[str, Any]) -> ParseCoroutine[None]:
        yield from cursor.skip()
        if (yield from cursor.peek()) == "{":  # the model sometimes writes one object in place of the tags
            yield from _read_object(cursor, sink)
        else:
            yield from super()._read_arguments(cursor, sink, root)

    def _read_value(self, cursor: TextCursor, schema: object, root: object, sink: ToolCallSink) -> ParseCoroutine[str]:
        if (yield from cursor.accept('false">')):
            return (yield from super()._read_value(cursor, {}, root, sink))
        yield from cursor.expect('true">')
        return to_json((yield from self._read_bare_text(cursor)))

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        return rf'{super().build_rule(builder, tool)} "\n"?'  # a call with no arguments has an empty line

    def _write_key(self, key: str, bare: bool) -> str:
        return f'{super()._write_key(key, bare)}{to_json(bare)}">'


def _skip_to_brace(cursor: TextCursor) -> ParseCoroutine[None]:
    yield from cursor.skip()
    if (yield from cursor.peek()) != "{":
        raise MalformedCallError


def _read_object(cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
    yield from _skip_to_brace(cursor)
    yield from cursor.read_value(sink.add_arguments)


def _is_plain_key(key: str) -> bool:
    return bool(re.fullmatch(r'[^\s<>=)"]([^\n<>="]*[^\s<>="])?', key))


def _is_plain_boolean(schema: Any) -> bool:
    return (
        isinstance(schema, dict) and schema.get("type") == "boolean" and schema.keys() <= ANNOTATION_KEYWORDS | {"type"}
    )


def _is_bare_string(schema: Any) -> bool:
    """Returns whether a grammar can enforce the schema on text with no quotes.

    Any other string is forced to be JSON.
    """
    if not (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() <= ANNOTATION_KEYWORDS | {"type", "enum"}
    ):
        return False
    options = schema.get("enum", [""])
    return (
        isinstance(options, list)
        and bool(options)
        and all(isinstance(option, str) and "<" not in option for option in options)
    )


def _find_types(schema: object, root: object) -> list[object]:
    """Returns the types that the schema names or implies, judging by its first 64 subschemas."""
    types: list[object] = []
    pending = [schema]
    for node in itertools.islice(pending, 64):
        if not isinstance(node, dict):
            continue
        lists = {key: _as_list(node.get(key, [])) for key in _TYPE_KEYWORDS}
        types += lists["type"] + ["string" for value in lists["enum"] + lists["const"] if isinstance(value, str)]
        pending += lists["anyOf"] + lists["oneOf"] + lists["allOf"]
        target = node.get("$ref")
        if isinstance(target, str):
            steps = target.split("/")[1:]
            pending.append(functools.reduce(lambda node, step: isinstance(node, dict) and node.get(step), steps, root))
    return types


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def literal_to_json(text: str) -> str:
    """Returns a JSON or Python literal as JSON, or raises MalformedCallError."""
    try:
        from_json(text)
        return text
    except MalformedCallError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes
            converted = to_json(ast.literal_eval(text))
            from_json(converted)
        return converted
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        raise MalformedCallError from None
