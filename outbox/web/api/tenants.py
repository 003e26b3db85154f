"""A tenant as a whole: its limits, its export, its erasure and its audit log."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any

from fastapi import Depends, Request
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.types import Send

from outbox.errors import Forbidden
from outbox.manage import tenants
from outbox.manage.views import AuditEntry, Page, TenantInfo, TenantLimits
from outbox.web.api.common import Body, Key, Name, Paging, Time, json_router
from outbox.web.bodies import SMALL_BODY
from outbox.web.protocol import STALL_TIMEOUT
from outbox.web.route import CallersAdmin

router = json_router("tenants")

MAX_EXPORTS = 4


def _limit(name: str, description: str) -> Any:
    _, low, high = tenants.RANGES[name]
    return Field(None, ge=low, le=high, description=description)


class NewLimits(Body):
    """The limits on a tenant's tokens. For one that is left out, the default for all applies."""

    max_concurrency: int | None = _limit("max_concurrency", "The highest cap for an endpoint.")
    publish_rate: float | None = _limit("publish_rate", "Events a second.")
    max_endpoints: int | None = _limit("max_endpoints", "The most webhooks.")
    max_timeout: float | None = _limit("max_timeout", "The longest timeout, in seconds.")
    test_rate: float | None = _limit("test_rate", "Test events a second.")


class JsonLines(StreamingResponse):
    media_type = "application/x-ndjson"

    async def stream_response(self, send: Send) -> None:
        """A reader that stalls must give back its slot, also under an application's own server."""
        with suppress(TimeoutError):
            await super().stream_response(lambda part: asyncio.wait_for(send(part), STALL_TIMEOUT))


async def _export_slot(request: Request) -> AsyncIterator[None]:
    """FastAPI leaves a dependency once the whole response has been sent."""
    # A token would be refused later, but must not take a slot.
    if request.state.outbox_admin.is_restricted:
        raise Forbidden("only the administrator may export a tenant")
    async with request.app.state.exports.take(f"{MAX_EXPORTS} exports are under way already"):
        yield


@router.get("/tenants")
def list_tenants(admin: CallersAdmin, page: Paging, prefix: Key = "") -> Page[TenantInfo]:
    """List the tenants that have an endpoint."""
    return admin.tenants.list(prefix=prefix, **page)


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


@router.get(
    "/tenants/{name}/export", response_class=JsonLines, dependencies=[Depends(_export_slot)]
)
def export_tenant(name: Name, admin: CallersAdmin) -> JsonLines:
    """Stream the tenant's history as JSON Lines. A whole export ends with the type `end`."""
    disposition = {"content-disposition": f'attachment; filename="{name}.jsonl"'}
    return JsonLines(_chunks(admin.tenants.export(name)), headers=disposition)


@router.get("/audit-log")
def list_audit_log(
    admin: CallersAdmin,
    page: Paging,
    action: Key | None = None,
    actor: Key | None = None,
    endpoint: Key | None = None,
    since: Time | None = None,
    until: Time | None = None,
) -> Page[AuditEntry]:
    """List who changed what and who read a secret, newest first."""
    return admin.audit_log.list(
        action=action, actor=actor, endpoint=endpoint, since=since, until=until, **page
    )


def _chunks(records: Iterable[object]) -> Iterator[str]:
    """Each chunk costs a trip to a thread, so small records travel together."""
    chunk = ""
    for record in records:
        chunk += json.dumps(record) + "\n"
        if len(chunk) > SMALL_BODY:
            yield chunk
            chunk = ""
    yield chunk
