"""`manage.py run_if_leader COMMAND`: runs another management command on the elected node only."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.management import call_command, get_commands
from django.core.management.base import BaseCommand, CommandError
from django.db import connection
from django.utils.module_loading import import_string

from outbox.errors import OutboxError
from outbox.leader import Election, Lease, LeaseBackend, MongoLeases
from outbox.threads import start_thread

_TIMES = {
    "lease_time": "How long a node that vanishes blocks the others (30s).",
    "wait_time": "How long to keep trying (0).",
    "min_hold": "How long after its start a run keeps the others out, for ticks that differ (0).",
}

_REPEAT_SIGNAL_SECONDS = 0.2


class Command(BaseCommand):  # type: ignore[misc, unused-ignore]
    help = (
        "Run a management command if this node is elected, and exit with 0 if another node leads. "
        "The command gets SIGTERM if the lease is lost. Put these options before its name."
    )
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--name", help="The election's name (django:COMMAND).")
        parser.add_argument("--slots", type=int, default=1, help="How many may run at once (1).")
        for name, meaning in _TIMES.items():
            parser.add_argument(f"--{name.replace('_', '-')}", metavar="TIME", help=meaning)
        parser.add_argument("command", help="The command to run.")
        parser.add_argument("arguments", nargs=argparse.REMAINDER, help="Its own arguments.")

    def handle(self, *args: str, command: str, arguments: list[str], **options: Any) -> None:
        if command not in get_commands():
            raise CommandError(f"there is no command {command!r}: see `manage.py help`")
        if threading.current_thread() is not threading.main_thread():
            raise CommandError("only the main thread gets signals: on this one, use Election.run")
        times = {name: options[name] for name in _TIMES if options[name] is not None}
        try:
            name = options["name"] or f"django:{command}"
            election = Election(_backend(), name, slots=options["slots"], **times)
            with election.hold() as lease:
                if lease is None:
                    if options["verbosity"]:
                        self.stdout.write(f"Skipped {command}: another node leads {name!r}.")
                    return
                with _terminated_on_loss(lease):
                    streams = {key: options[key] for key in ("stdout", "stderr") if key in options}
                    call_command(command, *arguments, **streams)
        except OutboxError as error:
            raise CommandError(str(error)) from error


def _backend() -> LeaseBackend:
    """Return the setting's backend, or else leases in Django's default MongoDB database."""
    configured = getattr(settings, "OUTBOX_LEASE_BACKEND", None)
    if configured is None and connection.vendor == "mongodb":
        return MongoLeases(connection.database)
    if configured is None:
        raise CommandError(
            "the default database is not MongoDB: set OUTBOX_LEASE_BACKEND in your Django settings "
            'to a lease backend, such as SqlLeases("postgresql+psycopg://..."), or its dotted path'
        )
    try:
        backend: LeaseBackend = (
            import_string(configured) if isinstance(configured, str) else configured
        )
    except ImportError as error:
        raise CommandError(
            "OUTBOX_LEASE_BACKEND cannot be imported: give a lease backend, or its dotted path"
        ) from error
    return backend


@contextmanager
def _terminated_on_loss(lease: Lease) -> Iterator[None]:
    """Make SIGTERM unwind the block, so that the lease is released, and send it on a loss."""
    main_thread, finished, sending = threading.get_ident(), threading.Event(), threading.Lock()
    # The handler reads these and not the lease, whose lock the interrupted code may hold.
    is_lost = has_heard_of_loss = False

    def unwind(number: int, _: object) -> None:
        nonlocal has_heard_of_loss
        if not has_heard_of_loss:  # Our own repeat must not cut the clean-up short.
            has_heard_of_loss = is_lost
            sys.exit(128 + number)

    def watch() -> None:
        nonlocal is_lost
        while not is_lost:
            is_lost = lease.wait_lost("1h")
        # Python misses a signal that comes just before a blocking call, until that call ends.
        while not (has_heard_of_loss or finished.is_set()):
            with sending:
                if not finished.is_set():
                    signal.pthread_kill(main_thread, signal.SIGTERM)
            finished.wait(_REPEAT_SIGNAL_SECONDS)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        start_thread("outbox-lease-watch", watch)
        yield
    except SystemExit:
        lease.check()
        raise
    finally:
        with sending:
            finished.set()
        signal.signal(signal.SIGTERM, previous)
    lease.check()
