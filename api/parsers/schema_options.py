"""Splits a JSON Schema into plain alternatives, for the call syntaxes that do not write their values as JSON."""

from typing import Any

from shoal.api.grammar.constraints import ANNOTATION_KEYWORDS

Json = dict[str, Any]

MAX_SUBSCHEMAS = 256  # those that are followed to list one schema's alternatives
UNRESOLVED = "allOf"  # the keyword that an alternative has if it allows more than the schema does


def list_options(schema: object, root: Json) -> list[Json]:
    """Returns schemas whose union is `schema`, none of which has `$ref`, `anyOf` or a list of types.

    `root` is the schema that references point into. A `const` becomes an `enum`. A `oneOf` is read as `anyOf`, and its
    options keep the keyword, with no branches, unless their types tell them apart.
    """
    options: list[Json] = []
    pending = [_merge({}, schema)]
    for _ in range(MAX_SUBSCHEMAS):
        if not pending:
            return options
        node = pending.pop()
        branches = _split(node, root)
        if branches is None:
            options.append(node)
        else:
            pending += reversed(branches)
    return options or [{UNRESOLVED: []}]


def allows_null(schema: object, root: Json) -> bool:
    """Returns whether the schema names null as one of its types or values."""
    return any(
        option.get("type") == "null" if "enum" not in option else None in get_list(option, "enum")
        for option in list_options(schema, root)
    )


def get_list(schema: Json, keyword: str) -> list[Any]:
    """Returns a keyword's list, or [] if a client gave none or something else."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def get_properties(schema: Json) -> Json:
    """Returns the schemas of an object's listed properties, and of the required ones that it does not list."""
    listed = schema.get("properties")
    properties = dict(listed) if isinstance(listed, dict) else {}
    for key in get_list(schema, "required"):
        if isinstance(key, str):
            properties.setdefault(key, schema.get("additionalProperties", True))
    return properties


def _split(node: Json, root: Json) -> list[Json] | None:
    """Returns the schemas that one combining keyword of `node` stands for, or None if it has no such keyword."""

    def without(keyword: str) -> Json:
        return {key: value for key, value in node.items() if key != keyword}

    if "$ref" in node:
        return [_merge(without("$ref"), _follow(node["$ref"], root))]
    if "const" in node:
        return [_merge(without("const"), {"enum": [node["const"]]})]
    if get_list(node, "allOf"):
        merged = without("allOf")
        for part in node["allOf"]:
            merged = _merge(merged, part)
        return [merged]
    if get_list(node, "anyOf"):
        return [_merge(without("anyOf"), branch) for branch in node["anyOf"]]
    if get_list(node, "oneOf"):
        rest = without("oneOf") if _are_disjoint(node["oneOf"], root) else node | {"oneOf": []}
        return [_merge(rest, branch) for branch in node["oneOf"]]
    if get_list(node, "type"):
        return [node | {"type": name} for name in node["type"]]
    return None


def _merge(schema: Json, other: object) -> Json:
    """Returns a schema with the keywords of both, without annotations. It is `UNRESOLVED` if they disagree on one."""
    if not isinstance(other, dict):
        return schema | {"enum": []} if other is False else schema
    added = {key: value for key, value in other.items() if key not in ANNOTATION_KEYWORDS}
    if any(schema.get(key, value) != value for key, value in added.items()):
        added[UNRESOLVED] = []
    return schema | added


def _follow(reference: object, root: Json) -> object:
    """Returns the schema that a `$ref` points to."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return {UNRESOLVED: []}
    target: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if not (isinstance(target, dict) and key in target):
            return {UNRESOLVED: []}
        target = target[key]
    return target


def _are_disjoint(branches: list[object], root: Json) -> bool:
    """Returns whether no value fits two branches, judging by their types, their constants or one constant property."""
    schemas = []
    for branch in branches:
        schema = _follow(branch["$ref"], root) if isinstance(branch, dict) and "$ref" in branch else branch
        if not isinstance(schema, dict):
            return False
        schemas.append(schema)
    types = ["number" if schema.get("type") == "integer" else schema.get("type") for schema in schemas]
    if _are_distinct_strings(types) or _are_distinct_strings([schema.get("const") for schema in schemas]):
        return True
    properties = [get_properties(schema) for schema in schemas]
    for key in get_list(schemas[0], "required"):
        tags = [listed.get(key) if isinstance(key, str) else None for listed in properties]
        is_required = all(key in get_list(schema, "required") for schema in schemas)
        if is_required and _are_distinct_strings([isinstance(tag, dict) and tag.get("const") for tag in tags]):
            return True
    return False


def _are_distinct_strings(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values) and len(set(values)) == len(values)
