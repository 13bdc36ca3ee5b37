"""Rewrites the JSON Schema keywords that no grammar can express: not, if, oneOf and dependencies.

They all say what a value must not be. Whatever fits the result fits the original. The reverse may fail, since only some
ways to violate a schema are known here. Where none is known, the keyword stays and is left to llguidance.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_TYPES = {
    "null": type(None),
    "boolean": bool,
    "string": str,
    "array": list,
    "object": dict,
    "integer": int,
    "number": float,
}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
# The characters of schemas that may be compared: in all, and for each character of the root schema.
_MAX_BUDGET = 1 << 21
_BUDGET_PER_CHARACTER = 150
_LIST_KEYWORDS = ("enum", "required")
_MAX_LIST_LENGTH = 256
_MAX_VIOLATIONS = 3  # how many ways to violate one schema are offered, since they multiply


class SchemaNarrower:
    """Narrows the schemas within one root schema of `size` characters, within a budget of work."""

    def __init__(self, root: Json, size: int) -> None:
        self._root = root
        self._budget = min(_MAX_BUDGET, _BUDGET_PER_CHARACTER * size)
        self.has_unresolved_one_of = False  # if so, the caller must keep the original schema

    def __call__(self, schema: Json) -> Json:
        """Returns one schema with its keywords rewritten. It is called on a schema before those within it."""
        for keywords, rewrite in (
            (("not",), self._rewrite_not),
            (("if", "then", "else"), self._rewrite_if),
            (("oneOf",), self._rewrite_one_of),
            (("dependencies", "dependentRequired", "dependentSchemas"), self._rewrite_dependencies),
        ):
            if schema.keys() & keywords and "$ref" not in schema:
                # An invalid schema is left as it is, for llguidance to report.
                with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError, RecursionError):
                    parts = [*schema.get("allOf", ()), *rewrite(schema)]
                    rest = {key: value for key, value in schema.items() if key not in keywords}
                    schema = rest | {"allOf": parts or [{}]}
        self.has_unresolved_one_of |= "oneOf" in schema
        return schema

    def _rewrite_not(self, schema: Json) -> list[Any]:
        return [False if schema["not"] in ({}, True) else self._exclude(schema, schema["not"])]

    def _rewrite_if(self, schema: Json) -> list[Any]:
        if "if" not in schema:
            return []
        met = [schema["if"], schema.get("then", {})]
        unmet = [self._exclude(schema, schema["if"]), schema.get("else", {})]
        return [{"anyOf": [{"allOf": met}, {"allOf": unmet}]}]

    def _rewrite_one_of(self, schema: Json) -> list[Any]:
        options = schema["oneOf"]
        base = {key: schema[key] for key in ("type", "properties") if key in schema}
        exclusive_options = []
        for i, option in enumerate(options):
            exclusions = [
                self._exclude(base | self._resolve_refs(option), other) for other in options[:i] + options[i + 1 :]
            ]
            kept = (
                exclusions
                if len(options) <= _MAX_VIOLATIONS
                else [exclusion.get("anyOf", [exclusion])[0] for exclusion in exclusions]
            )
            exclusive_options.append({"allOf": [option, *filter(None, kept)]})
        return [{"anyOf": exclusive_options}]

    def _rewrite_dependencies(self, schema: Json) -> list[Any]:
        given = (
            schema.get(keyword, {}).items() for keyword in ("dependencies", "dependentRequired", "dependentSchemas")
        )
        return [
            {"anyOf": [{"properties": {key: False}}, {"required": need} if isinstance(need, list) else need]}
            for pairs in given
            for key, need in pairs
        ]

    def _exclude(self, base: Any, other: Any) -> Json:
        """Returns what a value that fits `base` must also fit so as to violate `other`.

        Raises LookupError if no way is known.
        """
        violations = list(self._iter_violations(base, other))
        if {} in violations:
            return {}
        return {"anyOf": violations[:_MAX_VIOLATIONS]} if len(violations) > 1 else violations[0]

    def _iter_violations(self, base: Any, other: Any) -> Iterator[Json]:
        """Yields schemas that each make a value of `base` violate `other`. An empty one means that it always does."""
        base = self._resolve_refs(base)
        other = self._resolve_refs(other)
        if self._budget > 0:
            self._budget -= 100 + len(repr(base)) + len(repr(other))
        if self._budget <= 0 or any(
            len(schema.get(key, ())) > _MAX_LIST_LENGTH for schema in (base, other) for key in _LIST_KEYWORDS
        ):
            raise LookupError
        types = _possible_types(base)
        other_types = _possible_types(other)
        if not types & other_types:
            yield {}
            return
        if "object" in types:
            object_type = {} if types == {"object"} else {"type": "object"}
            yield from (violation | object_type for violation in self._iter_object_violations(base, other))
        forbidden = _allowed_values(other)
        if forbidden is not None:
            values = _allowed_values(base) or ([True, False] if types == {"boolean"} else [])
            if remaining := [value for value in values if value not in forbidden]:
                yield {} if remaining == values else {"enum": remaining}
            elif "string" in types and not values:
                yield {
                    "type": "string",
                    "pattern": f"^{_pattern_excluding([v for v in forbidden if isinstance(v, str)])}$",
                }
        if "integer" in types:
            for bound in _OPPOSITE_BOUNDS.keys() & other.keys():
                yield {"type": "number", _OPPOSITE_BOUNDS[bound]: other[bound]}
        if disjoint_types := types - other_types - ({"number"} if "integer" in other_types else set()):
            yield {"type": sorted(disjoint_types)}
        for part in other.get("allOf", ()):
            yield from self._iter_violations(base, part)
        if options := other.get("anyOf") or other.get("oneOf"):
            with contextlib.suppress(LookupError):
                yield {"allOf": [self._exclude(base, option) for option in options]}

    def _iter_object_violations(self, base: Json, other: Json) -> Iterator[Json]:
        base_properties = base.get("properties", {})
        required = base.get("required", [])
        other_properties = other.get("properties", {})
        for key in other_properties:
            if key in base_properties or not _is_closed(base):
                with contextlib.suppress(LookupError):
                    if violation := self._exclude(base_properties.get(key, {}), other_properties[key]):
                        if (
                            key in other.get("required", ()) or len(other_properties) == 1
                        ):  # likely what tells them apart
                            yield {"required": [key], "properties": {key: violation}}
                    else:
                        yield {} if key in required else {"required": [key]}
        for key in other.get("required", ()):
            if key not in required:
                yield {} if _is_closed(base) and key not in base_properties else {"properties": {key: False}}
        if _is_closed(other):
            for key in base_properties:
                if key not in other_properties:
                    yield {} if key in required else {"required": [key]}

    def _resolve_refs(self, schema: Any) -> Json:
        """Follows `$ref` within the root to a plain schema. Raises LookupError if it cannot."""
        for _ in range(32):
            if isinstance(schema, bool):
                return {} if schema else {"enum": []}
            if "$ref" not in schema:
                return dict(schema)
            start, *path = unquote(schema["$ref"]).split("/")
            schema = {"#": self._root}[start]
            for step in path:
                schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        raise LookupError


def _is_closed(schema: Json) -> bool:
    return schema.get("additionalProperties") is False and "patternProperties" not in schema


def _allowed_values(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _possible_types(schema: Json) -> set[str]:
    """Returns the types that a schema's values may have. A number may also be an integer."""
    named = schema.get("type", list(_TYPES))
    types = {named} if isinstance(named, str) else set(named)
    values = _allowed_values(schema)
    if values is not None:
        types = {name for name, kind in _TYPES.items() if any(type(value) is kind for value in values)}
    return types | ({"integer"} if "number" in types else set())


def _pattern_excluding(words: list[str]) -> str:
    """Returns a regular expression that matches every string but these."""
    firsts = sorted({word[0] for word in words if word})
    escaped = [f"\\x{{{ord(first):x}}}" for first in firsts]
    options = [f"[^{''.join(escaped)}](?s:.*)" if firsts else "(?s:.+)"]
    options += (
        mark + _pattern_excluding([w[1:] for w in words if w[:1] == first])
        for first, mark in zip(firsts, escaped, strict=True)
    )
    return f"(?:{'|'.join(options)}){'' if '' in words else '?'}"
