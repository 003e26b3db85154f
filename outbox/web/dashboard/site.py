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
        async def handle(http: Request) -> Response:
            request = PageRequest(http, self._store, self._settings, self._sessions)
            try:
                if http.method == "POST":
                    request.form = await read_form(http)
                async with http.app.state.slots.take():
                    response = await run_in_threadpool(view, request)
            except OutboxError as error:
                response = _refused(request, error)
            except PyMongoError as error:
                http.app.state.outage.failed(error)
                response = _unavailable(request)
            except HTTPException as error:
                if error.status_code != 503:
                    raise
                response = _unavailable(request)
            response.headers.update(_HEADERS)
            return response

        return handle

    def private(self, view: View) -> Handler:
        def signed_in(request: PageRequest) -> Response:
            request.rights = self._sessions.resume(request.http.cookies.get(SESSION_COOKIE, ""))
            if request.rights is None:
                wanted = request.back("") if request.http.method == "POST" else request.here
                next_page = None if wanted == request.links.to() else wanted
                return request.redirect(request.links.to("sign-in", next=next_page))
            if tenant := (request.query("tenant") or "").strip():
                request.rights = request.rights.for_tenant(tenant)
            response = view(request)
            request.http.app.state.outage.ended()
            return response

        return self.public(signed_in)


def no_such_page(request: PageRequest) -> Response:
    raise NotFound("there is no page at this address")


def _refused(request: PageRequest, error: OutboxError) -> Response:
    status, message = status_of(error), str(error)
    if isinstance(error, ConfigurationError):
        request.http.app.state.outage.failed(error)
        if not request.is_administrator:
            message = "ask the administrator to look at the server's log"
    title = _TITLES[status]
    return request.offline_page("refused", status, title=title, message=message, code=status)


def _unavailable(request: PageRequest) -> Response:
    response = request.offline_page("unavailable", 503)
    response.headers["Retry-After"] = _RETRY_AFTER
    return response
