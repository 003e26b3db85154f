"""What surrounds every view: the session, the form's checks, errors and security headers."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from pymongo.errors import PyMongoError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from outbox.errors import ConfigurationError, NotFound, OutboxError
from outbox.web.dashboard.forms import read_form
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.sessions import Sessions
from outbox.web.problems import status_of

R = TypeVar("R", bound=PageRequest)
Handler = Callable[[Request], Awaitable[Response]]

_POLICY = {
    "default-src": "'none'",
    "style-src": "'self'",
    "script-src": "'self'",
    "connect-src": "'self'",
    "form-action": "'self'",
    "base-uri": "'none'",
}
_HEADERS = {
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


class Site(Generic[R]):
    """Turns the views of the dashboard, or of the portal, into Starlette's handlers."""

    def __init__(self, request_type: type[R], sessions: Sessions) -> None:
        self._request_type = request_type
        self._sessions = sessions

    def public(self, view: Callable[[R], Response]) -> Handler:
        return self._handler(view, needs_session=False)

    def private(self, view: Callable[[R], Response]) -> Handler:
        return self._handler(view, needs_session=True)

    def _handler(self, view: Callable[[R], Response], *, needs_session: bool) -> Handler:
        def answer(request: R) -> Response:
            # The session comes first, so that a form which outlived it leads to the sign-in.
            if needs_session and not request.resume_session():
                return request.signed_out()
            if request.http.method == "POST":
                request.check_csrf_token()
            response = view(request)
            if needs_session:
                request.http.app.state.outage.ended()
            return response

        async def handle(http: Request) -> Response:
            state = http.app.state
            request = self._request_type(http, state.store, state.settings, self._sessions)
            try:
                if http.method == "POST":
                    request.form = await read_form(http)
                async with state.slots.take():
                    response = await run_in_threadpool(answer, request)
            except OutboxError as error:
                response = _refused(request, error)
            except PyMongoError as error:
                state.outage.failed(error)
                response = _unavailable(request)
            except HTTPException as error:
                if error.status_code != 503:
                    raise
                response = _unavailable(request)
            policy = "; ".join(map(" ".join, (_POLICY | request.content_sources).items()))
            response.headers.update(_HEADERS | {"Content-Security-Policy": policy})
            return response

        return handle


def no_such_page(request: PageRequest) -> Response:
    raise NotFound("there is no page at this address")


def _refused(request: PageRequest, error: OutboxError) -> Response:
    status, message = status_of(error), str(error)
    if isinstance(error, ConfigurationError):
        request.http.app.state.outage.failed(error)
        if not request.is_administrator:
            message = "ask the people who run this service to look at its log"
    title = _TITLES.get(status, "That did not work")
    return request.offline_page("refused", status, title=title, message=message, code=status)


def _unavailable(request: PageRequest) -> Response:
    response = request.offline_page("unavailable", 503)
    response.headers["Retry-After"] = _RETRY_AFTER
    return response
