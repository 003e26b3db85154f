"""Puts the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from outbox.manage import Admin
from outbox.settings import Settings, load_settings
from outbox.store import Store
from outbox.web import api, probes, problems, sources, webhooq
from outbox.web.access import Access
from outbox.web.api.tenants import MAX_EXPORTS
from outbox.web.bodies import LargeBodies
from outbox.web.dashboard import routes as dashboard
from outbox.web.long_polls import LongPolls
from outbox.web.middleware import RequestChecks
from outbox.web.slots import MAX_AT_ONCE, RequestSlots


def create_app(settings: Settings | None = None, **changes: object) -> FastAPI:
    """Return the API, the dashboard and the portal as an ASGI app, to run or to mount.

    Keywords are settings, and win over the environment. `api_token` is required. The app starts
    whether or not MongoDB is there, and answers 503 while it is not.
    """
    settings = settings.changed(**changes) if settings else load_settings(**changes)
    store = Store.connect(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        store.close()

    # FastAPI's pages for the OpenAPI document load their scripts from another site.
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.settings = settings
    app.state.store = store
    app.state.slots = slots = RequestSlots(MAX_AT_ONCE, settings.mongo_timeout)
    app.state.long_polls = LongPolls(store, slots, settings.mongo_timeout)
    app.state.exports = RequestSlots(MAX_EXPORTS, patience=0)
    app.state.bodies = LargeBodies()
    app.state.admin = admin = Admin.from_store(store, settings)
    app.state.access = Access(admin, settings, slots)
    app.add_middleware(RequestChecks, settings=settings)
    problems.install(app)
    api.install(app)  # Routes are tried in order, and publishing is the busiest.
    sources.install(app)
    app.include_router(probes.router(store, settings))
    app.include_router(webhooq.router)
    dashboard.install(app)
    return app
