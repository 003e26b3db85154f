"""Loads the history of a delivery: its attempts, its endpoint and why it waits."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from outbox.errors import Forbidden, NotFound
from outbox.manage.cluster import Cluster
from outbox.manage.views import AttemptInfo, DeliveryInfo, EndpointInfo, EventInfo, Page
from outbox.model.endpoint import CUSTOMER_KINDS, Kind
from outbox.model.names import EVERY_TENANT, Status
from outbox.ops.health import troubles
from outbox.store.monitoring.backlog import Count
from outbox.web.dashboard.badges import WAITING_BADGES, Badge, delivery_badge
from outbox.web.dashboard.explain import (
    Explanation,
    after_erasure,
    explain_blocked,
    explain_delivery,
)
from outbox.web.dashboard.page_request import PageRequest


@dataclass(frozen=True, slots=True)
class History:
    delivery: DeliveryInfo
    endpoint: EndpointInfo | None  # A deleted or hidden endpoint is None.
    explanation: Explanation
    attempts: Page[AttemptInfo]
    blocker: DeliveryInfo | None  # The delivery that this one waits behind.
    behind: Count  # The deliveries that wait behind this one.

    @property
    def badge(self) -> Badge:
        return WAITING_BADGES["behind_key"] if self.blocker else delivery_badge(self.delivery)


class Histories:
    def __init__(self, request: PageRequest) -> None:
        self._request = request

    @cached_property
    def _cluster(self) -> Cluster | None:
        """A tenant gets None, since it must not learn about the workers."""
        return self._request.admin.status.cluster()

    @cached_property
    def standstill(self) -> str | None:
        request, cluster = self._request, self._cluster
        if cluster is None or not cluster.is_stalled:
            return None
        findings = troubles(request.store, request.settings, cluster)
        cause = next(one.message for one in findings if one.level == "problem")
        return f"Nothing is being sent. {cause} `outbox doctor` names the fix."

    def load(
        self, delivery: DeliveryInfo, event: EventInfo, *, attempts: int, cursor: str | None = None
    ) -> History:
        request, deliveries = self._request, self._request.admin.deliveries
        endpoint = find_endpoint(request, delivery.endpoint_tenant, delivery.endpoint)
        may_be_in_line = delivery.ordering_key and delivery.waiting in ("held", "behind_key")
        blocker = deliveries.blocker(delivery.id) if may_be_in_line else None
        if blocker:
            explanation = explain_blocked(delivery, blocker, endpoint, request.now)
        else:
            explanation = explain_delivery(
                delivery, endpoint, self._stall(delivery, endpoint), request.now
            )
        if event.erased_at:
            explanation = after_erasure(explanation)
        if not (endpoint and may_control(request, endpoint)):
            theirs = explanation.actions and delivery.endpoint and delivery.status != Status.DONE
            suffix = " Only the administrator can act on it." if theirs else ""
            explanation = Explanation(explanation.text + suffix * request.may_manage)
        found = deliveries.attempts(delivery.id, cursor=cursor, limit=attempts)
        behind = deliveries.waiting_behind(delivery.id) if delivery.ordering_key else Count()
        return History(delivery, endpoint, explanation, found, blocker, behind)

    def _stall(self, delivery: DeliveryInfo, endpoint: EndpointInfo | None) -> str | None:
        if not (delivery.status is Status.CLAIMED or delivery.waiting == "ready"):
            return None
        if self._cluster and not self.standstill and endpoint and endpoint.kind == Kind.HANDLER:
            handler = f"{endpoint.tenant}:{endpoint.name}"
            if not any(handler in worker.handlers for worker in self._cluster.workers):
                return "No running worker has this handler: name its module in OUTBOX_HANDLERS."
        return self.standstill


def find_endpoint(
    request: PageRequest, tenant: str | None, name: str | None
) -> EndpointInfo | None:
    """Return None if the endpoint is deleted, or if the visitor may not see it."""
    if name and tenant and (request.is_administrator or tenant != EVERY_TENANT):
        with suppress(NotFound, Forbidden):
            return request.admin.for_tenant(tenant).endpoints.get(name)
    return None


def may_control(request: PageRequest, endpoint: EndpointInfo) -> bool:
    """Decide which buttons a page offers. `Admin` checks each action again."""
    return request.is_administrator or (request.may_manage and endpoint.kind in CUSTOMER_KINDS)
