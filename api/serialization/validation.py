"""Turns the bytes of a body into a validated schema, or into a 400 that names the field."""

import codecs
import contextlib
import difflib
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.serialization import json_reader

MAX_NESTING = 64
# Validating holds the GIL, and a few bytes of JSON can stand for a large object or an error.
MAX_BRACKETS = 1_000_000
MAX_KEYS = 16_384
_COSTLY_FIELDS = {"tools", "response_format", "structured_outputs", "guided_json", "json_schema"}
_COSTLY_FIELDS |= {"documents", "items", "text_2", "data_2"}
_CONTAINERS = {dict, list}
_MAX_CHEAP_CHOICES = 16
# The memory that a body takes once it is decoded and validated, for each of these bytes in it.
_MEMORY_PER_BYTE = {b",": 48, b'"': 30, b"[": 100, b"{": 600}
_MAX_GROWTH = 40  # a decoded body takes at most this many times its size

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class _TimeoutField(msgspec.Struct):
    """Decodes only the `timeout` of a body."""

    timeout: float | None = None


@dataclass(frozen=True)
class BodyScan:
    """The facts about a large body that can be read from its bytes before they are decoded."""

    memory_bytes: int  # an upper estimate of the memory that preparing it takes
    timeout: float | None  # in seconds
    has_images: bool


def scan_body(body: bytes | bytearray) -> BodyScan:
    """Estimates a body's memory, and finds its timeout and whether it has images, without decoding it all."""
    character_bytes = 1 if body.isascii() and b"\\u" not in body else 4
    memory = 2 * character_bytes * len(body)  # each text, and a prompt that is made of it
    for start in range(0, len(body), json_reader.DECODE_CHUNK_BYTES):
        part = body[start : start + json_reader.DECODE_CHUNK_BYTES]
        memory += sum(size * part.count(mark) for mark, size in _MEMORY_PER_BYTE.items())
    timeout = None
    if b'"timeout"' in body:
        with contextlib.suppress(ValueError, RecursionError):  # `parse_json` or the schema will say what is wrong
            timeout = msgspec.json.decode(_without_bom(body), type=_TimeoutField).timeout
    return BodyScan(min(memory, _MAX_GROWTH * len(body)), timeout, b'"image_url"' in body or b'"image_data"' in body)


def _without_bom(body: bytes | bytearray) -> bytes | bytearray:
    return body[len(codecs.BOM_UTF8) :] if body.startswith(codecs.BOM_UTF8) else body


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    """Decodes a body that must be a JSON object, within the limits above.

    NaN, Infinity and lone surrogates are refused.
    """
    too_deep = ApiError(f"the body is nested more than {MAX_NESTING} levels deep")
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        raise ApiError(f"the body has more than {MAX_BRACKETS} opening brackets and braces")
    try:
        content = json_reader.decode(_without_bom(body))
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


def is_costly_to_prepare(content: dict[str, Any]) -> bool:
    """Returns whether preparing a body may be slow for its size, as with schemas and pairs of texts."""
    sampling = content.get("sampling_params")
    if not _COSTLY_FIELDS.isdisjoint(content) or "json_schema" in str(sampling):
        return True
    copies = (sampling if isinstance(sampling, dict) else content).get("n")
    prompts = max(_count_prompts(content.get(key)) for key in ("prompt", "text", "input", "input_ids"))
    return isinstance(sampling, list) or prompts * (copies if isinstance(copies, int) else 1) > _MAX_CHEAP_CHOICES


def _count_prompts(given: object) -> int:
    return len(given) if isinstance(given, list) and given and not isinstance(given[0], int) else 1


def may_fetch_images(content: dict[str, Any]) -> bool:
    """Returns whether preparing a small body may wait for another host, or unpack a large image."""
    return bool(content.get("image_data")) or "'image_url'" in str(content.get("messages"))


def validate_body(schema: type[SchemaT], content: dict[str, Any]) -> SchemaT:
    """Validates a body, or raises ApiError for its first mistake. A field set to null counts as left out."""
    try:
        return schema.model_validate({key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        field_path = ".".join(str(part)[:60] for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            close = difflib.get_close_matches(field_path, schema.model_fields, n=1, cutoff=0.8)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ApiError(
                f"the field {quote_for_error(field_path)} is not supported{hint}", param=field_path
            ) from None
        raise ApiError(f"{field_path}: {problem}" if field_path else problem, param=field_path or None) from None
