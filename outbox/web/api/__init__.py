"""The JSON API under /api/v1: see docs/api.md."""

from functools import cache

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from outbox.web.api import deliveries, endpoints, events, routing, tokens
from outbox.web.api.openapi import describe

PREFIX = "/api/v1"


def install(app: FastAPI) -> None:
    for router in (*events.routers, deliveries.router, endpoints.router, routing.router):
        app.include_router(router, prefix=PREFIX)
    app.include_router(tokens.router, prefix=PREFIX)
    document = cache(lambda: describe(app, PREFIX))

    @app.get(f"{PREFIX}/openapi.json", include_in_schema=False)
    def openapi() -> JSONResponse:
        return JSONResponse(document())
