"""Every page and action, by path. Plain Starlette routes stay out of the OpenAPI document."""

from fastapi import FastAPI
from starlette.routing import Route

from outbox.web.dashboard import assets
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages import (
    admin,
    deliveries,
    endpoint_forms,
    endpoints,
    event_types,
    events,
    overview,
    replays,
    search,
    secret,
    sign_in,
    sources,
    tasks,
)
from outbox.web.dashboard.portal import routes as portal
from outbox.web.dashboard.rendering import compile_templates
from outbox.web.dashboard.sessions import Sessions
from outbox.web.dashboard.site import Site, no_such_page

_ENDPOINT = "/ui/endpoints/{owner}/{name}"
_SOURCE = "/ui/sources/{owner}/{name}"

# Each of these views shows a form, and takes its post.
_FORMS = {
    "/ui/tokens": admin.tokens,
    "/ui/portal-links": admin.portal_links,
    "/ui/limits": admin.limits,
    "/ui/event-types": event_types.show_or_save,
    "/ui/endpoints/new": endpoint_forms.add,
    f"{_ENDPOINT}/edit": endpoint_forms.edit,
}
PAGES = _FORMS | {
    "/": overview.show,
    "/ui": overview.show,
    "/ui/search": search.find,
    "/ui/events": events.show,
    "/ui/events/{ref}": events.show_one,
    "/ui/events/{ref}/payload": events.download,
    "/ui/deliveries": deliveries.show,
    "/ui/deliveries/{id}": deliveries.show_one,
    "/ui/replay": replays.confirm_matching,
    "/ui/discard": replays.confirm_discarding,
    "/ui/tasks": tasks.show,
    "/ui/tasks/{id}": tasks.show_one,
    "/ui/tenants": admin.show_tenants,
    "/ui/audit-log": admin.show_audit_log,
    "/ui/endpoints": endpoints.show,
    _ENDPOINT: endpoints.show_one,
    f"{_ENDPOINT}/secret": secret.show,
    "/ui/sources": sources.show,
    _SOURCE: sources.show_one,
}
ACTIONS = _FORMS | {
    "/ui/sign-out": sign_in.sign_out,
    "/ui/events/replay": replays.replay_events,
    "/ui/events/{ref}/replay": replays.replay_event,
    "/ui/deliveries/replay": replays.replay_deliveries,
    "/ui/deliveries/{id}/replay": replays.replay_delivery,
    "/ui/deliveries/{id}/cancel": replays.cancel_delivery,
    "/ui/replay": replays.replay_matching,
    "/ui/discard": replays.discard_matching,
    "/ui/events/{ref}/discard": events.discard,
    "/ui/events/{ref}/erase": events.erase,
    "/ui/tokens/{id}/revoke": admin.revoke,
    "/ui/event-types/delete": event_types.delete,
    f"{_ENDPOINT}/rotate": secret.rotate,
    f"{_ENDPOINT}/pause": endpoints.pause,
    f"{_ENDPOINT}/resume": endpoints.resume,
    f"{_ENDPOINT}/test": endpoints.send_test,
    f"{_ENDPOINT}/backfill": endpoints.backfill,
    f"{_ENDPOINT}/bind": endpoints.bind,
    f"{_ENDPOINT}/unbind": endpoints.unbind,
    f"{_ENDPOINT}/delete": endpoints.delete,
    "/ui/tasks/pause": tasks.pause,
    "/ui/tasks/resume": tasks.resume,
    "/ui/tasks/{id}/cancel": tasks.cancel,
    "/ui/tasks/{id}/retry": tasks.retry,
    "/ui/sources": sources.add,
    f"{_SOURCE}/edit": sources.edit,
    f"{_SOURCE}/rotate": sources.rotate,
    f"{_SOURCE}/delete": sources.delete,
}


def install(app: FastAPI) -> None:
    compile_templates()
    access, settings = app.state.access, app.state.settings
    site = Site(PageRequest, Sessions(access, settings, "dashboard"))
    app.router.routes += [
        Route("/ui/static/{name}", assets.serve),
        *site.routes("GET", {"/ui/sign-in": sign_in.show}, public=True),
        *site.routes("POST", {"/ui/sign-in": sign_in.sign_in}, public=True),
        *site.routes("GET", PAGES | {"/ui/{rest:path}": no_such_page}),
        *site.routes("POST", ACTIONS),
        *portal.routes(Sessions(access, settings, "portal")),
    ]
