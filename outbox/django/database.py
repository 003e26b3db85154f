"""Django's connection to MongoDB."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from outbox.errors import ConfigurationError
from outbox.settings.model import MongoArguments

# These shape the values that Django reads, and have no part in reaching the server.
_DJANGOS_OWN = ("document_class", "tz_aware", "tzinfo", "type_registry")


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


def mongo_url() -> MongoArguments | None:
    """Return how Django reaches its default database, or None if that is not MongoDB."""
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "mongodb":
        return None
    given = connection.get_connection_params()
    arguments = {name: value for name, value in given.items() if name not in _DJANGOS_OWN}
    return MongoArguments(connection.settings_dict["NAME"], arguments)
