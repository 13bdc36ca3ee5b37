"""Prepares tools for Kimi's chat templates as its own tokenizer does, whose code is never run.

That sorts every key, and from K2.5 on it also declares the tools in TypeScript, as the model was trained to read them.
"""

import contextlib
import json
from typing import Any

Json = dict[str, Any]

_INDENT = "  "
# How a type is written when it is one of a list of types.
_LISTED_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LISTED_TYPES |= {name: name for name in ("string", "number", "boolean", "null")}
# The limits that a comment repeats, for each type.
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def kimi_tool_variables(tools: Any) -> Json:
    """Returns the template's variables for these tools. One that TypeScript cannot declare leaves them all in JSON."""
    variables = {"tools": json.loads(json.dumps(tools, sort_keys=True))}
    with contextlib.suppress(LookupError, TypeError, AttributeError, RecursionError):  # no schema has been checked
        functions = [tool["function"] for tool in variables["tools"]]
        declarations = "\n".join(_FunctionDeclaration(function).write() for function in functions)
        variables["tools_ts_str"] = f"# Tools\n\n## functions\nnamespace functions {{\n{declarations}\n}}\n"
    return variables


class _FunctionDeclaration:
    """Writes one function as a TypeScript type, after the interfaces that it refers to."""

    def __init__(self, function: Json) -> None:
        self._function = function
        self._parameters = function.get("parameters") or {}
        self._definitions = self._parameters.get("$defs") or {}
        self._refers_to_itself = False

    def write(self) -> str:
        """Returns the declaration. Raises LookupError for a schema that has no type, or a reference to nowhere."""
        parts = []
        argument = self._write_object(self._parameters, "")
        if self._refers_to_itself:
            fields = [self._write_field(self._parameters, name, _INDENT) for name in self._parameters["properties"]]
            parts.append(f"interface parameters {_braced(fields, '')}")
            argument = "parameters"
        for name, schema in self._definitions.items():
            parts.append(f"{_comment(schema.get('description'), '')}interface {name} {self._write_type(schema, '')}")
        description = _comment(self._function.get("description"), "")
        parts.append(f"{description}type {self._function['name']} = (_: {argument}) => any;")
        return "\n".join(parts)

    def _write_type(self, schema: Any, indent: str) -> str:
        if schema is False:
            return "null"
        if schema is True or schema == {}:
            return "any"
        if "$ref" in schema:
            return self._write_reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._write_type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_LISTED_TYPES[name] for name in kind)
        if kind == "object":
            return self._write_object(schema, indent)
        if kind == "array":
            return self._write_array(schema.get("items") or True, indent)
        return "number" if kind == "integer" else str(kind)

    def _write_reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_itself = True
            return "parameters"
        name = target.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise LookupError(target)
        return name

    def _write_array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _describe(item, inner):
            return f"Array<\n{comments}{inner}{self._write_type(item, inner)}\n{indent}>"
        return f"Array<{self._write_type(item, indent)}>"

    def _write_object(self, schema: Json, indent: str) -> str:
        inner = indent + _INDENT
        required = schema.get("required", [])
        names = sorted(schema.get("properties", {}), key=lambda name: name not in required)
        fields = [self._write_field(schema, name, inner) for name in names]
        others = schema.get("additionalProperties")
        if others is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._write_type(others, inner)}")
        return _braced(fields, indent)

    def _write_field(self, owner: Json, name: str, indent: str) -> str:
        schema = owner["properties"][name]
        comments = _describe(schema, indent)
        default = schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            written = repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            comments += _comment(f"Default: {written}", indent)
        optional = "" if name in owner.get("required", []) else "?"
        return f"{comments}{indent}{name}{optional}: {self._write_type(schema, indent)}"


def _describe(schema: Any, indent: str) -> str:
    """Returns the comment lines with a schema's description and limits."""
    if isinstance(schema, bool):
        return ""
    comments = _comment(schema.get("description"), indent)
    if schema.keys().isdisjoint({"$ref", "anyOf", "enum"}):
        limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(str(schema.get("type")), ()) if key in schema]
        comments += f"{indent}// {', '.join(limits)}\n" if limits else ""
    return comments


def _comment(text: str | None, indent: str) -> str:
    if not text:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
