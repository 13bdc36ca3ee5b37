"""A narrowed schema admits nothing that the original does not, by an independent validator."""

import itertools
import random

from jsonschema import Draft202012Validator as Validator

from shoal.api.grammar.constraints import build_json_grammar

SCALARS = [None, True, False, 0, 1, 1.0, 2.5, 7, "", "x", "y"]
VALUES = [*SCALARS, [], {}, *({key: value} for key in "abc" for value in SCALARS)]
VALUES += [{"a": a, "b": b} for a, b in itertools.product([None, True, 1, "x", "y"], repeat=2)]


def random_schema(rng, depth):
    def some(count):
        return [random_schema(rng, depth - 1) for _ in range(count)]

    makers = {
        "type": lambda: rng.sample(["object", "integer", "number", "boolean", "null"], rng.randint(1, 2)),
        "enum": lambda: rng.sample(SCALARS, 3),
        "required": lambda: rng.sample("ab", rng.randint(1, 2)),
        "minimum": lambda: 1,
        "additionalProperties": lambda: False,
    }
    if depth:
        makers |= {key: lambda: some(rng.randint(2, 4)) for key in ("oneOf", "anyOf", "allOf")}
        makers |= {key: lambda: some(1)[0] for key in ("not", "if", "then", "else")}
        makers["properties"] = lambda: dict(zip("ab", some(rng.randint(1, 2)), strict=False))
        makers["dependentSchemas"] = lambda: {"a": some(1)[0]}
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(1, 4))}


def test_narrowing_admits_no_invalid_value():
    rng, changed, kept = random.Random(0), 0, 0
    for _ in range(400):
        schema = random_schema(rng, 2)
        narrowed = build_json_grammar(schema, True)["json_schema"]
        del narrowed["x-guidance"]
        if narrowed != schema and "pattern" not in str(narrowed):  # those are in Rust's syntax, and tried in the engine
            admitted = list(filter(Validator(narrowed).is_valid, VALUES))
            assert all(map(Validator(schema).is_valid, admitted)), schema
            changed, kept = changed + 1, kept + bool(admitted)
    assert changed > 100 and kept > changed / 3
