"""Django's connection to MongoDB."""

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from django.db import DEFAULT_DB_ALIAS, connections

from outbox.errors import ConfigurationError


def mongo_connection(using: str | None) -> Any:
    """Return this thread's open connection for a database alias."""
    connection = connections[using or DEFAULT_DB_ALIAS]
    if connection.vendor != "mongodb":
        raise ConfigurationError(
            f"the database {connection.alias!r} is {connection.vendor}, and outbox.django needs "
            "django-mongodb-backend: name your MongoDB alias with using="
        )
    connection.ensure_connection()
    return connection


def mongo_url() -> str | None:
    """Return the default database as a URL, or None if it is not MongoDB."""
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "mongodb":
        return None
    options = connection.get_connection_params()
    host, port = options.pop("host") or "localhost", options.pop("port", None)
    scheme, _, rest = (host if "://" in host else f"mongodb://{host}").partition("://")
    address, _, query = rest.partition("?")
    authority, _, path = address.partition("/")
    login, _, hosts = authority.rpartition("@")
    if port and scheme == "mongodb":
        hosts = ",".join(_with_port(each, port) for each in hosts.split(","))
    if "username" in options:
        parts = (options.pop("username"), options.pop("password", ""))
        login = ":".join(quote(part, safe="") for part in parts)
    pairs = dict(parse_qsl(query))
    for name, value in options.items():
        if isinstance(value, str | int | float) and name not in ("tz_aware", "connect"):
            pairs[name] = str(value).lower() if isinstance(value, bool) else str(value)
    # The path of a URL also says where the user is defined, and NAME must not change that.
    if login and scheme == "mongodb" and not {"authsource", "authmechanism"} & _lowered(pairs):
        pairs["authSource"] = path or "admin"
    name = quote(connection.settings_dict["NAME"], safe="")
    url = f"{scheme}://{login}{'@' if login else ''}{hosts}/{name}"
    return f"{url}?{urlencode(pairs)}" if pairs else url


def _with_port(host: str, port: int) -> str:
    return host if ":" in host.rpartition("]")[2] else f"{host}:{port}"


def _lowered(pairs: dict[str, str]) -> set[str]:
    return set(map(str.lower, pairs))
