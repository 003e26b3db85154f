"""A tenant as a whole: its limits, its export, its erasure and its audit log."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from fastapi.responses import StreamingResponse
from pydantic import Field

from outbox.manage import tenants
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.views import AuditEntry, Page, TenantInfo, TenantLimits
from outbox.web.api.common import Body, Cursor, Key, Limit, Name, Time, json_router
from outbox.web.bodies import SMALL_BODY
from outbox.web.route import CallersAdmin

router = json_router("tenants")

Cap = Annotated[int, Field(ge=1, le=tenants.MAX_CONCURRENCY)]
Rate = Annotated[float, Field(ge=tenants.MIN_PUBLISH_RATE, le=tenants.MAX_PUBLISH_RATE)]


class NewLimits(Body):
    """The limits on a tenant's tokens. For one that is left out, the default for all applies."""

    max_concurrency: Cap | None = Field(None, description="The highest cap for an endpoint.")
    publish_rate: Rate | None = Field(None, description="Events a second.")


class JsonLines(StreamingResponse):
    media_type = "application/x-ndjson"


@router.get("/tenants")
def list_tenants(
    admin: CallersAdmin, prefix: Key = "", cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT
) -> Page[TenantInfo]:
    """List the tenants that have an endpoint."""
    return admin.tenants.list(prefix=prefix, cursor=cursor, limit=limit)


@router.delete("/tenants/{name}", status_code=204)
def erase_tenant(name: Name, admin: CallersAdmin) -> None:
    """Remove all that the tenant has. Unless the answer is 204, ask again to go on."""
    admin.tenants.erase(name)


@router.get("/tenants/{name}/limits")
def get_limits(name: str, admin: CallersAdmin) -> TenantLimits:
    """Read the limits in force. The name `*` stands for the defaults."""
    return admin.tenants.limits(name)


@router.put("/tenants/{name}/limits")
def set_limits(name: str, limits: NewLimits, admin: CallersAdmin) -> TenantLimits:
    """Replace the tenant's limits, or with the name `*` the defaults for all."""
    return admin.tenants.set_limits(name, **dict(limits))


@router.get("/tenants/{name}/export", response_class=JsonLines)
def export_tenant(name: Name, admin: CallersAdmin) -> JsonLines:
    """Stream the tenant's history as JSON Lines. A whole export ends with the type `end`."""
    disposition = {"content-disposition": f'attachment; filename="{name}.jsonl"'}
    return JsonLines(_chunks(admin.tenants.export(name)), headers=disposition)


@router.get("/audit-log")
def list_audit_log(
    admin: CallersAdmin,
    action: Key | None = None,
    since: Time | None = None,
    until: Time | None = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[AuditEntry]:
    """List who changed what and who read a secret, newest first."""
    return admin.audit_log.list(action=action, since=since, until=until, cursor=cursor, limit=limit)


def _chunks(records: Iterable[object]) -> Iterator[str]:
    """Each chunk costs a trip to a thread, so small records travel together."""
    chunk = ""
    for record in records:
        chunk += json.dumps(record) + "\n"
        if len(chunk) > SMALL_BODY:
            yield chunk
            chunk = ""
    yield chunk
