"""The catalogue of event types, which all tenants share."""

from typing import Annotated, Any

from fastapi import Path
from pydantic import Field

from outbox.manage.views import EventTypeInfo, Page
from outbox.web.api.common import Body, Paging, json_router
from outbox.web.route import CallersAdmin

router = json_router("event types")

RoutingKey = Annotated[str, Path(alias="routingKey")]


class EventType(Body):
    """What customers are told about a type of event."""

    description: str = ""
    example: Any = Field(None, description="A payload, which customers can send as a test.")
    json_schema: dict[str, Any] | None = Field(None, alias="schema", description="A JSON Schema.")


@router.get("/event-types")
def list_event_types(admin: CallersAdmin, page: Paging) -> Page[EventTypeInfo]:
    return admin.event_types.list(**page)


@router.put("/event-types/{routingKey:path}")
def put_event_type(routing_key: RoutingKey, new: EventType, admin: CallersAdmin) -> EventTypeInfo:
    """Add the type, or replace it. Only the administrator may."""
    return admin.event_types.put(routing_key, new.description, new.example, new.json_schema)


@router.get("/event-types/{routingKey:path}")
def get_event_type(routing_key: RoutingKey, admin: CallersAdmin) -> EventTypeInfo:
    return admin.event_types.get(routing_key)


@router.delete("/event-types/{routingKey:path}", status_code=204)
def delete_event_type(routing_key: RoutingKey, admin: CallersAdmin) -> None:
    """Bindings that a portal made stop passing this type at once."""
    admin.event_types.delete(routing_key)
