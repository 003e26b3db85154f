"""Puts the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from outbox.manage import Admin
from outbox.settings import Settings, load_settings
from outbox.store import Store
from outbox.web import api, dashboard, probes, problems, webhooq
from outbox.web.access import Access
from outbox.web.middleware import RequestChecks
from outbox.web.route import RequestSlots


def create_app(settings: Settings | None = None) -> FastAPI:
    """The app starts whether or not MongoDB is there, and answers 503 while it is not."""
    settings = settings or load_settings()
    store = Store.connect(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        store.close()

    # FastAPI's pages for the OpenAPI document load their scripts from another site.
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.settings = settings
    app.state.store = store
    app.state.access = Access(Admin.from_store(store, settings), settings)
    app.state.slots = app.state.turns = RequestSlots(settings.mongo_timeout)
    app.add_middleware(RequestChecks, settings=settings)
    problems.install(app)
    app.include_router(probes.router(store, settings))
    api.install(app)
    app.include_router(webhooq.router)
    dashboard.install(app)
    return app
