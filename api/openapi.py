"""The OpenAPI document of the routes that clients call."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import models_json_schema

from shoal.api.protocol.sessions import SessionParams
from shoal.api.responses import protocol as responses
from shoal.api.sglang_generate import GenerateBody, GeneratePromptOptions

Json = dict[str, Any]

_SHARED_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in responses.SHARED_CHAT_FIELDS.items()
}
# These two bodies are validated in parts, so their whole schemas are put together here.
RESPONSES_BODY_MODEL = create_model("Response", __base__=responses.ResponsesBody, **_SHARED_FIELDS)
GENERATE_BODY_MODEL = create_model(
    "Generate", __base__=(GenerateBody, GeneratePromptOptions), session_params=(SessionParams | None, None)
)

_STRING = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message"], "properties": {"message": _STRING}}},
}


def build_openapi_document(routes: Iterable[tuple[str, str, tuple[type[BaseModel], ...]]]) -> Json:
    """Returns the OpenAPI document. Each route is a method, a path and the bodies that it takes."""
    routes = list(routes)
    bodies = dict.fromkeys(body for _, _, route_bodies in routes for body in route_bodies)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    for schema in schemas["$defs"].values():
        schema.get("properties", {}).pop("timeout", None)  # it asks for a 504, which is no part of the contract here
    paths: dict[str, Json] = {}
    for method, path, route_bodies in routes:
        operation: Json = {
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _STRING}
                for name in re.findall(r"{(\w+)", path)
            ],
            "responses": {
                "200": {"description": "The reply; or with `stream`, server-sent events"},
                "default": {"description": "An error", "content": {"application/json": {"schema": _ERROR}}},
            },
        }
        if route_bodies:
            schema = {"anyOf": [references[body, "validation"] for body in route_bodies]}
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths.setdefault(path.replace(":path}", "}"), {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shoal", "version": version("shoal")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }
