"""From the bytes of a body to a validated schema, or a 400 that names the field."""

import codecs
import difflib
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from shoal.api.errors import ApiError, quoted

MAX_NESTING = 64
# Decoding and validating hold the GIL, and a few bytes of JSON can stand for a large object or an error.
MAX_BRACKETS = 1_000_000
MAX_KEYS = 16_384
_COSTLY = {"tools", "response_format", "structured_outputs", "guided_json", "json_schema"}
_COSTLY |= {"documents", "items", "text_2", "data_2"}
_CONTAINERS = {dict, list}

Schema = TypeVar("Schema", bound=BaseModel)


def parse_json(body: bytes) -> dict[str, Any]:
    """Strict JSON: NaN, Infinity and lone surrogates are refused."""
    too_deep = ApiError(f"the body is nested more than {MAX_NESTING} levels deep")
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        raise ApiError(f"the body has more than {MAX_BRACKETS} opening brackets and braces")
    try:
        content = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the body is not valid JSON in UTF-8 (NaN and Infinity are not JSON): {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise ApiError("the body must be a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        if any(isinstance(node, dict) and len(node) > MAX_KEYS for node in level):
            raise ApiError(f"an object in the body has more than {MAX_KEYS} keys")
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if type(child) in _CONTAINERS]
        if not level:
            return content
    raise too_deep


def is_costly(content: dict[str, Any]) -> bool:
    """Whether preparing it may take much longer than its size suggests, as with schemas and pairs of texts."""
    return not _COSTLY.isdisjoint(content) or "json_schema" in str(content.get("sampling_params"))


def may_fetch(content: dict[str, Any]) -> bool:
    """Whether preparing a small body may wait for another host, or unpack a large image."""
    return bool(content.get("image_data")) or "'image_url'" in str(content.get("messages"))


def validate(schema: type[Schema], content: dict[str, Any]) -> Schema:
    """A field set to null counts as left out."""
    try:
        return schema.model_validate({key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part)[:60] for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            close = difflib.get_close_matches(where, schema.model_fields, n=1, cutoff=0.8)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ApiError(f"the field {quoted(where)} is not supported{hint}", param=where) from None
        raise ApiError(f"{where}: {problem}" if where else problem, param=where or None) from None
