"""Tells a poller when an event is inserted. Polling finds whatever this misses."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from datetime import datetime

from pymongo.errors import OperationFailure, PyMongoError

from outbox.dispatch.commands import Fact, Signal
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.delivery import can_address
from outbox.store import Store
from outbox.store.events.candidates import Candidate
from outbox.store.shards import Partition

log = logging.getLogger(__name__)

_NO_CHANGE_STREAMS = 40573
_REOPEN_WAIT_SECONDS = (0.1, 10.0)
# With this many inserts in so many seconds, polling is cheaper than a notice of each.
_FLOOD_EVENTS, _FLOOD_SECONDS = 50, 0.05
_POLLS_IN_A_FLOOD, _SECONDS_BETWEEN_POLLS = 10, 0.05


def watch_inserts(
    store: Store, partition: Partition, tell: Callable[[Fact], None], ended: threading.Event
) -> None:
    outage = Outage(log, "watch for new events (polling covers for it)")
    while not ended.is_set():
        try:
            # Through mongos, a stream reads every shard's oplog, and waits for the idlest.
            if not store.shards.is_cluster:
                _watch_until_flood(store, partition, tell, ended, outage)
        except PyMongoError as error:
            if isinstance(error, OperationFailure) and error.code == _NO_CHANGE_STREAMS:
                log.warning(
                    "MongoDB is a standalone server, with no change streams or transactions: "
                    "falling back to polling. Run it as a replica set to get both"
                )
                return
            if not ended.is_set():
                outage.failed(error)
                ended.wait(backoff(outage.failures, *_REOPEN_WAIT_SECONDS))
        for _ in range(_POLLS_IN_A_FLOOD):
            tell(Signal.POLL)
            ended.wait(_SECONDS_BETWEEN_POLLS * partition.of)  # All pollers share this pace.


def _watch_until_flood(
    store: Store,
    partition: Partition,
    tell: Callable[[Fact], None],
    ended: threading.Event,
    outage: Outage,
) -> None:
    with store.event_queries.watch_inserts(partition) as stream:
        tell(Signal.POLL)  # Events may have been inserted while no stream was open.
        # These are the server's times, since a busy poller reads even a flood slowly.
        times: deque[datetime] = deque(maxlen=_FLOOD_EVENTS)
        while stream.alive and not ended.is_set():  # A dropped collection ends the stream.
            change = stream.try_next()
            outage.ended()
            if change is None or not can_address(change["event"]["_id"]):
                continue
            if partition.owns((event := Candidate.of(change["event"])).tenant):
                tell(event)
            times.append(change["wallTime"])
            seconds = (times[-1] - times[0]).total_seconds()
            if len(times) == _FLOOD_EVENTS and seconds < _FLOOD_SECONDS * partition.of:
                return
