"""Gemma 4's calls: `name{key:<|"|>text<|"|>,other:[1,true]}`. Keys are bare, and a token stands for the quotes."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from shoal.api.parsers.call_syntax import MAX_NESTING, ToolCallSink, literal_to_json, name_arguments, to_json
from shoal.api.parsers.cursor import WHITESPACE_CHARACTERS, MalformedCallError, ParseCoroutine, TextCursor
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.schema_options import Json, get_list, get_properties
from shoal.api.parsers.value_grammar import ValueGrammar, repeat
from shoal.api.protocol.openai import FunctionDefinition

QUOTE = '<|"|>'

_BARE_KEY = r'[^\s:,<"{}\[\]]([^\n:,<"{}\[\]]*[^\s:,<"{}\[\]])?'


@dataclass(frozen=True)
class Gemma4Syntax:
    """A call that is the name, and then the arguments as an object in Gemma 4's notation."""

    is_self_delimiting = True

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        yield from cursor.skip()
        sink.begin_call((yield from cursor.read_name()))
        yield from cursor.expect("{")
        yield from _read_members(cursor, sink.add_arguments, depth=0)

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        return f"{builder.literal(tool.name)} {_Gemma4Grammar(builder, tool).build_arguments()}"

    def write(self, name: str, arguments: object) -> str:
        return name + _write_value(name_arguments(arguments))


class _Gemma4Grammar(ValueGrammar):
    """Spells a schema's values in Gemma 4's notation."""

    def _spell_constant(self, value: object) -> str:
        return self._builder.literal(_write_value(value))

    def _spell_string(self, patterns: list[str], may_be_empty: bool) -> str:
        quote = self._builder.literal(QUOTE)
        text = self._builder.nonempty_text_until(QUOTE, patterns)
        return f"{quote} ({text} | {quote})" if may_be_empty else f"{quote} {text}"

    def _spell_scalar(self, json_rule: str) -> str:
        return json_rule

    def _spell_array(self, item: str, at_least: int, at_most: int | None) -> str:
        if at_most == 0:
            return '"[" "]"'
        further = repeat(f'"," {item}', max(at_least - 1, 0), at_most and at_most - 1)
        return f'"[" ({item} {further}){"" if at_least else "?"} "]"'

    def _spell_object(self, schema: Json) -> str:
        properties = get_properties(schema)
        others = schema.get("additionalProperties", True)
        if not properties and others is not False:
            member = f'/{_BARE_KEY}/ ":" {self._rule_for(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        required = get_list(schema, "required")
        members = [
            (f"{self._builder.literal(_write_key(key))} {self._rule_for(properties[key])}", key in required)
            for key in sorted(properties, key=str.lower)  # the order in which the model was trained to write them
        ]
        return f'"{{" {self._builder.members_in_order(members, ",")} "}}"'


def _read_members(cursor: TextCursor, emit: Callable[[str], None], depth: int) -> ParseCoroutine[None]:
    """Reads an object from after its opening brace, and emits it as JSON, one member at a time."""
    opening = "{"
    while not (yield from cursor.accept("}")):
        key = yield from _read_key(cursor)
        value = yield from _read_value(cursor, depth + 1)
        emit(f"{opening}{to_json(key)}: {value}")
        opening = ", "
        if not (yield from cursor.accept(",")):
            yield from cursor.expect("}")
            break
    emit("{}" if opening == "{" else "}")


def _read_key(cursor: TextCursor) -> ParseCoroutine[str]:
    if (yield from cursor.accept(QUOTE)):
        key = yield from _read_quoted(cursor)
    else:
        key = (yield from cursor.read_name(ends=":,<{}")).strip(WHITESPACE_CHARACTERS + '"')
    yield from cursor.expect(":")
    return key


def _read_value(cursor: TextCursor, depth: int) -> ParseCoroutine[str]:
    """Reads one value, and returns it as JSON."""
    if depth > MAX_NESTING:
        raise MalformedCallError
    if (yield from cursor.accept(QUOTE)):
        return to_json((yield from _read_quoted(cursor)))
    pieces: list[str] = []
    if (yield from cursor.accept("{")):
        yield from _read_members(cursor, pieces.append, depth)
        return "".join(pieces)
    if (yield from cursor.accept("[")):
        while not (yield from cursor.accept("]")):
            pieces.append((yield from _read_value(cursor, depth + 1)))
            if not (yield from cursor.accept(",")):
                yield from cursor.expect("]")
                break
        return f"[{', '.join(pieces)}]"
    yield from cursor.skip()
    yield from cursor.read_value(pieces.append, "\"'")  # the model sometimes writes ordinary quotes
    return literal_to_json("".join(pieces))


def _read_quoted(cursor: TextCursor) -> ParseCoroutine[str]:
    """Reads a string from after its opening quote."""
    pieces: list[str] = []
    yield from cursor.read_until([QUOTE], pieces.append)
    yield from cursor.expect(QUOTE)
    return "".join(pieces)


def _write_key(key: str) -> str:
    return f"{key}:" if re.fullmatch(_BARE_KEY, key) else f"{QUOTE}{key}{QUOTE}:"


def _write_value(value: object) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    if isinstance(value, dict):
        members = (_write_key(key) + _write_value(value[key]) for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    return to_json(value)
