"""What surrounds every view: the session, the form's checks, errors and security headers."""

from collections.abc import Awaitable, Callable

from pymongo.errors import PyMongoError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from outbox.errors import ConfigurationError, NotFound, OutboxError
from outbox.settings import Settings
from outbox.store import Store
from outbox.web.access import Access
from outbox.web.dashboard.forms import read_form
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.sessions import SESSION_COOKIE, Sessions
from outbox.web.problems import status_of

View = Callable[[PageRequest], Response]
Handler = Callable[[Request], Awaitable[Response]]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TITLES = {
    400: "That cannot be used",
    403: "That is not allowed",
    404: "Not found",
    409: "Nothing was changed",
    413: "That is too large",
    503: "The server is not set up for this",
}
_RETRY_AFTER = "5"


class Site:
    def __init__(self, access: Access, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._sessions = Sessions(access, settings)

    def public(self, view: View) -> Handler:
        async def handle(request: Request) -> Response:
            visit = PageRequest(request, self._store, self._settings, self._sessions)
            try:
                if request.method == "POST":
                    visit.form = await read_form(request)
                async with request.app.state.turns.take():
                    response = await run_in_threadpool(view, visit)
            except OutboxError as error:
                response = _refused(visit, error)
            except PyMongoError as error:
                request.app.state.outage.failed(error)
                response = _away(visit)
            except HTTPException as error:
                if error.status_code != 503:
                    raise
                response = _away(visit)
            response.headers.update(_HEADERS)
            return response

        return handle

    def private(self, view: View) -> Handler:
        def signed_in(visit: PageRequest) -> Response:
            visit.rights = self._sessions.resume(visit.request.cookies.get(SESSION_COOKIE, ""))
            if visit.rights is None:
                wanted = visit.back("") if visit.request.method == "POST" else visit.here
                next_page = None if wanted == visit.links.to() else wanted
                return visit.redirect(visit.links.to("sign-in", next=next_page))
            if tenant := (visit.query("tenant") or "").strip():
                visit.rights = visit.rights.for_tenant(tenant)
            response = view(visit)
            visit.request.app.state.outage.ended()
            return response

        return self.public(signed_in)


def no_such_page(visit: PageRequest) -> Response:
    raise NotFound("there is no page at this address")


def _refused(visit: PageRequest, error: OutboxError) -> Response:
    status, message = status_of(error), str(error)
    if isinstance(error, ConfigurationError):
        visit.request.app.state.outage.failed(error)
        if not visit.is_administrator:
            message = "ask the administrator to look at the server's log"
    title = _TITLES[status]
    return visit.offline_page("refused", status, title=title, message=message, code=status)


def _away(visit: PageRequest) -> Response:
    response = visit.offline_page("away", 503)
    response.headers["Retry-After"] = _RETRY_AFTER
    return response
