"""Turns a tool's JSON Schema into Lark rules for a notation other than JSON, in which values nest all the same."""

import abc
import json
import re

import llguidance

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.grammar.constraints import ENFORCED_FORMATS, build_json_grammar, check_grammar_size
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.schema_options import Json, get_list, list_options
from shoal.api.protocol.openai import FunctionDefinition

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_TYPES = {"string": str, "boolean": bool, "array": list, "object": dict, "null": type(None)}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if"}
# The keywords that restrict a value of each type, and that these rules cannot enforce.
_UNENFORCED_KEYWORDS = {
    "array": {"prefixItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "unevaluatedProperties",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
    },
}
_VALUE_KEYWORDS = {"pattern", "minLength", "maxLength", *_NUMBER_KEYWORDS}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # what llguidance's regular expressions lack
_ANCHORED = re.compile(r"(\^?)(.*?)((?<!\\)\$)?", re.DOTALL)


class ValueGrammar(abc.ABC):
    """Builds the rules for the values of one tool. A subclass spells each kind of value.

    A keyword that cannot be enforced is a 400 in a strict tool, and is passed over in any other.
    """

    def __init__(self, builder: LarkGrammarBuilder, tool: FunctionDefinition) -> None:
        self._builder = builder
        self._tool = tool
        self._root = tool.arguments_schema
        self._rule_names: dict[str, str] = {}  # by the JSON of their schemas
        self._undefined: list[tuple[str, object]] = []  # the rules that are named and not yet written, with schemas
        self._size = 0

    def build_arguments(self) -> str:
        """Returns the Lark expression that matches the tool's arguments."""
        start = self._rule_for(self._root)
        while self._undefined:  # a queue and no recursion, since schemas may refer to themselves
            name, schema = self._undefined.pop()
            spelled = [rule for option in self._options_of(schema) for rule in self._spell_option(option)]
            if not spelled:
                raise self._refusal("a schema that allows no value")
            self._builder.define_rule(name, " | ".join(dict.fromkeys(spelled)))
        return start

    @abc.abstractmethod
    def _spell_constant(self, value: object) -> str:
        """Returns the expression for exactly this value."""

    @abc.abstractmethod
    def _spell_string(self, patterns: list[str], may_be_empty: bool) -> str:
        """Returns the expression for a string that matches all these Lark terminals."""

    @abc.abstractmethod
    def _spell_scalar(self, json_rule: str) -> str:
        """Returns the expression for a number or boolean, given that of its JSON."""

    @abc.abstractmethod
    def _spell_array(self, item: str, at_least: int, at_most: int | None) -> str:
        """Returns the expression for an array of items that match the rule `item`."""

    @abc.abstractmethod
    def _spell_object(self, schema: Json) -> str:
        """Returns the expression for an object."""

    def _rule_for(self, schema: object) -> str:
        """Returns the name of the rule for a schema's values."""
        key = json.dumps(schema)
        if key not in self._rule_names:
            self._size += len(key)
            check_grammar_size(self._size // 16)  # a nested schema is counted again at each level
            self._rule_names[key] = self._builder.declare_rule()
            self._undefined.append((self._rule_names[key], schema))
        return self._rule_names[key]

    def _options_of(self, schema: object) -> list[Json]:
        """Returns a schema's alternatives, each of which has an `enum` or one type."""
        options = []
        for option in list_options(schema, self._root):
            self._pass_over(option, _COMBINING_KEYWORDS)
            if "enum" in option or option.get("type") in (*_TYPES, "integer"):
                options.append(option)
            else:
                self._pass_over(option, {"type"})
                options += [option | {"type": name} for name in _TYPES]
        return options

    def _spell_option(self, option: Json) -> list[str]:
        kind = option.get("type")
        if "enum" in option:
            self._pass_over(option, _VALUE_KEYWORDS)
            return [self._spell_constant(value) for value in get_list(option, "enum") if has_type(value, kind)]
        self._pass_over(option, _UNENFORCED_KEYWORDS.get(str(kind), set()))
        if kind == "null":
            return [self._spell_constant(None)]
        if kind == "string":
            return [self._spell_string(*self._string_patterns(option))]
        if kind == "array":
            item = self._rule_for(option.get("items", True))
            return [self._spell_array(item, _get_count(option, "minItems") or 0, _get_count(option, "maxItems"))]
        if kind == "object":
            return [self._spell_object(option)]
        scalar = {key: value for key, value in option.items() if key == "type" or key in _NUMBER_KEYWORDS}
        return [self._spell_scalar(self._builder.add_subgrammar(build_json_grammar(scalar, self._tool.strict, "")))]

    def _string_patterns(self, option: Json) -> tuple[list[str], bool]:
        """Returns the terminals that a string must match, and whether it may be empty."""
        if option.get("format") in ENFORCED_FORMATS:
            self._pass_over(option, {"format"})
        shortest = _get_count(option, "minLength") or 0
        longest = _get_count(option, "maxLength")
        patterns = []
        if shortest or longest is not None:
            patterns.append(f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/")
        pattern = option.get("pattern")
        if not (isinstance(pattern, str) and _is_enforceable_pattern(pattern)):
            self._pass_over(option, {"pattern"})
            return patterns, not shortest
        parts = _ANCHORED.fullmatch(pattern)
        assert parts
        body = llguidance.regex_to_lark(parts[2], "dw")
        patterns.append(f"/{'' if parts[1] else '(?s:.*)'}(?:{body}){'' if parts[3] else '(?s:.*)'}/")
        return patterns, not shortest and bool(re.search(pattern, ""))

    def _pass_over(self, option: Json, keywords: set[str]) -> None:
        """Raises ApiError if the tool is strict and the schema has any of these keywords."""
        found = sorted(key for key in keywords & option.keys() if option[key] is not False)
        if found and self._tool.strict:
            raise self._refusal(f"this use of {found[0]}")

    def _refusal(self, what: str) -> ApiError:
        return ApiError(
            f"this model's format cannot enforce {what} in the parameters of {quote_for_error(self._tool.name)}",
            param="tools",
        )


def repeat(expression: str, at_least: int, at_most: int | None) -> str:
    """Returns the Lark expression that matches another a number of times. `at_most` is None for no limit."""
    if at_most == 0:
        return ""
    return f"({expression}){{{at_least},{'' if at_most is None else at_most}}}"


def _get_count(schema: Json, keyword: str) -> int | None:
    value = schema.get(keyword)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def has_type(value: object, kind: object) -> bool:
    """Returns whether a value has the JSON Schema type. Any value has a type that is missing or unknown."""
    if kind in ("integer", "number"):
        return type(value) is int or (isinstance(value, float) and (kind == "number" or value.is_integer()))
    return isinstance(value, _PYTHON_TYPES.get(str(kind), object))


def _is_enforceable_pattern(pattern: str) -> bool:
    """Returns whether a pattern is valid, and has no look-around and no anchors but at its ends."""
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        return False
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "x", pattern)  # without escapes and classes
    return not (_LOOK_AROUND.search(pattern) or "^" in bare[1:] or "$" in bare[:-1])
