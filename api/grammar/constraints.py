"""Converts a request's structured-output fields, under OpenAI's, vLLM's and SGLang's names, to llguidance grammars."""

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
# The white space allowed between two parts of JSON. It is enough to indent with, and too short for a model to loop in.
JSON_WHITESPACE_PATTERN = r"[ ]|\n[ \t]{0,32}"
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

ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance's formats allow the year 0, any 29 February and leap seconds, which parsers refuse.
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "(000[1-9]|00[1-9].|0[1-9]..|[1-9]...)"
_DAY = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[0-8]))|(..{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_VALID_TIME_PATTERNS = {"date": f"^{_DAY}$", "time": "^..:..:[0-5]", "date-time": f"^{_DAY}...:..:[0-5]"}
_SCHEMA_MAP_KEYWORDS = {
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
    "dependencies",
    "dependentRequired",
}
# A $ref to a keyword that narrowing would move.
_REF_INTO_NARROWED = re.compile(r'"\$ref": "[^"]*/(oneOf|not|if|then|else|depend\w+)[/"]')
_VALUE_KEYWORDS = {"const", "enum", "default", "examples"}


def _decode_schema(schema: object) -> object:
    try:
        return parse_json(schema.encode()) if isinstance(schema, str) else schema
    except ApiError as error:
        raise ValueError(str(error).replace("the body", "the schema")) from None


JsonSchema = Annotated[Json | str, BeforeValidator(_decode_schema)]  # it may come as text
ChoiceStrings = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class _StrictModel(BaseModel):
    """A schema that refuses unknown fields."""

    model_config = ConfigDict(extra="forbid")


class NamedJsonSchema(_StrictModel):
    """OpenAI's `response_format.json_schema`."""

    name: str | None = None
    description: str | None = None
    given: JsonSchema = Field({"type": "object"}, alias="schema")
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(_StrictModel):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedJsonSchema | None = None


class StructuredOutputs(_StrictModel):
    """The `structured_outputs` field, as in vLLM."""

    given: JsonSchema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: ChoiceStrings | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None  # has no effect, since there is no fallback


class StructuredOutputFields(BaseModel):
    """The fields of a body that can constrain the reply. At most one constraint may be given."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: ChoiceStrings | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None  # accepted, and has no effect
    json_schema: JsonSchema | None = None
    regex: str | None = None
    ebnf: str | None = None

    def build_grammar(self) -> str:
        """Returns the serialized grammar of a reply that is all content, or "" if nothing constrains it."""
        grammar = self.build_content_grammar()
        return json.dumps({"grammars": [grammar]}) if grammar else ""

    def build_content_grammar(self) -> Json | None:
        """Returns the grammar of the reply's content, or None. Raises ApiError if several constraints are given."""
        response_format = self.response_format
        options = self.structured_outputs
        if response_format.type == "json_schema" and not response_format.json_schema:
            raise ApiError("response_format of type json_schema needs a json_schema", param="response_format")
        whitespace = (
            "" if options.disable_any_whitespace else options.whitespace_pattern or self.guided_whitespace_pattern
        )

        def as_json(schema: Json) -> Json:
            closed = (
                _map_schemas(schema, forbid_additional_properties) if options.disable_additional_properties else schema
            )
            return build_json_grammar(closed, True, JSON_WHITESPACE_PATTERN if whitespace is None else whitespace)

        response_schema = (
            response_format.json_schema.given
            if response_format.json_schema and response_format.type == "json_schema"
            else {"type": "object"}
        )
        fields: dict[str, tuple[Any, Callable[[Any], Json]]] = {
            "response_format": (None if response_format.type == "text" else response_schema, as_json),
            "structured_outputs.json": (options.given, as_json),
            "structured_outputs.json_object": ({"type": "object"} if options.json_object else None, as_json),
            "structured_outputs.regex": (options.regex, _build_regex_grammar),
            "structured_outputs.choice": (options.choice, _build_choice_grammar),
            "structured_outputs.grammar": (options.grammar, _build_gbnf_grammar),
            "guided_json": (self.guided_json, as_json),
            "guided_regex": (self.guided_regex, _build_regex_grammar),
            "guided_choice": (self.guided_choice, _build_choice_grammar),
            "guided_grammar": (self.guided_grammar, _build_gbnf_grammar),
            "json_schema": (self.json_schema, as_json),
            "regex": (self.regex, _build_regex_grammar),
            "ebnf": (self.ebnf, _build_gbnf_grammar),
        }
        given = [name for name, (value, _) in fields.items() if value is not None]
        if len(given) > 1:
            raise ApiError(f"{given[0]} and {given[1]} both constrain the reply; give one", param=given[1])
        return next((make(value) for value, make in fields.values() if value is not None), None)


def check_grammar_size(size: int) -> None:
    """Raises ApiError if a grammar of `size` bytes is over the limit."""
    if size > MAX_GRAMMAR_BYTES:
        raise ApiError(f"the schemas or the grammar take {size} bytes or more; the limit is {MAX_GRAMMAR_BYTES}")


def build_json_grammar(schema: Json, strict: bool, whitespace: str = JSON_WHITESPACE_PATTERN) -> Json:
    """Returns the grammar of a JSON Schema. Unless it is `strict`, keywords that cannot be enforced are ignored."""
    options: Json = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    if not strict:
        options |= {"lenient": True, "coerce_one_of": True}
    text = json.dumps(schema)
    check_grammar_size(len(text))
    if strict and not _REF_INTO_NARROWED.search(text):
        narrower = SchemaNarrower(schema, len(text))
        narrowed = _map_schemas(schema, narrower)
        if not narrower.has_unresolved_one_of:
            schema = narrowed
    return {"json_schema": _map_schemas(schema, _keep_known_format) | {"x-guidance": options}}


def forbid_additional_properties(schema: Json) -> Json:
    """Closes an object schema that lists its properties to any others, unless it says that it allows them."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    listed = (
        isinstance(properties, dict) and isinstance(required, list) and all(k in list(properties) for k in required)
    )
    combined = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False} | schema if listed and not combined else schema


def extract_subschema(root: Json, schema: object) -> Json:
    """Returns a schema from within `root`, with the definitions that it refers to, so that it stands alone."""

    def relocate_ref(node: Json) -> Json:
        target = node.get("$ref")
        if isinstance(target, str) and target.startswith("#"):
            return node | {"$ref": f"#/$defs/root{target[1:]}"}
        return node

    standalone: Json = {"allOf": [schema]}
    pending = [schema]
    while pending:
        for target in re.findall(r'"\$ref": "(#[^"]*)"', json.dumps(pending.pop())):
            section, name = [*target.split("/")[1:], "", ""][:2]
            if (
                section not in ("$defs", "definitions")
                or not isinstance(root.get(section), dict)
                or name not in root[section]
            ):
                return _map_schemas({"allOf": [schema], "$defs": {"root": root}}, relocate_ref)
            if name not in standalone.setdefault(section, {}):
                standalone[section][name] = root[section][name]
                pending.append(root[section][name])
    return standalone


def _map_schemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Returns the schema with `change` applied to it, and then to every schema within it."""

    def map_value(value: object) -> object:
        if isinstance(value, list):
            return list(map(map_value, value))
        return _map_schemas(value, change) if isinstance(value, dict) else value

    def map_keyword(key: str, value: object) -> object:
        if key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            return {name: map_value(member) for name, member in value.items()}
        return value if key in _VALUE_KEYWORDS else map_value(value)

    return {key: map_keyword(key, value) for key, value in change(schema).items()}


def _keep_known_format(schema: Json) -> Json:
    """Drops a `format` that llguidance does not know, which JSON Schema allows, and tightens dates and times."""
    known = {key: value for key, value in schema.items() if key != "format" or value in ENFORCED_FORMATS}
    return (
        {"pattern": _VALID_TIME_PATTERNS[known["format"]]} | known
        if known.get("format") in _VALID_TIME_PATTERNS
        else known
    )


def _build_regex_grammar(pattern: str) -> Json:
    return {"lark_grammar": f"start: /{llguidance.regex_to_lark(pattern, 'd') or '(?:)'}/"}


def _build_choice_grammar(options: list[str]) -> Json:
    spelled = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in option) for option in options)
    return {"lark_grammar": f"start: /(?:{'|'.join(spelled)})/"}


def _build_gbnf_grammar(text: str) -> Json:
    return {"gbnf": text.removeprefix("\ufeff").replace("\r\n", "\n")}
