"""What surrounds every view: the session, the form's checks, errors and security headers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar
from urllib.parse import parse_qsl

from pymongo.errors import PyMongoError
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outbox.errors import ConfigurationError, Forbidden, InvalidInput, NotFound, OutboxError
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.sessions import Sessions
from outbox.web.problems import status_of
from outbox.web.slots import RequestSlots

R = TypeVar("R", bound=PageRequest)
View = Callable[[R], Response]

MAX_FORM_BYTES = 256 * 1024
MAX_FIELDS = 1100  # The portal has a checkbox for each of up to 1,000 event types.

_POLICY = {
    "default-src": "'none'",
    "style-src": "'self'",
    "script-src": "'self'",
    "connect-src": "'self'",
    "form-action": "'self'",
    "base-uri": "'none'",
}
_HEADERS = {"Cross-Origin-Opener-Policy": "same-origin", "Referrer-Policy": "strict-origin"}
_TITLES = {
    400: "That cannot be used",
    403: "That is not allowed",
    404: "Not found",
    409: "Nothing was changed",
    413: "That is too large",
    503: "The server is not set up for this",
}
_RETRY_AFTER = "5"


@dataclass(frozen=True)
class Site(Generic[R]):
    """Turns the views of the dashboard, or of the portal, into Starlette's routes."""

    request_type: type[R]
    sessions: Sessions

    def routes(
        self, method: str, views: Mapping[str, View[R]], *, public: bool = False
    ) -> list[Route]:
        return [
            Route(path, partial(self._handle, view, public), methods=[method])
            for path, view in views.items()
        ]

    async def _handle(self, view: View[R], public: bool, http: Request) -> Response:
        state = http.app.state
        request = self.request_type(http, state.store, state.settings, self.sessions)
        try:
            if request.is_post:
                request.form = await _read_form(http)
            response = await _answer(view, public, request)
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


async def _read_form(request: Request) -> QueryParams:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise Forbidden("this form was sent from another site, so nothing was changed")
    bodies = request.app.state.bodies
    async with bodies.receive(request, MAX_FORM_BYTES, "shorten the form's fields") as file:
        body = file.read()
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise InvalidInput(f"a form is UTF-8 text with at most {MAX_FIELDS:,} fields") from None
    return QueryParams([*fields])


async def _answer(view: View[R], public: bool, request: R) -> Response:
    state = request.http.app.state
    slots: RequestSlots = state.slots
    # The session comes first, so that a form which outlived it leads to the sign-in.
    if not (public or await slots.run(request.resume_session)):
        return request.signed_out()
    # A token may be revoked while the request waits for its tenant's share of the slots.
    must_check_again = not (public or slots.is_free_for(request.sender))

    def in_slot() -> Response:
        if must_check_again and not request.resume_session():
            return request.signed_out()
        if request.is_post:
            request.check_csrf_token()
        response = view(request)
        if not public:
            state.outage.ended()
        return response

    return await slots.run_for(request.sender, in_slot)


def no_such_page(request: PageRequest) -> Response:
    raise NotFound("there is no page at this address")


def _refused(request: PageRequest, error: OutboxError) -> Response:
    status = status_of(error)
    if isinstance(error, ConfigurationError):
        request.http.app.state.outage.failed(error)
    title = _TITLES.get(status, "That did not work")
    return request.offline_page("refused", status, title=title, message=request.wording(error))


def _unavailable(request: PageRequest) -> Response:
    response = request.offline_page("unavailable", 503)
    response.headers["Retry-After"] = _RETRY_AFTER
    return response
