"""`/livez`, `/healthz` and `/metrics`."""

import asyncio
import time
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from outbox.errors import Forbidden
from outbox.ops.health import HealthChecks, check_health
from outbox.ops.metrics import CONTENT_TYPE, render_metrics
from outbox.settings import Settings
from outbox.store import Store

_REUSE_SECONDS = 1.0


def router(store: Store, settings: Settings) -> APIRouter:
    routes, lock = APIRouter(include_in_schema=False), asyncio.Lock()
    health: HealthChecks | None = None
    checked_at = 0.0

    async def latest_health() -> HealthChecks:
        """Anyone may ask, so one check at a time serves all, and at most one starts a second."""
        nonlocal health, checked_at
        async with lock:
            if health is None or time.monotonic() - checked_at > _REUSE_SECONDS:
                health = await run_in_threadpool(check_health, store, settings)
                checked_at = time.monotonic()
            return health

    @routes.api_route("/livez", methods=["GET", "HEAD"])
    async def livez() -> Response:
        return JSONResponse({"ok": True})

    @routes.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> Response:
        checks = await latest_health()
        return JSONResponse({"ok": checks.ok, "checks": asdict(checks)}, 200 if checks.ok else 503)

    @routes.get("/metrics")
    async def metrics(request: Request) -> Response:
        state = request.app.state
        request.state.outbox_admin = await state.access.authenticate(request)
        if request.state.outbox_admin.is_restricted:
            raise Forbidden("only the administrator may read the metrics: use OUTBOX_API_TOKEN")
        text = await state.slots.run(render_metrics, store, settings, await latest_health())
        return Response(text, media_type=CONTENT_TYPE)

    return routes
