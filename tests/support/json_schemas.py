"""Seeded JSON Schemas of many kinds."""

import random

NAMES = ["id", "name", "format", "items", "x y", "größe", "const", "$ref", "tags", "when", "a/b", 'q"']


def varied_schemas(count):
    rng = random.Random(0)
    return [_object(rng, 2) if i % 4 else _any(rng, 2) for i in range(count)]


def _object(rng, depth):
    names = rng.sample(NAMES, rng.randint(0, 4))
    schema = {"type": "object", "properties": {name: _any(rng, depth - 1) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.7]
    schema["additionalProperties"] = rng.choice([False, False, False, {"type": "boolean"}])
    if depth == 2 and rng.random() < 0.3:
        node = {"properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}, "required": ["next"]}
        schema["$defs"] = {"node": node | {"type": "object", "additionalProperties": False}}
        schema["properties"]["chain"] = {"$ref": "#/$defs/node"}
    return schema


def _any(rng, depth):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "title": "Free"},
        {"type": "string", "minLength": abs(low) % 4, "maxLength": 6},
        {"type": "string", "pattern": rng.choice(["^[A-Z]{2}-[0-9]{1,4}$", "^(yes|no)$", "^[a-f]+$", "^#?x{2,}$"])},
        {"type": "string", "format": rng.choice(["date", "date-time", "uuid", "ipv4", "path"])},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 900)},
        {"type": "integer", "minimum": 0, "maximum": 100, "multipleOf": 5},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 2.5},
        {"type": ["boolean", "null"]},
        {"enum": ["red", 'gr"een', "ünï", 3, None, [1]]},
        {"const": {"format": "kept"}},
    ]
    if depth <= 0 or rng.random() < 0.4:
        return rng.choice(leaves)

    def tagged(tag):
        properties = {"kind": {"const": tag}, "value": _any(rng, 0)}
        return {"type": "object", "properties": properties, "required": ["kind"], "additionalProperties": False}

    pair = {
        "type": "object",
        "properties": {"a": {"enum": ["x", "y"]}, "b": _any(rng, 0)},
        "additionalProperties": False,
    }
    makers = [
        lambda: _object(rng, 1),
        lambda: {"type": "array", "items": _any(rng, depth - 1), "minItems": abs(low) % 3, "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [_any(rng, 0), _any(rng, 0)], "items": False},
        lambda: {"anyOf": [_any(rng, depth - 1), _any(rng, depth - 1)]},
        lambda: {"oneOf": [tagged("cat"), tagged("dog")]},
        lambda: {"oneOf": [tagged("cat") | {"required": []}, tagged("dog") | {"required": []}, {"type": "null"}]},
        lambda: pair | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        lambda: pair | {"dependentRequired": {"a": ["b"]}},
        lambda: (
            pair
            | {
                "if": {"properties": {"a": {"const": "x"}}},
                "then": {"required": ["b"]},
                "else": {"not": {"required": ["b"]}},
            }
        ),
        lambda: {"type": "string", "maxLength": 2, "pattern": "^[ab]*$", "not": {"enum": ["", "a", "ab"]}},
        lambda: {"oneOf": [{"type": "integer", "maximum": low + 5}, {"type": "number", "minimum": low}]},
        lambda: {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 9}]},
        lambda: {"type": "object", "patternProperties": {"^k[0-9]$": _any(rng, 0)}, "additionalProperties": False},
    ]
    return rng.choice(makers)()
