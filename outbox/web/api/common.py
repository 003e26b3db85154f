"""What the JSON routes share: how a request is read, and the types of its parts."""

import difflib
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.dependencies.models import Dependant
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders

from outbox.errors import InvalidInput
from outbox.manage.paging import DEFAULT_LIMIT, MAX_LIMIT
from outbox.model.names import MAX_NAME
from outbox.settings import Settings
from outbox.web.api.json_body import MAX_BODY, read_json
from outbox.web.bodies import SMALL_BODY
from outbox.web.route import AuthenticatedRoute, Handler, settings_of

PREFIX = "/api/v1"

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)


class _ParsedRequest(Request):
    """Hands FastAPI the value that `read_json` made, without keeping the body's bytes."""

    def __init__(self, request: Request, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        # `curl -d` calls everything a form.
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"
        self._value = value

    async def body(self) -> bytes:
        """FastAPI only asks whether this is empty."""
        return b"" if self._value is None else b"{}"

    async def json(self) -> Any:
        return self._value


class JsonRoute(AuthenticatedRoute):
    def body_limit(self, settings: Settings) -> int:
        return MAX_BODY

    async def read_and_respond(self, request: Request, handle: Handler) -> Response:
        self._check_query(request)
        settings, bodies = settings_of(request), request.app.state.bodies
        async with bodies.receive(request, self.body_limit(settings), "send less at once") as file:
            if len(start := file.read(SMALL_BODY + 1)) <= SMALL_BODY:
                value = read_json(start) if start else None
            else:
                file.seek(0)
                value = await run_in_threadpool(
                    lambda: read_json(file.read(), settings.max_payload)
                )
            if self.body_field is None and value not in (None, {}):
                raise InvalidInput("this route takes no body: give its options in the query")
            return await self.respond(_ParsedRequest(request, value), handle)

    def _check_query(self, request: Request) -> None:
        """A misspelt `tenant` or filter must not be taken for none."""
        for name in request.query_params:
            known = sorted(set(_query_names(self.dependant)))
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                advice = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
                raise InvalidInput(f"{name!r:.100} is not a parameter of this route: {advice}")
            if len(request.query_params.getlist(name)) > 1:
                raise InvalidInput(f"the parameter {name} is given more than once: keep one")


def json_router(tag: str, route_class: type[JsonRoute] = JsonRoute) -> APIRouter:
    return APIRouter(
        prefix=PREFIX,
        route_class=route_class,
        tags=[tag],
        generate_unique_id_function=lambda route: to_camel(route.name),
    )


def _query_names(dependant: Dependant) -> Iterator[str]:
    yield from (parameter.alias for parameter in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _query_names(inner)


class Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)


def _read_time(value: object) -> datetime:
    if not isinstance(value, str) or not _RFC_3339.fullmatch(value.upper()):
        raise ValueError("give a time such as 2030-01-31T12:00:00Z; in a query, write + as %2B")
    return datetime.fromisoformat(value.upper())


def _text(**rules: object) -> WithJsonSchema:
    """These rules are only for OpenAPI: `Admin` checks the value, with a clearer error."""
    return WithJsonSchema({"type": "string", **rules})


Time = Annotated[datetime, BeforeValidator(_read_time)]
Name = Annotated[str, _text(pattern="^[A-Za-z0-9_][A-Za-z0-9_.-]*$", maxLength=MAX_NAME)]
Key = Annotated[str, _text(maxLength=255)]
Since = Annotated[
    Time | None,
    Field(description="Received at or after this time. FAILED deliveries go by when they failed."),
]
Until = Annotated[Time | None, Field(description="Received before this time.")]
Force = Annotated[bool, Query(description="Repeat what a transactional handler has done.")]


async def _paging(
    cursor: Annotated[str | None, Query(description="The `nextCursor` of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = DEFAULT_LIMIT,
) -> dict[str, Any]:
    return {"cursor": cursor, "limit": limit}


Paging = Annotated[dict[str, Any], Depends(_paging)]
