"""Describes the public surface as one fact per line, for tests/test_surface.py.

After a release, renew the pin: `python -m tests.support.surface > tests/test_surface.txt`.
"""

import dataclasses
import enum
import inspect
import re
import tempfile
from importlib import import_module
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from outbox import Admin
from outbox.cli import cli
from outbox.leader import PrometheusCollector
from outbox.local.servers import Mongod
from outbox.settings import DEFAULTS, Settings
from tests.web.server import ADMIN_TOKEN, Server

MODULES = ("outbox", "outbox.leader", "outbox.leader.contract", "outbox.testing", "recovery")
PROTOCOLS = ("__aenter__", "__call__", "__enter__", "__iter__")
PLAIN = (type(None), bool, int, float, str, tuple)
NEEDS = " needs "


def surface(settings):
    """A fact that holds ` needs ` is a demand on the caller. Every other fact is an offer."""
    parts = (_python(settings), _command("outbox", cli), _settings(), _tasks(), _http(settings))
    return {fact for part in parts for fact in part}


def _python(settings):
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from _object(f"python {module.__name__}.{name}", getattr(module, name))
    with Admin.connect(settings) as admin:
        for name, group in vars(admin).items():
            if not name.startswith("_"):
                yield from _members(f"python outbox.Admin.{name}", type(group))


def _object(path, value):
    yield path
    if inspect.isclass(value):
        yield from _members(path, value)
        if issubclass(value, BaseException):
            yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-2])
        if inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum):
            yield from _signature(path, value)
    elif inspect.isroutine(value):
        yield from _signature(path, value)


def _members(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("outbox", "recovery"))]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in names:
        if name in PROTOCOLS or not name.startswith("_"):
            yield f"{path}.{name}"
            if inspect.isroutine(member := getattr(cls, name, None)) and callable(member):
                yield from _signature(f"{path}.{name}", member)


def _signature(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"{path} is async"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{path} takes {p.kind.description} arguments"
            continue
        if p.kind != p.KEYWORD_ONLY:
            yield f"{path} takes {p.name} at position {position}"
        if p.kind != p.POSITIONAL_ONLY:
            yield f"{path} takes {p.name}="
        if p.default is p.empty:
            yield f"{path}{NEEDS}{p.name}"
        elif type(p.default) in PLAIN and p.default is not None:
            yield f"{path} defaults to {p.name}={p.default!r}"


def _command(path, command):
    yield f"command {path}"
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"command {path} takes argument {position}"
        if argument.required:
            yield f"command {path}{NEEDS}argument {position}"
    for option in (p for p in command.params if isinstance(p, click.Option)):
        for flag in option.opts + option.secondary_opts:
            yield f"command {path} takes {flag}{'' if option.is_flag else ' VALUE'}"
            if option.multiple:
                yield f"command {path} takes {flag} many times"
            for choice in getattr(option.type, "choices", ()):
                yield f"command {path} takes {flag} {choice}"
        if option.required:
            yield f"command {path}{NEEDS}{option.opts[0]}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name))


def _settings():
    defaults = Settings()
    for name in DEFAULTS:
        value = getattr(defaults, name)
        value = value.get_secret_value() if hasattr(value, "get_secret_value") else value
        yield f"setting OUTBOX_{name.upper()} defaults to {value!r}"


def _tasks():
    import tasks

    yield from (f"python tasks.{name}" for name in tasks.__all__)
    yield from (f"task {name}" for name in tasks.app.tasks if not name.startswith("celery."))


def _http(settings):
    server = Server(settings.changed(api_token=ADMIN_TOKEN))
    try:
        client = server.client(ADMIN_TOKEN)
        document, scrape = client.get("openapi.json").json(), client.get("/metrics").text
        yield from _routes(server._server.config.app.routes)
    finally:
        server.stop()
    yield from _operations(document)
    for family in (*text_string_to_metric_families(scrape), *PrometheusCollector().collect()):
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            if not sample.name.startswith("outbox_leader_"):  # these depend on earlier elections
                labels = ",".join(f"{name}={text}" for name, text in sorted(sample.labels.items()))
                yield f"metric {sample.name}{{{labels}}}"


def _routes(routes):
    from fastapi.routing import iter_route_contexts

    for route in iter_route_contexts(routes):
        for method in (route.methods or set()) - {"HEAD"}:
            yield f"route {method} {_unnamed(route.path)}"


def _operations(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            name = f"api {method.upper()} {_unnamed(path)}"
            yield name
            for parameter in operation.get("parameters", ()):
                if parameter["in"] != "path":
                    yield f"{name} takes {parameter['in']} {parameter['name']}"
            for field in _body(document, operation.get("requestBody", {})):
                yield f"{name} takes {field}"
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{name} answers {status}"
                    yield from (f"{name} gives {field}" for field in _body(document, response))


def _body(document, message):
    schema = message.get("content", {}).get("application/json", {}).get("schema", {})
    return _fields(document, schema, depth=2)


def _fields(document, schema, depth):
    if reference := schema.get("$ref"):
        schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    inner = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    for part in inner + ([schema["items"]] if "items" in schema else []):
        yield from _fields(document, part, depth)
    for name, part in schema.get("properties", {}).items() if depth else ():
        yield f".{name}"
        yield from (f".{name}{field}" for field in _fields(document, part, depth - 1))


def _unnamed(path):
    return re.sub(r"\{[^}]*\}", "{}", path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Mongod(Path(folder)) as mongod:
        print(*sorted(surface(Settings(mongo_url=mongod.url, mongo_timeout=60))), sep="\n")
