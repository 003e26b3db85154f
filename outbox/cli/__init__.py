"""The `outbox` command. Only the chosen command loads, and what is heavy only when it runs."""

import io
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module

import click

from outbox.cli.failures import Commands

# Each command is the function of its name, in this module of the package.
_MODULES = {
    "apply": "apply",
    "audit-log": "audit_log",
    "cancel": "replay",
    "demo": "servers",
    "dev": "servers",
    "discard": "remove",
    "doctor": "status",
    "endpoint": "endpoint",
    "erase-payload": "remove",
    "event-type": "event_type",
    "events": "events",
    "exchange": "exchange",
    "init": "status",
    "listen": "listen",
    "publish": "publish",
    "replay": "replay",
    "serve": "servers",
    "show": "events",
    "source": "source",
    "status": "status",
    "tail": "tail",
    "task": "task",
    "tenant": "tenant",
    "token": "token",
}


class _OnDemand(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module = import_module(f"{__name__}.{_MODULES[name]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


@click.group(
    cls=Commands, commands=_OnDemand(), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="celery-mongo-outbox")
def cli() -> None:
    """A transactional outbox for MongoDB, delivered through Celery."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not be UTF-8.
    cli(prog_name="outbox")
