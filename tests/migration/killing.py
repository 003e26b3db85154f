"""Migrates a database in a crash loop, so that a kill follows each of the migration's writes."""

import re
from contextlib import suppress

from pymongo import MongoClient, monitoring

from outbox.migration import convert_history, migrate
from outbox.store import Store

_WRITES = {"insert", "update", "delete", "findAndModify", "createIndexes", "dropIndexes", "drop"}
_TIME = re.compile(r"datetime\.datetime\(.*?\)")
_MOST_KILLS = 300


class Killed(BaseException):
    """PyMongo lets this through from a listener, and no handler in the product catches it."""


class Killer(monitoring.CommandListener):
    """Lets one write through that no earlier run has made, and then no further command."""

    def __init__(self):
        self.writes = set()
        self.is_dead = False

    def started(self, event):
        name, command = event.command_name, event.command
        if command[name] == "outbox_leases":  # The next run need not wait for the lease to expire.
            return
        if self.is_dead:
            raise Killed
        if name in _WRITES:
            queries = [one["q"] for one in command.get("updates", command.get("deletes", []))]
            others = [command.get(part) for part in ("query", "documents", "indexes", "index")]
            write = _TIME.sub("", repr([name, command[name], queries, others]))
            self.is_dead = write not in self.writes
            self.writes.add(write)

    def succeeded(self, event):
        pass

    failed = succeeded


def migrate_amid_kills(settings, after_kill):
    """Return the number of kills."""
    killer = Killer()
    with MongoClient(settings.mongo_url.get_secret_value(), event_listeners=[killer]) as client:
        store = Store(client.get_default_database(), settings)
        for kills in range(_MOST_KILLS):
            with suppress(Killed):
                migrate(store, settings)
                convert_history(store, settings)
                return kills
            killer.is_dead = False
            after_kill()
    raise AssertionError("each run of the migration makes a write that no run has made before")
