"""The OpenAPI document, with our problems in place of FastAPI's own errors."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from outbox.web.problems import MEDIA_TYPE, Problem

_SCHEMAS = "#/components/schemas/"
_PROBLEMS = {
    "400": "The request is not acceptable. Nothing was written.",
    "401": "The token is missing, unknown, revoked or expired.",
    "403": "The token has no right to this.",
    "404": "Something that the request names does not exist in this tenant.",
    "408": "The body took too long to arrive.",
    "409": "It exists already, or its state rules this out.",
    "413": "A size is over its limit.",
    "429": "The tenant publishes or tests faster than its limit. Wait for `Retry-After` seconds.",
    "503": "MongoDB is away, or the server is not set up for this. Try again.",
}


def describe(app: FastAPI, prefix: str) -> dict[str, Any]:
    document = get_openapi(
        title="Outbox", version=version("celery-mongo-outbox"), routes=app.routes
    )
    paths = {path: item for path, item in document["paths"].items() if path.startswith(prefix)}
    content = {MEDIA_TYPE: {"schema": {"$ref": f"{_SCHEMAS}Problem"}}}
    for operation in (operation for item in paths.values() for operation in item.values()):
        operation["responses"].pop("422", None)
        for status in _PROBLEMS:
            operation["responses"][status] = {"$ref": f"#/components/responses/{status}"}
        for parameter in operation.get("parameters", ()):
            # A query can leave a parameter out, but has no null.
            schema = parameter["schema"]
            parameter["schema"] = schema.pop("anyOf", [{}])[0] | schema
    components = document["components"]
    problem = Problem.model_json_schema(ref_template=_SCHEMAS + "{model}")
    components["schemas"] |= problem.pop("$defs") | {"Problem": problem}
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for schema in components["schemas"].values():
        for field in schema.get("properties", {}).values():
            # Generators of TypeScript take a field with a default for one that is always there.
            if (default := field.pop("default", None)) is not None:
                note = f"By default `{json.dumps(default)}`."
                field["description"] = f"{field.get('description', '')} {note}".lstrip()
    components["responses"] = {
        status: {"description": meaning, "content": content}
        for status, meaning in _PROBLEMS.items()
    }
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"paths": paths, "security": [{"token": []}]}
