"""Which endpoints an event reaches. Nothing here does I/O."""

from outbox.model.topic import topic_matches
from outbox.routing.depth import MAX_BINDING_DEPTH, check_binding_depth, longest_path_through
from outbox.routing.table import RoutingTable, is_from_customer

__all__ = [
    "MAX_BINDING_DEPTH",
    "RoutingTable",
    "check_binding_depth",
    "is_from_customer",
    "longest_path_through",
    "topic_matches",
]
