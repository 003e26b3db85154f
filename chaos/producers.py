"""Producers that commit and abort transactions at a steady rate, and remember which."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from bson import Timestamp
from pymongo import WriteConcern
from pymongo.client_session import ClientSession
from pymongo.database import Database
from pymongo.errors import DuplicateKeyError, PyMongoError

from chaos.workload import (
    BATCHED,
    BYSTANDER,
    BYSTANDERS,
    NOISY,
    PULLED,
    Sent,
    make_event,
    tenant_names,
)
from outbox import NewEvent, Outbox

_PRODUCERS = ("library", "second", "raw")
_BYSTANDERS_EVERY = 0.5
_ONLY_IN = {"noise": [NOISY], BATCHED: ["default"], PULLED: ["default"]}
_ABORTED_SHARE = 0.1
_LONGEST_GAP = 2.0
_GIVE_UP_AFTER = 300.0

Batch = list[tuple[Sent, bytes]]


class _Abort(Exception):
    pass


class Producers:
    """Two publish through the library, and one inserts documents as any language would."""

    def __init__(self, db: Database[Any], seed: int, rate: float, tenants: int) -> None:
        self.committed: dict[str, Sent] = {}
        self.committed_at: dict[str, float] = {}  # This is kept for the bystanders alone.
        self.aborted: set[str] = set()
        self.rate = rate
        self.eased = False  # While this is set, they publish at a tenth of the rate.
        self._db = db
        self._outbox = Outbox(db)
        self._seed = seed
        self._tenants = tenant_names(tenants)
        self._stopped, self._aborted_run = threading.Event(), threading.Event()
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(len(_PRODUCERS) + 1)

    def __enter__(self) -> Self:
        self._running = [self._threads.submit(self._produce, name) for name in _PRODUCERS]
        self._running.append(self._threads.submit(self._stand_by))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Unless the run has failed, each producer first learns whether its last commit held."""
        if failure:
            self._aborted_run.set()
        self._stopped.set()
        self._threads.shutdown()
        self.check()

    def check(self) -> None:
        for producer in self._running:
            if producer.done():
                producer.result()

    def publish(self, routing_key: str, count: int) -> list[str]:
        """Commit events beside the steady load, and return their eventIds."""
        numbers = list(itertools.islice(self._numbers, count))
        rng = random.Random(f"{self._seed} {routing_key} {numbers[:1]}")
        tenants = _ONLY_IN.get(routing_key, self._tenants)
        events = [make_event(rng, routing_key, number, tenants, routing_key) for number in numbers]
        for start in range(0, count, 200):
            self._transact(events[start : start + 200], raw=True)
        return [sent.event_id for sent, _ in events]

    def _produce(self, name: str) -> None:
        rng = random.Random(f"{self._seed} {name}")
        numbers = itertools.count()
        due, share = time.monotonic(), self.rate / len(_PRODUCERS)
        # A high rate makes transactions larger, since more of them would cost too much CPU.
        largest = min(200, max(20, round(share)))
        while not self._stopped.wait(max(0, due - time.monotonic())):
            size = rng.randint(1, largest)
            batch = [make_event(rng, name, next(numbers), self._tenants) for _ in range(size)]
            abort = rng.random() < _ABORTED_SHARE
            self._transact(batch, raw=name == "raw", abort=abort)
            if not abort:
                rate = share / 10 if self.eased else share
                due = max(due, time.monotonic() - 1) + min(size / rate, _LONGEST_GAP)

    def _stand_by(self) -> None:
        rng = random.Random(f"{self._seed} {BYSTANDER}")
        numbers = itertools.count()
        while not self._stopped.wait(_BYSTANDERS_EVERY):
            batch = [make_event(rng, BYSTANDER, next(numbers), [t], BYSTANDER) for t in BYSTANDERS]
            self._transact(batch)
            self.committed_at.update((sent.event_id, time.time()) for sent, _ in batch)

    def _transact(self, batch: Batch, *, raw: bool = False, abort: bool = False) -> None:
        """Repeat until the outcome is certain: the order's row tells if a lost commit held."""

        def write(session: ClientSession) -> None:
            self._db.orders.insert_one({"_id": batch[0][0].event_id}, session=session)
            if raw:
                self._db.outbox_events.insert_many(map(_document, batch), session=session)
            else:
                self._outbox.publish_many(map(_new_event, batch), session=session)
            if abort:
                raise _Abort

        deadline = time.monotonic() + _GIVE_UP_AFTER
        while True:
            try:
                with self._db.client.start_session() as session:
                    session.with_transaction(write, write_concern=WriteConcern("majority"))
            except _Abort:
                self.aborted.update(sent.event_id for sent, _ in batch)
                return
            except DuplicateKeyError:
                if not self._is_durable(batch):
                    continue
            except PyMongoError:
                if time.monotonic() > deadline or self._aborted_run.wait(0.2):
                    raise
                continue
            self.committed.update((sent.event_id, sent) for sent, _ in batch)
            return

    def _is_durable(self, batch: Batch) -> bool:
        """A row that only a deposed primary has may yet be rolled back."""
        orders = self._db.orders.with_options(write_concern=WriteConcern("majority"))
        try:
            touched = orders.update_one({"_id": batch[0][0].event_id}, {"$inc": {"seen": 1}})
        except PyMongoError:
            return False
        return touched.matched_count == 1


def _new_event(item: tuple[Sent, bytes]) -> NewEvent:
    sent, body = item
    return NewEvent(
        sent.routing_key,
        body,
        event_id=sent.event_id,
        ordering_key=sent.ordering_key,
        tenant=sent.tenant,
    )


def _document(item: tuple[Sent, bytes]) -> dict[str, Any]:
    sent, body = item
    return {
        "eventId": sent.event_id,
        "tenant": sent.tenant,
        "routingKey": sent.routing_key,
        "payload": body.decode(),
        "orderingKey": sent.ordering_key,
        "seq": Timestamp(0, 0),
    }
