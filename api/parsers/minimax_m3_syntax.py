"""MiniMax M3's calls, in which each value is an XML element, and one token stands before every tag.

An element is named by its key, or `item` in an array. Its text has no quotes, so only the schema tells a number from a
string, or an empty array from an empty object. A property that is null is left out.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import TypeAlias

from shoal.api.parsers.call_syntax import (
    MAX_NESTING,
    ToolCallSink,
    from_json,
    literal_to_json,
    name_arguments,
    to_json,
)
from shoal.api.parsers.cursor import MINIMAX_TOKEN, MalformedCallError, ParseCoroutine, TextCursor
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.schema_options import Json, allows_null, get_list, get_properties, list_options
from shoal.api.parsers.value_grammar import ValueGrammar, has_type, repeat
from shoal.api.protocol.openai import FunctionDefinition

Children: TypeAlias = list[tuple[str, "Element"]]
Element: TypeAlias = str | Children  # an element's text, or its children with their names

_NAME = r"[^\s<>\/]([^\n<>]*[^\s<>])?"
_STRING_KEYWORDS = {"enum", "pattern", "minLength", "maxLength"}


@dataclass(frozen=True)
class MiniMaxM3Syntax:
    """A call that is the name, then an element for each argument, and then the closing tag of the call."""

    is_self_delimiting = True

    def read(self, cursor: TextCursor, sink: ToolCallSink) -> ParseCoroutine[None]:
        root = sink.begin_call((yield from cursor.read_name())).arguments_schema
        yield from cursor.expect('">')
        children = yield from _read_element(cursor, "invoke", sink.is_grammar_enforced, depth=0)
        if isinstance(children, str) and children.strip():
            raise MalformedCallError
        sink.add_arguments(to_json(_decode_object(_children_of(children) or [], root, root)))

    def build_rule(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> str:
        head = builder.literal(f'{tool.name}">')
        return f"{head} {_MiniMaxM3Grammar(builder, tool).build_arguments()} {builder.literal('</invoke>')}"

    def write(self, name: str, arguments: object) -> str:
        return f'{name}">{_write_element(_encode(name_arguments(arguments)))}{MINIMAX_TOKEN}</invoke>'


class _MiniMaxM3Grammar(ValueGrammar):
    """Spells a schema's values as the insides of elements. Each ends with the token before the closing tag."""

    @property
    def _token(self) -> str:
        return self._builder.literal(MINIMAX_TOKEN)

    def _options_of(self, schema: object) -> list[Json]:
        options = super()._options_of(schema)
        if any(map(_is_free_string, options)):  # which spells every other scalar too
            return [option for option in options if option.get("type") not in ("integer", "number", "boolean")]
        return options

    def _spell_constant(self, value: object) -> str:
        return f"{self._builder.literal(_write_element(_encode(value)))} {self._token}"

    def _spell_string(self, patterns: list[str], may_be_empty: bool) -> str:
        text = self._builder.nonempty_text_until(MINIMAX_TOKEN, patterns)
        return f"{text} | {self._token}" if may_be_empty else text

    def _spell_scalar(self, json_rule: str) -> str:
        return f"{json_rule} {self._token}"

    def _spell_array(self, item: str, at_least: int, at_most: int | None) -> str:
        return f"{repeat(self._spell_element('item', item), at_least, at_most)} {self._token}"

    def _spell_object(self, schema: Json) -> str:
        properties = get_properties(schema)
        others = schema.get("additionalProperties", True)
        if not properties and others is not False:
            # No grammar can make the closing tag repeat a free name, so the reader then does not compare the two.
            return f"({self._token} /<{_NAME}>/ {self._rule_for(others)} /<\\/{_NAME}>/)* {self._token}"
        required = get_list(schema, "required")
        members = []
        for key, member in properties.items():
            if not re.fullmatch(_NAME, key):
                raise self._refusal("a name that is no XML tag")
            is_required = key in required and not allows_null(member, self._root)
            members.append((self._spell_element(key, self._rule_for(member)), is_required))
        return f"{self._builder.members_in_order(members, '')} {self._token}"

    def _spell_element(self, name: str, inside: str) -> str:
        return f"{self._token} {self._builder.literal(f'<{name}>')} {inside} {self._builder.literal(f'</{name}>')}"


