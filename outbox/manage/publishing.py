"""Publishing for a caller. It is a part of `admin.events`."""

from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import Any

from outbox.errors import Conflict, Forbidden, InvalidEvent, OutboxError, RateLimited
from outbox.manage.scope import Section
from outbox.manage.views import Published
from outbox.model.customers import CUSTOMER_PREFIX, customers_id
from outbox.model.fields import read_tenant
from outbox.model.headers import MESSAGE_ID, check_headers
from outbox.model.names import RESERVED_ID, SYSTEM_EXCHANGE
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.model.topology import BUILT_IN_EXCHANGES
from outbox.publishing import MAX_BATCH, NewEvent
from outbox.publishing.documents import Draft, draft_all
from outbox.publishing.steps import run

Drafts = Sequence[Draft]
Outcome = Sequence[Published] | OutboxError


class EventPublishing(Section):
    """The server checks each request alone, and then stores many with one write."""

    def publish(self, routing_key: str, payload: object = None, **options: Any) -> Published:
        """Store one event, outside any transaction. `options` are those of `Outbox.publish`."""
        drafts = self.check_one(NewEvent(routing_key, payload, **options))
        return receipts_of(self.store_checked([drafts])[0])[0]

    def publish_many(self, events: Iterable[NewEvent]) -> Sequence[Published]:
        """Check all of up to 1,000 events, then store them in order."""
        return receipts_of(self.store_checked([self.check_many(events)])[0])

    def check_may_publish(self) -> None:
        self._scope.require("publish", not_for_portal="publish")

    def check_many(self, events: Iterable[NewEvent]) -> Drafts:
        """Turn one request's events into documents. It does not call MongoDB."""
        scope = self._scope
        self.check_may_publish()
        tenant = scope.one_tenant("publish")
        batch = tuple(islice(events, MAX_BATCH + 1))
        for index, event in enumerate(batch):
            if not isinstance(event, NewEvent):
                raise InvalidEvent(f"events[{index}] is not a NewEvent: wrap it in one")
            if read_tenant(event.tenant, tenant) != tenant:
                raise Forbidden(f"events[{index}] names a tenant other than {tenant!r}")
            if event.exchange in (SYSTEM_EXCHANGE, TASKS_EXCHANGE):
                raise InvalidEvent(f"only the outbox publishes on {event.exchange!r}: use another")
        drafts = draft_all(batch, tenant, scope.settings.max_payload)
        if scope.restricted:
            for draft in drafts:
                event_id = draft.document["eventId"]
                if not scope.is_customer and RESERVED_ID.search(event_id):
                    raise InvalidEvent(
                        f"ids like {event_id!r} are reserved for the outbox's own: use another"
                    )
                draft.document["byTenant"] = True
                if scope.is_customer and (headers := draft.document.get("headers")):
                    _qualify_message_id(headers, tenant)
        return drafts

    def check_one(self, event: NewEvent) -> Drafts:
        try:
            return self.check_many([event])
        except InvalidEvent as error:
            raise type(error)(str(error).removeprefix("events[0]: ")) from None

    def store_checked(self, requests: Sequence[Drafts]) -> list[Outcome]:
        """Store checked requests of one tenant in order. Each gets its receipts or its refusal."""
        scope, store = self._scope, self._scope.publishing_store
        scope.refuse_if_erased()
        wanted = [_exchanges_of(drafts) for drafts in requests]
        existing = store.exchanges.types(scope.tenant, set().union(*wanted)).keys()
        is_limited = scope.restricted and scope.rights.over_http
        rate = store.tenants.limits(scope.tenant).publish_rate if is_limited else None
        refusals: dict[int, OutboxError] = {}
        wait = 0.0
        for index, drafts in enumerate(requests):
            if absent := wanted[index] - existing:
                refusals[index] = scope.missing("exchange", min(absent))
            elif rate and (
                wait := wait
                or store.tenants.use_rate(scope.tenant, len(drafts) / rate, scope.now())
            ):
                refusals[index] = RateLimited(
                    f"this tenant is over its limit of {rate:,g} events a second: send fewer", wait
                )
        accepted = [
            d for index, drafts in enumerate(requests) if index not in refusals for d in drafts
        ]
        if scope.is_customer:
            self._give_customers_ids(accepted)
        new = run(scope.connection.writer.write(accepted, None))
        try:
            scope.refuse_if_erased()
        except Conflict:
            # The erasure began during the write, and its last pass may have come too early.
            store.erasure.remove_late(scope.tenant, [accepted[at].document["_id"] for at in new])
            raise
        position = count()
        return [
            refusals.get(index)
            or [Published(draft.document["eventId"], next(position) not in new) for draft in drafts]
            for index, drafts in enumerate(requests)
        ]

    def _give_customers_ids(self, drafts: Drafts) -> None:
        """An event that a token published in format 1 has no prefix, and may be repeated too."""
        scope = self._scope
        given = [draft.document["eventId"] for draft in drafts if draft.may_exist]
        stored = scope.publishing_store.event_browser.published_by_token(scope.tenant, given)
        for document in (draft.document for draft in drafts):
            if document["eventId"] not in stored:
                document["eventId"] = customers_id(document["eventId"])


def receipts_of(outcome: Outcome) -> Sequence[Published]:
    if isinstance(outcome, OutboxError):
        raise outcome
    return outcome


def _qualify_message_id(headers: dict[str, str], tenant: str) -> None:
    """A receiver that dedupes on it must not take a customer's message for someone else's."""
    for name in headers:
        if name.lower() == MESSAGE_ID:
            headers[name] = f"{CUSTOMER_PREFIX}{tenant}:{headers[name]}"
            check_headers(headers)


def _exchanges_of(drafts: Drafts) -> set[str]:
    named = {draft.document["exchange"] for draft in drafts if "exchange" in draft.document}
    return named - BUILT_IN_EXCHANGES.keys()
