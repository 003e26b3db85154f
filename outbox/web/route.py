"""What comes before every route of the API: who the caller is, and for which tenant."""

import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from outbox.errors import InvalidInput, Unauthorized
from outbox.manage import Admin
from outbox.settings import Settings
from outbox.web.access import UNKNOWN_TOKEN, bearer_token
from outbox.web.bodies import sender_of

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_KEY = "Idempotency-Key"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")


class AuthenticatedRoute(APIRoute):
    """A route that knows its caller before it reads a body, unlike a FastAPI dependency."""

    async def read_and_respond(self, request: Request, handle: Handler) -> Response:
        """Read the body within its limits, and call `respond` while it is held."""
        raise NotImplementedError

    async def respond(self, request: Request, handle: Handler) -> Response:
        """Take a slot. The token may have been revoked during the upload, or during this wait."""
        state, sender = request.app.state, sender_of(request)
        async with state.slots.share_of(sender), state.slots.take():
            tokens = [bearer_token(request)]
            if sender and not all(await run_in_threadpool(state.access.are_live, tokens)):
                raise Unauthorized(UNKNOWN_TOKEN)
            return await handle(request)

    async def authenticate(self, request: Request) -> None:
        request.state.outbox_admin = await request.app.state.access.authenticate(request)

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def authenticated(request: Request) -> Response:
            await self.authenticate(request)
            response = await self.read_and_respond(request, handle)
            request.app.state.outage.ended()
            return response

        return authenticated


def idempotency_key(request: Request) -> str | None:
    """The IETF's draft puts the key in quotes, and most clients send it bare."""
    keys = {text.removeprefix('"').removesuffix('"') for text in request.headers.getlist(_KEY)}
    if len(keys) > 1 or "" in keys:
        raise InvalidInput(f"the header {_KEY} is empty or has several values: give one key")
    return header_text(_KEY, keys.pop()) if keys else None


def header_text(name: str, value: str) -> str:
    """Starlette reads a header as Latin-1, and clients send UTF-8."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        raise InvalidInput(f"the header {name:.100} is not UTF-8: encode it") from None


def settings_of(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


def base_url(request: Request) -> str:
    here = request.url.replace(path=request.scope.get("root_path", ""), query="")
    return settings_of(request).public_url or str(here)


Tenant = Annotated[
    str | None,
    Query(description="For the administrator. `*` is every tenant.", examples=["default"]),
]


async def callers_admin(request: Request, tenant: Tenant = None) -> Admin:
    admin: Admin = request.state.outbox_admin
    if tenant is None and settings_of(request).tenant_from_host:
        host = _HOST.fullmatch(request.headers.get("host", "").lower())
        tenant = host[1] or host[2] if host else ""  # No tenant has the empty name.
    return admin if tenant in (None, admin.tenant) else admin.for_tenant(str(tenant))


CallersAdmin = Annotated[Admin, Depends(callers_admin)]