def _read_element(cursor: TextCursor, name: str, is_enforced: bool, depth: int) -> ParseCoroutine[Element]:
    """Reads an element from after its opening tag to the end of its closing tag."""
    if depth > MAX_NESTING:
        raise MalformedCallError
    pieces: list[str] = []
    children: Children = []
    while True:
        yield from cursor.read_until([MINIMAX_TOKEN], pieces.append)
        yield from cursor.expect(f"{MINIMAX_TOKEN}<")
        tag = yield from cursor.read_name(ends="<>\n")
        yield from cursor.expect(">")
        if tag.startswith("/"):
            break
        children.append((tag, (yield from _read_element(cursor, tag, is_enforced, depth + 1))))
    text = "".join(pieces)
    if (tag != f"/{name}" and not is_enforced) or (children and text.strip()):
        raise MalformedCallError
    return children or text


def _decode(element: Element, schema: object, root: Json) -> object:
    """Returns an element's value, by the first of the schema's alternatives that it fits, or else by its looks."""
    options = list_options(schema, root)
    for option in options:
        for value in get_list(option, "enum"):
            if _encode(value) == element and has_type(value, option.get("type")):
                return value
    types = [option.get("type") for option in options if "enum" not in option]
    if element in ("null", "None") and "null" in types:
        return None
    if isinstance(element, str) and any(map(_is_free_string, options)):
        return element
    if element == "" and "null" in types:
        return None
    children = _children_of(element)
    if children is not None:
        for option in options:
            if option.get("type") == "array" and _are_items(children):
                return [_decode(child, option.get("items"), root) for _, child in children]
            if option.get("type") == "object" and _fits_object(children, option, root):
                return _decode_object(children, option, root)
    if isinstance(element, list):
        if _are_items(element):
            return [_decode(child, True, root) for _, child in element]
        return _decode_object(element, options[0] if options else {}, root)
    with contextlib.suppress(MalformedCallError):
        value = from_json(literal_to_json(element.strip()))
        if "string" not in types or any(has_type(value, kind) for kind in types if kind != "string"):
            return value
    return element


def _decode_object(children: Children, schema: Json, root: Json) -> Json:
    properties = get_properties(schema)
    others = schema.get("additionalProperties")
    decoded = {key: _decode(child, properties.get(key, others), root) for key, child in children}
    for key, member in properties.items():
        if key not in decoded and key in get_list(schema, "required") and allows_null(member, root):
            decoded[key] = None
    return decoded


def _fits_object(children: Children, schema: Json, root: Json) -> bool:
    """Returns whether elements have the names and the constants that an object's schema asks for."""
    given = dict(children)
    properties = get_properties(schema)
    if schema.get("additionalProperties") is False and not given.keys() <= properties.keys():
        return False
    for key, member in properties.items():
        options = list_options(member, root)
        if key not in given:
            if key in get_list(schema, "required") and not allows_null(member, root):
                return False
        elif all("enum" in option for option in options):
            constants = [_encode(value) for option in options for value in get_list(option, "enum")]
            if given[key] not in constants:
                return False
    return True


def _children_of(element: Element) -> Children | None:
    """Returns an element's children, or None if it has text in their place."""
    if isinstance(element, list):
        return element
    return None if element.strip() else []


def _are_items(children: Children) -> bool:
    return all(name == "item" for name, _ in children)


def _is_free_string(option: Json) -> bool:
    return option.get("type") == "string" and _STRING_KEYWORDS.isdisjoint(option)


def _encode(value: object) -> Element:
    if isinstance(value, dict):
        return [(key, _encode(member)) for key, member in value.items() if member is not None] or ""
    if isinstance(value, list):
        return [("item", _encode(item)) for item in value] or ""
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)


def _write_element(element: Element) -> str:
    if isinstance(element, str):
        return element
    return "".join(f"{MINIMAX_TOKEN}<{name}>{_write_element(child)}{MINIMAX_TOKEN}</{name}>" for name, child in element)
