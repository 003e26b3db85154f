"""The URL at which a source receives a provider's webhooks. The signature stands for a token."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from outbox.errors import BadSignature, ConfigurationError, NotFound, TooLarge
from outbox.manage.views import SourceInfo
from outbox.web.bodies import sender_of
from outbox.web.route import base_url

T = TypeVar("T")

# Anyone gets this answer, so it names no provider, and does not say whether the source exists.
_REFUSED = "no source at this URL accepts the signature: `outbox source show` gives the reason"
# A refusal always takes this long, which hides the write that counts it at a source that exists.
_REFUSAL_SECONDS = 0.2


def install(app: FastAPI) -> None:
    state = app.state

    @app.post("/sources/{tenant}/{name}", include_in_schema=False)
    async def receive(tenant: str, name: str, request: Request) -> Response:
        sources, limit = state.admin.for_tenant(tenant).sources, state.settings.max_payload
        is_read, refuse_at = False, 0.0

        async def in_slot(work: Callable[[], T]) -> T:
            nonlocal refuse_at
            async with state.slots.share_of(sender_of(request)), state.slots.take():
                refuse_at = time.monotonic() + _REFUSAL_SECONDS
                return await run_in_threadpool(work)

        try:
            async with state.bodies.receive(request, limit, "raise OUTBOX_MAX_PAYLOAD") as file:
                is_read = True
                result = await in_slot(lambda: sources.receive(name, file.read(), request.headers))
        except (NotFound, BadSignature):
            await asyncio.sleep(refuse_at - time.monotonic())
            raise BadSignature(_REFUSED) from None
        except ConfigurationError as error:
            state.outage.failed(error)
            raise HTTPException(503, "the server cannot take this now: see its log") from None
        except TooLarge as error:
            if not is_read:
                await in_slot(partial(sources.note_refusal, name, error))
                await asyncio.sleep(refuse_at - time.monotonic())
            raise
        state.outage.ended()
        return JSONResponse(result.as_json())


def with_full_url(source: SourceInfo, request: Request) -> SourceInfo:
    """Without OUTBOX_PUBLIC_URL, only a request shows the server's address."""
    is_path = source.url.startswith("/")
    return replace(source, url=base_url(request) + source.url) if is_path else source
