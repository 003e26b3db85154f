"""Every error as an RFC 9457 problem."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from pymongo.errors import PyMongoError
from starlette.exceptions import HTTPException
from starlette.routing import Match

from outbox.errors import (
    BadSignature,
    Conflict,
    Forbidden,
    InvalidInput,
    NotFound,
    OutboxError,
    RateLimited,
    TooLarge,
    Unauthorized,
)
from outbox.logs import Outage
from outbox.web.bodies import sender_of

MEDIA_TYPE = "application/problem+json"

_MAX_ERRORS = 20
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_STATUSES = (
    (TooLarge, 413),
    (InvalidInput, 400),
    (Unauthorized, 401),
    (BadSignature, 401),
    (Forbidden, 403),
    (NotFound, 404),
    (Conflict, 409),
    (RateLimited, 429),
)
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_DATABASE_AWAY = (
    "MongoDB did not confirm this request, which may or may not have taken effect: try again. "
    "An event with an eventId is stored once, however often it is published"
)

log = logging.getLogger(__name__)


class Fault(BaseModel):
    """One thing that is wrong with a request."""

    field: str
    detail: str


class Problem(BaseModel):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[Fault] = []


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **members: object
) -> Response:
    title = HTTPStatus(status).phrase
    body = {"type": "about:blank", "title": title, "status": status, "detail": detail, **members}
    headers = {**_HEADERS.get(status, {}), **(headers or {})}
    return Response(json.dumps(body) + "\n", status, headers, MEDIA_TYPE)


def status_of(error: OutboxError) -> int:
    """What is not the request's fault is the deployment's, which an operator can mend."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


def problem_for(error: OutboxError) -> Response:
    wait = (
        {"retry-after": str(math.ceil(error.retry_after))} if isinstance(error, RateLimited) else {}
    )
    return problem(status_of(error), str(error), wait)


def for_outsiders(error: OutboxError) -> str:
    """Word an error for anyone but the administrator, who alone can change a setting."""
    if (status := status_of(error)) == 503:
        return "ask the people who run this service to look at its log"
    cause, _, advice = str(error).rpartition(": ")
    if "OUTBOX_ALLOW_NETWORKS" in advice:
        return f"{cause}: give a URL that can be reached from the internet"
    return cause if status in (400, 413) and "OUTBOX_" in advice else str(error)


def install(app: FastAPI) -> None:
    app.state.outage = outage = Outage(log, "serve requests")

    @app.exception_handler(OutboxError)
    async def refused(request: Request, error: OutboxError) -> Response:
        if (status := status_of(error)) == 503:
            outage.failed(error)
        if sender_of(request) is not None and (text := for_outsiders(error)) != str(error):
            return problem(status, text)
        return problem_for(error)

    @app.exception_handler(PyMongoError)
    async def database_failed(_: Request, error: PyMongoError) -> Response:
        outage.failed(error)
        return problem(503, _DATABASE_AWAY)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        faults = [_fault(one) for one in error.errors()[:_MAX_ERRORS]]
        detail = "; ".join(f"{fault['field']}: {fault['detail']}" for fault in faults)
        return problem(400, detail, errors=faults)

    @app.exception_handler(HTTPException)
    async def not_served(request: Request, error: HTTPException) -> Response:
        if error.status_code == 405:
            allowed = ", ".join(_allowed_methods(request))
            return problem(405, f"this path takes {allowed}", {"allow": allowed})
        if error.status_code == 404 and error.detail == HTTPStatus.NOT_FOUND.phrase:
            return problem(404, "there is no such path: see /api/v1/docs")
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> Response:
        return problem(500, "the server failed: its log has the cause")


def _fault(error: Mapping[str, Any]) -> dict[str, str]:
    """A fault never quotes the value, which may be a secret."""
    place: Sequence[Any] = error["loc"]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in place[1:])
    field = "".join(steps).removeprefix(".") or place[0]
    return {"field": field, "detail": error["msg"].removeprefix("Value error, ")}


def _allowed_methods(request: Request) -> list[str]:
    """Starlette names those of the first route with this path alone."""
    scope = {name: request.scope.get(name, "") for name in ("type", "path", "root_path", "headers")}
    return [
        method
        for method in _METHODS
        if any(
            route.matches(scope | {"method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    ]
