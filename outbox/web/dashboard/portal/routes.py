"""Every page and action of the portal, by path."""

from starlette.routing import Route

from outbox.web.dashboard import assets
from outbox.web.dashboard.pages import deliveries as shared_deliveries
from outbox.web.dashboard.pages import endpoints as shared
from outbox.web.dashboard.pages import events, replays, secret
from outbox.web.dashboard.portal import (
    deliveries,
    endpoint_form,
    endpoints,
    entry,
    event_types,
    theme,
)
from outbox.web.dashboard.portal.request import PortalRequest
from outbox.web.dashboard.sessions import Sessions
from outbox.web.dashboard.site import Site, no_such_page

_HOME = "/portal/{tenant}"
_ENDPOINT = f"{_HOME}/endpoints/{{name}}"

_ENTRANCES = {
    "/portal": entry.follow_link,
    "/portal/": entry.follow_link,
    f"{_HOME}/enter": entry.enter,
}
# Each of these views shows a form, and takes its post.
_FORMS = {
    f"{_HOME}/new-endpoint": endpoint_form.add,
    f"{_ENDPOINT}/edit": endpoint_form.edit,
}
PAGES = _FORMS | {
    _HOME: endpoints.show,
    f"{_HOME}/": endpoints.show,
    f"{_HOME}/endpoints": endpoints.show,
    _ENDPOINT: endpoints.show_one,
    f"{_ENDPOINT}/secret": secret.show,
    f"{_HOME}/event-types": event_types.show,
    f"{_HOME}/guide": lambda request: request.page("guide"),
    f"{_HOME}/deliveries": deliveries.show,
    f"{_HOME}/deliveries/{{id}}": shared_deliveries.show_one,
    f"{_HOME}/events/{{ref}}/payload": events.download,
    f"{_HOME}/replay": replays.confirm_matching,
}
ACTIONS = _FORMS | {
    f"{_ENDPOINT}/secret": secret.reveal,
    f"{_ENDPOINT}/rotate": secret.rotate,
    f"{_ENDPOINT}/test": endpoints.send_test,
    f"{_ENDPOINT}/resend": endpoints.resend,
    f"{_ENDPOINT}/pause": shared.pause,
    f"{_ENDPOINT}/resume": shared.resume,
    f"{_ENDPOINT}/delete": shared.delete,
    f"{_HOME}/deliveries/replay": replays.replay_deliveries,
    f"{_HOME}/deliveries/{{id}}/replay": replays.replay_delivery,
    f"{_HOME}/deliveries/{{id}}/cancel": replays.cancel_delivery,
    f"{_HOME}/replay": replays.replay_matching,
}


def routes(sessions: Sessions) -> list[Route]:
    site = Site(PortalRequest, sessions)
    return [
        # No tenant can be called "-". The files lie under /portal, which may be all that a
        # proxy lets through.
        Route("/portal/-/theme.css", theme.serve),
        Route("/portal/-/{name}", assets.serve),
        *site.routes("GET", _ENTRANCES, public=True),
        *site.routes("GET", PAGES | {f"{_HOME}/{{rest:path}}": no_such_page}),
        *site.routes("POST", ACTIONS),
    ]
