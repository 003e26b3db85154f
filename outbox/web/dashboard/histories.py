"""Loads the history of a delivery: its attempts, its endpoint and why it waits."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from outbox.errors import NotFound
from outbox.manage.status import Cluster
from outbox.manage.views import AttemptInfo, DeliveryInfo, EndpointInfo, Page
from outbox.model.names import EVERY_TENANT, Status
from outbox.web.dashboard.explain import Explanation, explain_delivery
from outbox.web.dashboard.page_request import PageRequest

_EARLIER_EVENTS = 200
_CANDIDATES = 3


@dataclass(frozen=True, slots=True)
class History:
    delivery: DeliveryInfo
    endpoint: EndpointInfo | None  # It is None once deleted, or if the visitor may not see it.
    explanation: Explanation
    attempts: Page[AttemptInfo]
    blocker: DeliveryInfo | None  # The delivery that this one waits behind.


class Histories:
    def __init__(self, request: PageRequest) -> None:
        self._request = request
        self._ahead: dict[str, list[DeliveryInfo]] = {}

    @cached_property
    def cluster(self) -> Cluster | None:
        return self._request.admin.status.cluster()

    def load(self, delivery: DeliveryInfo, *, attempts: int, cursor: str | None = None) -> History:
        request, endpoint = self._request, self._endpoint(delivery)
        explanation = explain_delivery(delivery, endpoint, self.cluster, request.now)
        if not (endpoint and may_control(request, endpoint)):
            theirs = explanation.actions and delivery.endpoint and delivery.status != Status.DONE
            suffix = " Only the administrator can act on it." if theirs else ""
            explanation = Explanation(explanation.text + suffix)
        return History(
            delivery,
            endpoint,
            explanation,
            request.admin.deliveries.attempts(delivery.id, cursor=cursor, limit=attempts),
            self._blocker(delivery) if delivery.waiting == "behind_key" else None,
        )

    def _endpoint(self, delivery: DeliveryInfo) -> EndpointInfo | None:
        request, owner = self._request, delivery.endpoint_tenant
        if delivery.endpoint and owner and (request.is_administrator or owner != EVERY_TENANT):
            with suppress(NotFound):
                return request.admin.for_tenant(owner).endpoints.get(delivery.endpoint)
        return None

    def _blocker(self, delivery: DeliveryInfo) -> DeliveryInfo | None:
        if delivery.event_ref not in self._ahead:
            self._ahead[delivery.event_ref] = list(self._heads_before(delivery))
        ahead = self._ahead[delivery.event_ref]
        return next((one for one in ahead if one.endpoint_id == delivery.endpoint_id), None)

    def _heads_before(self, delivery: DeliveryInfo) -> Iterable[DeliveryInfo]:
        """The head of a line is most likely the oldest event under way, or the latest to fail."""
        admin = self._request.admin.for_tenant(delivery.tenant)
        until = delivery.created_at + timedelta(milliseconds=1)
        events = admin.events.list(
            ordering_key=delivery.ordering_key, until=until, limit=_EARLIER_EVENTS
        )
        under_way = [event for event in events if event.status is Status.ROUTED]
        failed = [event for event in events if event.status is Status.FAILED]
        for event in under_way[-_CANDIDATES:] + failed[:_CANDIDATES]:
            with suppress(NotFound):
                for one in admin.deliveries.list(event_ref=event.ref):
                    is_open = one.status in (Status.PENDING, Status.CLAIMED)
                    if one.blocks_key or (is_open and one.waiting != "behind_key"):
                        yield one


def may_control(request: PageRequest, endpoint: EndpointInfo) -> bool:
    """Decide which buttons a page offers. `Admin` enforces the permission."""
    return request.is_administrator or bool(endpoint.target)
