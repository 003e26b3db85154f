"""The routes of Webhooq, an HTTP message broker: see docs/reference/webhooq.md."""

import difflib
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from fastapi import APIRouter, Request, Response

from outbox.endpoints.headers import WEBHOOQ_KEY_HEADERS, is_credential
from outbox.errors import Conflict, InvalidInput, NotFound
from outbox.manage import Admin
from outbox.model.headers import MESSAGE_ID, is_reserved
from outbox.model.names import DEFAULT_TENANT, check_name
from outbox.web.access import bearer_token
from outbox.web.route import (
    AuthenticatedRoute,
    CallersAdmin,
    Handler,
    header_text,
    idempotency_key,
    settings_of,
)

_CREDENTIAL_HEADERS = ("authorization", "cookie", "x-api-key", "x-auth-token")
_ABOUT_THE_CLIENT = ("user-agent", "accept-encoding")
# Proxies and load balancers describe the caller, or vouch for it, in headers with these words.
_IDENTITY = re.compile(
    "baggage|cert|envoy|forwarded|-ip$|oidc|principal|remote-|verif|^(cf|cloudfront|x-azure|x-ssl)-"
)
# Every repeat is possessive, so that no header makes the match backtrack.
_PARAMETER = r'\s*+;\s*+([\w*.-]++)\s*+(?:=\s*+(?:"([^"]*+)"|([^\s;,"]*+)))?'
_LINK = re.compile(rf"\s*+<([^<>]*+)>((?:{_PARAMETER})*+)\s*+;?\s*+(?:,|$)")
_LINK_FORM = 'write it as <https://example.com/hook>; rel="wq"'


class _Route(AuthenticatedRoute):
    async def read_and_respond(self, request: Request, handle: Handler) -> Response:
        for name in request.query_params.keys() - {"tenant"}:
            if difflib.get_close_matches(name.lower(), ["tenant"]):
                raise InvalidInput(f"{name!r:.100} is not a parameter: did you mean tenant?")
        advice = "send a reference to the data, or raise OUTBOX_MAX_PAYLOAD"
        limit = settings_of(request).max_payload
        async with request.app.state.bodies.receive(
            request, limit, advice
        ) as request.state.outbox_body:
            return await self.respond(request, handle)


router = APIRouter(route_class=_Route, include_in_schema=False)


@router.post("/exchange/{name}")
def declare_or_publish(name: str, request: Request, admin: CallersAdmin) -> Response:
    if "type" in request.query_params:
        with _as_bad_request():
            admin.exchanges.add(name, request.query_params["type"].lower())
        return Response(status_code=201)
    if not set(WEBHOOQ_KEY_HEADERS) & set(request.headers):
        raise InvalidInput(
            "give ?type=direct, topic or fanout to declare the exchange, "
            "or a routing key in x-wq-rkey to publish on it"
        )
    return publish(name, request, admin)


@router.post("/exchange/{name}/publish")
def publish(name: str, request: Request, admin: CallersAdmin) -> Response:
    event_id = _header(request, MESSAGE_ID) or idempotency_key(request) or str(uuid.uuid4())
    with _as_bad_request():
        receipt = admin.events.publish(
            _routing_key(request),
            request.state.outbox_body.read(),
            exchange=name,
            event_id=event_id,
            headers=_forwarded(request, admin.tenant != DEFAULT_TENANT) | {MESSAGE_ID: event_id},
            expires_at=timedelta(seconds=settings_of(request).webhooq_expiry),
        )
    stored_id = receipt.event_id.encode().decode("latin-1")
    return Response(status_code=202, headers={MESSAGE_ID: stored_id})


@router.delete("/exchange/{name}")
def delete_exchange(name: str, admin: CallersAdmin) -> Response:
    _require_possible("exchange", name)
    with _as_bad_request(Conflict):
        admin.exchanges.delete(name)
    return Response(status_code=204)


@router.post("/queue/{name}")
def declare_queue(name: str, admin: CallersAdmin) -> Response:
    with _as_bad_request():
        admin.queues.add(name)
    return Response(status_code=201)


@router.delete("/queue/{name}")
def delete_queue(name: str, admin: CallersAdmin) -> Response:
    _require_possible("queue", name)
    admin.queues.delete(name)
    return Response(status_code=204)


