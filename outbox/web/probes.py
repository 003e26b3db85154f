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
from outbox.web.route import authenticate

_REUSE_SECONDS = 1.0


class _LatestHealth:
    """Anyone may ask, so one check at a time serves all, and at most one starts a second."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._lock = asyncio.Lock()
        self._health: HealthChecks | None = None
        self._checked_at = 0.0

    async def get(self) -> HealthChecks:
        async with self._lock:
            if self._health is None or time.monotonic() - self._checked_at > _REUSE_SECONDS:
                self._health = await run_in_threadpool(check_health, self._store, self._settings)
                self._checked_at = time.monotonic()
            return self._health


def router(store: Store, settings: Settings) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    latest = _LatestHealth(store, settings)

    @routes.api_route("/livez", methods=["GET", "HEAD"])
    async def livez() -> Response:
        return JSONResponse({"ok": True})

    @routes.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> Response:
        health = await latest.get()
        return JSONResponse({"ok": health.ok, "checks": asdict(health)}, 200 if health.ok else 503)

    @routes.get("/metrics")
    async def metrics(request: Request) -> Response:
        if (await authenticate(request)).is_restricted:
            raise Forbidden("only the administrator may read the metrics: use OUTBOX_API_TOKEN")
        health = await latest.get()
        async with request.app.state.slots.take():
            text = await run_in_threadpool(render_metrics, store, settings, health)
        return Response(text, media_type=CONTENT_TYPE)

    return routes
