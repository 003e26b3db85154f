"""Runs the steps. The format's document says what is left, so any process can take over."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import pymongo

from outbox.leader import Election, LeaseLost
from outbox.migration import indexes
from outbox.migration.steps import HISTORY_STEPS, STEPS
from outbox.model.format import FORMAT_VERSION
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.schema import Part

log = logging.getLogger("outbox.migration")

Report = Callable[[str], None]
Actions = Mapping[str, Callable[[], object]]

_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 30.0
# One step may rewrite millions of documents, so OUTBOX_MONGO_TIMEOUT does not apply to it.
_STEP_TIMEOUT_SECONDS = 86_400


def migrate(
    store: Store,
    settings: Settings,
    report: Report = log.warning,
    exit_if_asked: Callable[[], None] = lambda: None,
) -> None:
    """Make any database ready for delivery, however long that takes. History is left for later."""
    if "open" in store.schema.unconverted():
        store.schema.check_collections(indexes.RELEASED)
        actions: dict[str, Callable[[], object]] = {
            "building the new indexes": partial(indexes.build_new, store),
            "raising the version": store.schema.raise_version,
            "looking for old workers": lambda: _wait(_old_workers(store), report, exit_if_asked),
            **{name: partial(step, store) for name, step in STEPS.items()},
            "replacing the old indexes": partial(indexes.replace_old, store),
        }
        _wait(_convert(store, settings, "open", actions, report), report, exit_if_asked)
    store.prepare()


def convert_history(store: Store, settings: Settings, report: Report = log.info) -> None:
    """Finish what `migrate` has left. Workers may deliver meanwhile."""
    actions = {name: partial(step, store) for name, step in HISTORY_STEPS.items()}
    _wait(_convert(store, settings, "history", actions, report), report, lambda: None)


def _convert(
    store: Store, settings: Settings, part: Part, actions: Actions, report: Report
) -> Iterator[str]:
    """Run the actions under the lease. Yields a reason to wait while another process has it."""
    election = Election(store.leases, "outbox:migrate", lease_time=settings.lease_time)
    while part in store.schema.unconverted():
        with suppress(LeaseLost), election.hold() as lease:
            if lease and part in store.schema.unconverted():
                for name, action in actions.items():
                    lease.check()
                    report(f"migrating to format {FORMAT_VERSION}: {name}")
                    with pymongo.timeout(_STEP_TIMEOUT_SECONDS):
                        action()
                store.schema.mark_converted(part)
                return
        yield "another process is migrating the database: waiting for it"


def _old_workers(store: Store) -> Iterator[str]:
    while names := store.schema.old_workers(store.clock.now()):
        yield (
            "nothing is delivered until the workers of the old release have stopped: "
            f"stop {', '.join(names)}"
        )


def _wait(reasons: Iterator[str], report: Report, exit_if_asked: Callable[[], None]) -> None:
    """Wait for as long as there is a reason, and say which."""
    said, said_at = "", 0.0
    for reason in reasons:
        if reason != said or time.monotonic() - said_at > _REMINDER_SECONDS:
            report(reason)
            said, said_at = reason, time.monotonic()
        exit_if_asked()
        time.sleep(_POLL_SECONDS)
