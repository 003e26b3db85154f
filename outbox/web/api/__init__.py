"""The JSON API under /api/v1: see docs/reference/api.md."""

from functools import cache

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from outbox.web.api import (
    deliveries,
    endpoints,
    event_types,
    events,
    publishing,
    pull,
    routing,
    sources,
    tasks,
    tenants,
    tokens,
)
from outbox.web.api.openapi import describe
from outbox.web.api.reference import reference_page
from outbox.web.batching import Batcher

PREFIX = "/api/v1"


@cache
def _router() -> APIRouter:
    """FastAPI analyses a route anew wherever it is included, so all apps share one inclusion."""
    api = APIRouter()
    modules = (
        events,
        deliveries,
        tasks,
        endpoints,
        pull,
        sources,
        routing,
        event_types,
        tokens,
        tenants,
    )
    for router in (publishing.one, publishing.many, *(module.router for module in modules)):
        api.include_router(router, prefix=PREFIX)
    return api


def install(app: FastAPI) -> None:
    app.state.writes = Batcher(publishing.store_together, app.state.slots)
    app.router.routes += _router().routes
    document = cache(lambda: describe(app, PREFIX))

    @app.get(f"{PREFIX}/openapi.json", include_in_schema=False)
    def openapi(request: Request) -> Response:
        root = request.scope.get("root_path")
        return JSONResponse(document() | ({"servers": [{"url": root}]} if root else {}))

    @app.get(f"{PREFIX}/docs", include_in_schema=False)
    def reference(request: Request) -> Response:
        return reference_page(document(), request.scope.get("root_path", ""))
