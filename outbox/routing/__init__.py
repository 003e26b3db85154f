"""Which endpoints an event reaches. Nothing here does I/O."""

from outbox.model.topic import topic_matches
from outbox.routing.depth import check_binding_depth
from outbox.routing.table import RoutingTable

__all__ = ["RoutingTable", "check_binding_depth", "topic_matches"]