@router.post("/exchange/{name}/bind")
def bind(name: str, request: Request, admin: CallersAdmin) -> Response:
    with _as_bad_request():
        _change_binding(name, request, admin, add=True)
    return Response(status_code=201)


@router.delete("/exchange/{name}/bind")
def unbind(name: str, request: Request, admin: CallersAdmin) -> Response:
    _change_binding(name, request, admin, add=False)
    return Response(status_code=204)


def _change_binding(source: str, request: Request, admin: Admin, *, add: bool) -> None:
    key = _routing_key(request)
    exchange, queue, link = (_header(request, f"x-wq-{n}") for n in ("exchange", "queue", "link"))
    if exchange and not (queue or link):
        (admin.bindings.add if add else admin.bindings.remove)(source, key, exchange=exchange)
    elif exchange:
        raise InvalidInput("give either x-wq-exchange, or x-wq-queue and x-wq-link, not both")
    elif not queue:
        raise InvalidInput("x-wq-queue is missing: give it with x-wq-link, or give x-wq-exchange")
    elif not link:
        raise InvalidInput(f"x-wq-link is missing: {_LINK_FORM}")
    else:
        url, method = _read_link(link)
        change = admin.queues.bind if add else admin.queues.unbind
        change(queue, url, source=source, key=key, method=method)


def _read_link(text: str) -> tuple[str, str]:
    """Return the URL and the method."""
    links, at = [], 0
    while at < len(text):
        if not (match := _LINK.match(text, at)):
            raise InvalidInput(f"x-wq-link is malformed: {_LINK_FORM}")
        found = re.findall(_PARAMETER, match[2])
        parameters = {name.lower(): quoted or bare for name, quoted, bare in found}
        if "wq" in parameters.get("rel", "").lower().split():
            links.append((match[1], parameters.get("wq-method", "POST")))
        at = match.end()
    if len(links) != 1:
        raise InvalidInput(f'x-wq-link must have exactly one link with rel="wq": {_LINK_FORM}')
    return links[0]


def _routing_key(request: Request) -> str:
    keys = {_header(request, name) for name in WEBHOOQ_KEY_HEADERS}
    given = [key for key in keys if key is not None]
    if not given:
        raise InvalidInput("the routing key is missing: give x-wq-rkey, which may be empty")
    if len(given) > 1:
        raise InvalidInput("x-wq-rkey and x-wq-routing-key differ: give one of them")
    return given[0]


def _header(request: Request, name: str) -> str | None:
    values = set(request.headers.getlist(name))
    if len(values) > 1:
        raise InvalidInput(f"{name} is given more than once, with different values: keep one")
    return header_text(name, values.pop()) if values else None


def _forwarded(request: Request, is_for_customer: bool) -> dict[str, str]:
    """A customer can read their tenant's messages, so those get no credential of a proxy."""
    headers = request.headers
    per_hop = ",".join(headers.getlist("connection")).lower().replace(" ", "").split(",")
    token = bearer_token(request)
    values = {name: ", ".join(headers.getlist(name)) for name in headers}
    return {
        name: header_text(name, value)
        for name, value in values.items()
        if not is_reserved(name)
        and name not in (*per_hop, *_CREDENTIAL_HEADERS, *_ABOUT_THE_CLIENT)
        and not (is_for_customer and _may_be_a_proxys(name))
        and not (token and token in value)
    }


def _may_be_a_proxys(name: str) -> bool:
    is_suspect = is_credential(name) or _IDENTITY.search(name) is not None
    return is_suspect and name not in (*WEBHOOQ_KEY_HEADERS, "idempotency-key")


def _require_possible(what: str, name: str) -> None:
    try:
        check_name(f"the {what}", name)
    except InvalidInput as error:
        raise NotFound(str(error)) from None


@contextmanager
def _as_bad_request(*errors: type[Exception]) -> Iterator[None]:
    """Where the JSON API answers 404 or 409, Webhooq's clients expect 400."""
    caught = errors or (NotFound, Conflict)
    try:
        yield
    except caught as error:
        raise InvalidInput(str(error)) from None
