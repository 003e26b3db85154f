"""Reading the deliveries that wait, claiming them, and publishing their tasks."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Protocol

from outbox.dispatch.commands import Endpoints, Fetched, Sent, Survey, Surveyed, Waiting
from outbox.logs import Outage
from outbox.model.delivery import Claim
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow, claim_new, endpoint_of
from outbox.store.events.states import EventClaim
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import Partition

log = logging.getLogger(__name__)


class Publisher(Protocol):
    def publish(self, claims: Sequence[Claim]) -> Mapping[str, Exception]:
        """Send one task for each claim, and return the errors by delivery id."""


class ClosablePublisher(Publisher, Protocol):
    def close(self) -> None:
        """Drop the connection. The next publish opens another."""


def load_endpoints(store: Store, ids: Collection[str]) -> Endpoints:
    return dict.fromkeys(ids) | store.endpoints.load(ids, with_target=False)


class Sending:
    def __init__(self, store: Store, settings: Settings, publisher: Publisher) -> None:
        self._store, self._publisher, self._batch = store, publisher, settings.batch_size
        # What is due later than this is left for a later survey to find.
        self._soon = timedelta(seconds=2 * settings.poll_interval)
        self.outage = Outage(log, "publish to the broker")

    def survey(self, survey: Survey, capacity: Capacity, partition: Partition) -> Surveyed:
        store, now = self._store, self._store.clock.now()
        claims = store.delivery_queries.claims(partition)
        due = store.delivery_queries.due_lanes(now + self._soon, partition)
        waiting = {endpoint_of(lane) for lane in due}
        in_use = {*survey.endpoint_ids, *waiting, *(claim["endpoint"] for claim in claims)}
        endpoints, left = load_endpoints(store, in_use), self._batch
        for id_ in waiting:
            if endpoints[id_] is None and left:
                left -= store.deliveries.fail_for_deleted_endpoint(id_, now, left)
        times = {lane: time.timestamp() for lane, time in due.items()}
        foreign = store.workers.compare_slots(partition, survey.held)
        return Surveyed(capacity, claims, times, endpoints, left < self._batch, foreign)

    def fetch(self, counts: Mapping[str, int]) -> Fetched:
        store, now = self._store, self._store.clock.now()
        queries = store.delivery_queries
        rows, endpoints = store.overlap(
            lambda: queries.first_due({n: abs(c) for n, c in counts.items()}, now + self._soon),
            lambda: load_endpoints(store, {endpoint_of(lane) for lane in counts}),
        )
        by_lane = defaultdict(list)
        for row in rows:
            by_lane[row["lane"]].append(row)
        for lane in (lane for lane, count in counts.items() if count < 0):
            by_lane[lane] = queries.newest_untried(lane, now) or by_lane[lane]
        deliveries = {lane: list(map(_waiting, own)) for lane, own in by_lane.items()}
        return Fetched(deliveries, endpoints)

    def send(self, deliveries: Sequence[Waiting], claim: EventClaim) -> Sent:
        store, (token, now, until) = self._store, claim
        claims = [Claim(one.event_id, one.delivery_id, token) for one in deliveries]
        stored = [own for own, one in zip(claims, deliveries, strict=True) if one.row is None]
        new = [claim_new(one.row, token, until)[0] for one in deliveries if one.row]
        # An earlier try made those that exist, or a poller that took over their events.
        existing = store.deliveries.insert_if_new(new)
        missed = existing - store.delivery_queries.claimed_with(existing, token)
        if stored:
            made = store.deliveries.claim_if_ready(stored, now, until)
            missed |= {one.delivery_id for one in {*stored} - {*made}}
        claims = [one for one in claims if one.delivery_id not in missed]
        if not (errors := self._publisher.publish(claims)):
            self.outage.ended()
            return Sent(token, is_whole=not missed)
        self.outage.failed(next(iter(errors.values())))
        store.stats.count("publish_failures", len(errors))
        store.deliveries.release_if_unstarted(one for one in claims if one.delivery_id in errors)
        return Sent(token, is_whole=False, broker_failed=True)

    def keep(self, deliveries: Sequence[Waiting]) -> list[str]:
        """Returns the lanes in which they are."""
        rows = [one.row for one in deliveries if one.row]
        self._store.deliveries.insert_if_new(rows)
        return list({row["lane"] for row in rows})


def _waiting(row: DeliveryRow) -> Waiting:
    due = row["dueAt"].timestamp()
    return Waiting(row["_id"], row["eventId"], row.get("size", 0), due, "headOf" in row)
