"""Loads the history of a delivery: its attempts, its endpoint and why it waits."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from outbox.errors import NotFound
from outbox.manage.cluster import Cluster
from outbox.manage.views import AttemptInfo, DeliveryInfo, EndpointInfo, Page
from outbox.model.names import EVERY_TENANT, Status
from outbox.web.dashboard.badges import WAITING_BADGES, Badge, delivery_badge
from outbox.web.dashboard.explain import Explanation, explain_blocked, explain_delivery
from outbox.web.dashboard.page_request import PageRequest


@dataclass(frozen=True, slots=True)
class History:
    delivery: DeliveryInfo
    endpoint: EndpointInfo | None  # It is None once deleted, or if the visitor may not see it.
    explanation: Explanation
    attempts: Page[AttemptInfo]
    blocker: DeliveryInfo | None  # The delivery that this one waits behind.

    @property
    def badge(self) -> Badge:
        return WAITING_BADGES["behind_key"] if self.blocker else delivery_badge(self.delivery)


class Histories:
    def __init__(self, request: PageRequest) -> None:
        self._request = request

    @cached_property
    def cluster(self) -> Cluster | None:
        return self._request.admin.status.cluster()

    def load(self, delivery: DeliveryInfo, *, attempts: int, cursor: str | None = None) -> History:
        request, deliveries = self._request, self._request.admin.deliveries
        endpoint = find_endpoint(request, delivery.endpoint_tenant, delivery.endpoint)
        may_be_in_line = delivery.ordering_key and delivery.waiting in ("held", "behind_key")
        blocker = deliveries.blocker(delivery.id) if may_be_in_line else None
        if blocker:
            explanation = explain_blocked(delivery, blocker, endpoint, request.now)
        else:
            explanation = explain_delivery(delivery, endpoint, self.cluster, request.now)
        if not (endpoint and may_control(request, endpoint)):
            theirs = explanation.actions and delivery.endpoint and delivery.status != Status.DONE
            suffix = " Only the administrator can act on it." if theirs else ""
            explanation = Explanation(explanation.text + suffix * request.may_manage)
        found = deliveries.attempts(delivery.id, cursor=cursor, limit=attempts)
        return History(delivery, endpoint, explanation, found, blocker)


def find_endpoint(
    request: PageRequest, tenant: str | None, name: str | None
) -> EndpointInfo | None:
    """Return None if the endpoint is deleted, or if the visitor may not see it."""
    if name and tenant and (request.is_administrator or tenant != EVERY_TENANT):
        with suppress(NotFound):
            return request.admin.for_tenant(tenant).endpoints.get(name)
    return None


def may_control(request: PageRequest, endpoint: EndpointInfo) -> bool:
    """Decide which buttons a page offers. `Admin` hides the target from those who may not act."""
    return request.is_administrator or (request.may_manage and bool(endpoint.target))
