"""What a reply's content must be, under OpenAI's, vLLM's and SGLang's names, as one of llguidance's grammars."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import llguidance
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from shoal.api.errors import ApiError
from shoal.api.grammar.schema_narrowing import SchemaNarrower
from shoal.api.serialization.validation import parse_json

Json = dict[str, Any]

MAX_GRAMMAR_BYTES = 1 << 20
JSON_WHITESPACE_PATTERN = (
    r"[ ]|\n[ \t]{0,32}"  # between two parts of JSON. Any is enough to indent with, and no model can get lost in it
)
ANNOTATION_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$defs",
    "definitions",
    "$schema",
    "$comment",
}

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance's formats allow the year 0, any 29 February and leap seconds, which parsers refuse.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "(000[1-9]|00[1-9].|0[1-9]..|[1-9]...)"
_DAY = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_REAL_TIMES = {"date": f"^{_DAY}$", "time": "^..:..:[0-5]", "date-time": f"^{_DAY}...:..:[0-5]"}
_NAMED_SCHEMAS = {
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
    "dependencies",
    "dependentRequired",
}
_REFERS_INTO = re.compile(r'"\$ref": "[^"]*/(oneOf|not|if|then|else|depend\w+)[/"]')  # what narrowing would move
_VALUES = {"const", "enum", "default", "examples"}


def _decoded(schema: object) -> object:
    try:
        return parse_json(schema.encode()) if isinstance(schema, str) else schema
    except ApiError as error:
        raise ValueError(str(error).replace("the body", "the schema")) from None


JsonSchema = Annotated[Json | str, BeforeValidator(_decoded)]  # it may come as text
ChoiceStrings = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NamedJsonSchema(_StrictModel):
    name: str | None = None
    description: str | None = None
    given: JsonSchema = Field({"type": "object"}, alias="schema")
    strict: bool | None = None  # it is always enforced


class ResponseFormat(_StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedJsonSchema | None = None


class StructuredOutputs(_StrictModel):
    given: JsonSchema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: ChoiceStrings | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None  # there is none


class StructuredOutputFields(BaseModel):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: ChoiceStrings | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None  # a hint
    json_schema: JsonSchema | None = None
    regex: str | None = None
    ebnf: str | None = None

    def build_grammar(self) -> str:
        """Where the whole reply is content."""
        return json.dumps({"grammars": [own]}) if (own := self.build_content_grammar()) else ""

    def build_content_grammar(self) -> Json | None:
        """Raises ApiError if there are several."""
        form, own = self.response_format, self.structured_outputs
        if form.type == "json_schema" and not form.json_schema:
            raise ApiError("response_format of type json_schema needs a json_schema", param="response_format")
        spaces = "" if own.disable_any_whitespace else own.whitespace_pattern or self.guided_whitespace_pattern

        def as_json(schema: Json) -> Json:
            closed = _mapped(schema, forbid_additional_properties) if own.disable_additional_properties else schema
            return build_json_grammar(closed, True, JSON_WHITESPACE_PATTERN if spaces is None else spaces)

        formatted = form.json_schema.given if form.json_schema and form.type == "json_schema" else {"type": "object"}
        fields: dict[str, tuple[Any, Callable[[Any], Json]]] = {
            "response_format": (None if form.type == "text" else formatted, as_json),
            "structured_outputs.json": (own.given, as_json),
            "structured_outputs.json_object": ({"type": "object"} if own.json_object else None, as_json),
            "structured_outputs.regex": (own.regex, _regex),
            "structured_outputs.choice": (own.choice, _choice),
            "structured_outputs.grammar": (own.grammar, _grammar),
            "guided_json": (self.guided_json, as_json),
            "guided_regex": (self.guided_regex, _regex),
            "guided_choice": (self.guided_choice, _choice),
            "guided_grammar": (self.guided_grammar, _grammar),
            "json_schema": (self.json_schema, as_json),
            "regex": (self.regex, _regex),
            "ebnf": (self.ebnf, _grammar),
        }
        given = [name for name, (value, _) in fields.items() if value is not None]
        if len(given) > 1:
            raise ApiError(f"{given[0]} and {given[1]} both constrain the reply; give one", param=given[1])
        return next((make(value) for value, make in fields.values() if value is not None), None)


def check_grammar_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise ApiError(f"the schemas or the grammar take {size} bytes or more; the limit is {MAX_GRAMMAR_BYTES}")


def build_json_grammar(schema: Json, strict: bool, whitespace: str = JSON_WHITESPACE_PATTERN) -> Json:
    """Unless it is `strict`, keywords that cannot be enforced are passed over."""
    options: Json = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    options |= {} if strict else {"lenient": True, "coerce_one_of": True}
    check_grammar_size(len(text := json.dumps(schema)))
    if strict and not _REFERS_INTO.search(text):
        narrowed = _mapped(schema, narrower := SchemaNarrower(schema, len(text)))
        schema = schema if narrower.has_unresolved_one_of else narrowed
    return {"json_schema": _mapped(schema, _known_format) | {"x-guidance": options}}


def forbid_additional_properties(schema: Json) -> Json:
    """One that lists its properties gets no others, unless it says that it may."""
    properties, required = schema.get("properties"), schema.get("required", [])
    listed = (
        isinstance(properties, dict) and isinstance(required, list) and all(k in list(properties) for k in required)
    )
    combined = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False} | schema if listed and not combined else schema


def extract_subschema(root: Json, schema: object) -> Json:
    """A schema from within another, made to stand alone."""

    def moved(node: Json) -> Json:
        own = isinstance(target := node.get("$ref"), str) and target.startswith("#")
        return node | {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if own else node

    whole: Json = {"allOf": [schema]}
    todo = [schema]
    while todo:
        for target in re.findall(r'"\$ref": "(#[^"]*)"', json.dumps(todo.pop())):
            place, name = [*target.split("/")[1:], "", ""][:2]
            if (
                place not in ("$defs", "definitions")
                or not isinstance(root.get(place), dict)
                or name not in root[place]
            ):
                return _mapped({"allOf": [schema], "$defs": {"root": root}}, moved)
            if name not in whole.setdefault(place, {}):
                whole[place][name] = root[place][name]
                todo.append(root[place][name])
    return whole


def _mapped(schema: Json, change: Callable[[Json], Json]) -> Json:
    """With the change made to it, and to every schema in it."""

    def inner(value: object) -> object:
        if isinstance(value, list):
            return list(map(inner, value))
        return _mapped(value, change) if isinstance(value, dict) else value

    def under(key: str, value: object) -> object:
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            return {name: inner(one) for name, one in value.items()}
        return value if key in _VALUES else inner(value)

    return {key: under(key, value) for key, value in change(schema).items()}


def _known_format(schema: Json) -> Json:
    """To JSON Schema, a format is only a remark."""
    known = {key: value for key, value in schema.items() if key != "format" or value in _FORMATS}
    return {"pattern": _REAL_TIMES[known["format"]]} | known if known.get("format") in _REAL_TIMES else known


def _regex(pattern: str) -> Json:
    return {"lark_grammar": f"start: /{llguidance.regex_to_lark(pattern, 'd') or '(?:)'}/"}


def _choice(options: list[str]) -> Json:
    spelled = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in option) for option in options)
    return {"lark_grammar": f"start: /(?:{'|'.join(spelled)})/"}


def _grammar(text: str) -> Json:
    return {"gbnf": text.removeprefix("\ufeff").replace("\r\n", "\n")}
