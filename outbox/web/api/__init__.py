"""The JSON API under /api/v1: see docs/reference/api.md."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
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
from outbox.web.api.common import PREFIX
from outbox.web.api.openapi import describe
from outbox.web.api.reference import reference_page
from outbox.web.batching import Batcher

_ROUTERS = (
    publishing.one,
    publishing.many,
    events.router,
    deliveries.router,
    tasks.router,
    endpoints.router,
    pull.router,
    sources.router,
    routing.router,
    event_types.router,
    tokens.router,
    tenants.router,
)


def install(app: FastAPI) -> None:
    app.state.writes = Batcher(
        partial(publishing.store_together, app.state.access), app.state.slots
    )
    # `include_router` would analyse each route anew for every app.
    app.router.routes += [route for router in _ROUTERS for route in router.routes]
    document = cache(lambda: describe(app, PREFIX))

    @app.get(f"{PREFIX}/openapi.json", include_in_schema=False)
    def openapi(request: Request) -> Response:
        root = request.scope.get("root_path")
        return JSONResponse(document() | ({"servers": [{"url": root}]} if root else {}))

    @app.get(f"{PREFIX}/docs", include_in_schema=False)
    def reference(request: Request) -> Response:
        return reference_page(document(), request.scope.get("root_path", ""))
