"""The OpenAPI document as a page, which runs no script and loads nothing from anywhere."""

import json
import re
import secrets
from collections import defaultdict
from functools import cache
from importlib.resources import files
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, Template
from markupsafe import Markup, escape

Schema = dict[str, Any]


def reference_page(document: Schema, root: str) -> HTMLResponse:
    groups = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation["tags"][0]].append((method.upper(), root + path, operation))
    nonce = secrets.token_urlsafe()
    html = _template().render(document=document, groups=groups, nonce=nonce)
    policy = f"default-src 'none'; style-src 'nonce-{nonce}'; frame-ancestors 'none'"
    return HTMLResponse(html, headers={"content-security-policy": policy})


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(type=_type, prose=_prose)
    return environment.from_string((files(__package__) / "reference.html").read_text("utf-8"))


def _type(schema: Schema) -> Markup:
    """Say in a few words what a schema allows, with links to the objects that it names."""
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_type, choices))
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return Markup(" or ").join(Markup("<code>{}</code>").format(json.dumps(v)) for v in values)
    if schema.get("type") == "array":
        return Markup("a list of ") + _type(schema.get("items", {}))
    return escape(schema.get("format") or schema.get("type", "any JSON"))


def _prose(text: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
