"""What comes before every route of the API: the token, then the body, then a slot."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outbox.errors import InvalidInput, TooLarge
from outbox.manage import Admin
from outbox.settings import Settings
from outbox.web.access import Access, bearer_token
from outbox.web.middleware import host_name

BODY_TIMEOUT = 60.0
# This is below the size of the thread pool, which leaves threads for the probes.
MAX_AT_ONCE = 32


class RequestSlots:
    """This bounds the wait for a thread: while MongoDB is away, every thread is stuck on it."""

    def __init__(self, patience: float) -> None:
        self._free = asyncio.Semaphore(MAX_AT_ONCE)
        self._patience = patience

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._patience):
                await self._free.acquire()
        except TimeoutError:
            detail = "too many requests wait for MongoDB, and this one was not begun: try again"
            raise HTTPException(503, detail) from None
        try:
            yield
        finally:
            self._free.release()


class AuthenticatedRoute(APIRoute):
    """A route that knows its caller before it reads a body, unlike a FastAPI dependency."""

    async def prepare(self, request: Request) -> Request:
        return request

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticated(request: Request) -> Response:
            request.state.admin = await authenticate(request)
            request = await self.prepare(request)
            async with request.app.state.slots.take():
                response = await handle(request)
            request.app.state.outage.ended()
            return response

        return authenticated


async def authenticate(request: Request) -> Admin:
    access: Access = request.app.state.access
    token = bearer_token(request.headers.get("authorization"))
    if not access.needs_database(token):
        return access.admin_for(token)
    async with request.app.state.slots.take():
        return await run_in_threadpool(access.admin_for, token)


def settings_of(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def read_body(request: Request, limit: int, advice: str) -> bytes:
    """Stop at the limit, whether or not the length was announced."""
    too_large = TooLarge(f"the body is over the limit of {limit:,} bytes: {advice}")
    announced = request.headers.get("content-length", "")
    if announced.isdecimal() and int(announced[:20]) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        detail = f"the body took over the limit of {BODY_TIMEOUT:g} s to arrive"
        raise HTTPException(408, detail, {"connection": "close"}) from None
    except ClientDisconnect:
        raise InvalidInput("the connection closed before the body was complete") from None
    return bytes(body)


async def _caller(
    request: Request,
    tenant: Annotated[
        str | None,
        Query(description="For the administrator. `*` is every tenant.", examples=["default"]),
    ] = None,
) -> Admin:
    admin: Admin = request.state.admin
    if tenant is None and settings_of(request).tenant_from_host:
        tenant = host_name(request.headers.get("host", ""))
    return admin if tenant is None else admin.for_tenant(tenant)


CallersAdmin = Annotated[Admin, Depends(_caller)]
Caller = CallersAdmin
