"""Rewrites the keywords that no grammar has, which all say what a value must not be: not, if, oneOf and dependencies.

Whatever fits the result fits the original. The reverse may fail, since only some ways to break a schema are known here.
Where none is, the keyword stays, and llguidance has its own try.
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
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_BUDGET, _BUDGET_FOR_EACH = 1 << 21, 150  # characters of schemas to compare: in all, and for each of the root's
_LISTS, _LONGEST = ("enum", "required"), 256
_WAYS = 3  # to break a schema, that are offered: they multiply


class SchemaNarrower:
    def __init__(self, root: Json, size: int) -> None:
        self._root, self._budget = root, min(_BUDGET, _BUDGET_FOR_EACH * size)
        self.has_unresolved_one_of = False  # whose options must then stay as they are

    def __call__(self, schema: Json) -> Json:
        """Of one schema within the root, before those within it."""
        for keywords, rewrite in (
            (("not",), self._not),
            (("if", "then", "else"), self._if),
            (("oneOf",), self._one_of),
            (("dependencies", "dependentRequired", "dependentSchemas"), self._dependencies),
        ):
            if schema.keys() & keywords and "$ref" not in schema:
                # What is no schema at all is left for llguidance to name.
                with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError, RecursionError):
                    parts = [*schema.get("allOf", ()), *rewrite(schema)]
                    schema = {key: value for key, value in schema.items() if key not in keywords} | {
                        "allOf": parts or [{}]
                    }
        self.has_unresolved_one_of |= "oneOf" in schema
        return schema

    def _not(self, schema: Json) -> list[Any]:
        return [False if schema["not"] in ({}, True) else self._against(schema, schema["not"])]

    def _if(self, schema: Json) -> list[Any]:
        if "if" not in schema:
            return []
        met = [schema["if"], schema.get("then", {})]
        unmet = [self._against(schema, schema["if"]), schema.get("else", {})]
        return [{"anyOf": [{"allOf": met}, {"allOf": unmet}]}]

    def _one_of(self, schema: Json) -> list[Any]:
        options, own = schema["oneOf"], {key: schema[key] for key in ("type", "properties") if key in schema}
        alone = []
        for i, option in enumerate(options):
            rivals = [self._against(own | self._resolved(option), other) for other in options[:i] + options[i + 1 :]]
            few = rivals if len(options) <= _WAYS else [rival.get("anyOf", [rival])[0] for rival in rivals]
            alone.append({"allOf": [option, *filter(None, few)]})
        return [{"anyOf": alone}]

    def _dependencies(self, schema: Json) -> list[Any]:
        given = (
            schema.get(keyword, {}).items() for keyword in ("dependencies", "dependentRequired", "dependentSchemas")
        )
        return [
            {"anyOf": [{"properties": {key: False}}, {"required": need} if isinstance(need, list) else need]}
            for pairs in given
            for key, need in pairs
        ]

    def _against(self, own: Any, other: Any) -> Json:
        """What a value that fits `own` must also be, so as not to fit `other`. Raises LookupError."""
        ways = list(self._ways(own, other))
        if {} in ways:
            return {}
        return {"anyOf": ways[:_WAYS]} if len(ways) > 1 else ways[0]

    def _ways(self, own: Any, other: Any) -> Iterator[Json]:
        own, other = self._resolved(own), self._resolved(other)
        self._budget -= 100 + len(repr(own)) + len(repr(other)) if self._budget > 0 else 0
        if self._budget <= 0 or any(len(one.get(key, ())) > _LONGEST for one in (own, other) for key in _LISTS):
            raise LookupError
        kinds, theirs = _kinds(own), _kinds(other)
        if not kinds & theirs:
            yield {}
            return
        if "object" in kinds:
            surely = {} if kinds == {"object"} else {"type": "object"}
            yield from (way | surely for way in self._as_object(own, other))
        if (barred := _values(other)) is not None:
            values = _values(own) or ([True, False] if kinds == {"boolean"} else [])
            if left := [value for value in values if value not in barred]:
                yield {} if left == values else {"enum": left}
            elif "string" in kinds and not values:
                yield {"type": "string", "pattern": f"^{_none_of([v for v in barred if isinstance(v, str)])}$"}
        for bound in _OPPOSITES.keys() & other.keys() if "integer" in kinds else ():
            yield {"type": "number", _OPPOSITES[bound]: other[bound]}
        if apart := kinds - theirs - ({"number"} if "integer" in theirs else set()):
            yield {"type": sorted(apart)}
        for part in other.get("allOf", ()):
            yield from self._ways(own, part)
        if options := other.get("anyOf") or other.get("oneOf"):
            with contextlib.suppress(LookupError):
                yield {"allOf": [self._against(own, option) for option in options]}

    def _as_object(self, own: Json, other: Json) -> Iterator[Json]:
        ours, needed, theirs = own.get("properties", {}), own.get("required", []), other.get("properties", {})
        for key in theirs:
            if key in ours or not _is_closed(own):
                with contextlib.suppress(LookupError):
                    if way := self._against(ours.get(key, {}), theirs[key]):
                        if key in other.get("required", ()) or len(theirs) == 1:  # likely what tells them apart
                            yield {"required": [key], "properties": {key: way}}
                    else:
                        yield {} if key in needed else {"required": [key]}
        for key in other.get("required", ()):
            if key not in needed:
                yield {} if _is_closed(own) and key not in ours else {"properties": {key: False}}
        for key in ours if _is_closed(other) else ():
            if key not in theirs:
                yield {} if key in needed else {"required": [key]}

    def _resolved(self, schema: Any) -> Json:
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


def _values(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _kinds(schema: Json) -> set[str]:
    """That its values may have. Any number may be whole."""
    named = schema.get("type", list(_TYPES))
    kinds = {named} if isinstance(named, str) else set(named)
    if (values := _values(schema)) is not None:
        kinds = {name for name, kind in _TYPES.items() if any(type(value) is kind for value in values)}
    return kinds | ({"integer"} if "number" in kinds else set())


def _none_of(words: list[str]) -> str:
    """A pattern for every other string."""
    firsts = sorted({word[0] for word in words if word})
    escaped = [f"\\x{{{ord(first):x}}}" for first in firsts]
    options = [f"[^{''.join(escaped)}](?s:.*)" if firsts else "(?s:.+)"]
    options += (
        mark + _none_of([w[1:] for w in words if w[:1] == first]) for first, mark in zip(firsts, escaped, strict=True)
    )
    return f"(?:{'|'.join(options)}){'' if '' in words else '?'}"
