"""Endpoints and their secrets."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, ValidationError, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from outbox.manage.endpoints import DEFAULT_OVERLAP
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.views import EndpointInfo, Page, Published, View
from outbox.model import endpoint as limits
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.web.api.common import Body, Cursor, Key, Limit, Name, json_router
from outbox.web.route import Caller

router = json_router("endpoints")

Concurrency = Annotated[int, Field(ge=1, le=limits.MAX_CONCURRENCY)]
Rate = Annotated[
    float,
    Field(ge=limits.MIN_RATE_LIMIT, le=limits.MAX_RATE_LIMIT, description="Deliveries a second."),
]
Method = Literal["POST", "PUT", "PATCH", "DELETE", "GET"]
Url = Annotated[str, Field(examples=["https://example.com/hooks"])]


class _NewEndpoint(Body):
    name: Name
    keys: list[Key] = Field([], description="Bound from the exchange `source`.")
    source: Name = DEFAULT_EXCHANGE
    max_concurrency: Concurrency = limits.DEFAULT_MAX_CONCURRENCY
    rate_limit: Rate | None = None
    block_on_failure: bool = False


class NewWebhook(_NewEndpoint):
    """A URL that gets a signed request for each event."""

    kind: Literal["webhook"] = "webhook"
    url: Url
    secret: str | None = Field(None, description="`whsec_…` or `whsk_…`. By default one is made.")
    signing: Literal["hmac", "ed25519"] | None = None
    headers: dict[str, str] | None = None
    method: Method = "POST"


class NewCeleryTask(_NewEndpoint):
    """A task of another Celery app. For the administrator."""

    kind: Literal["celery"]
    broker_url: str
    task: Key
    queue: Key | None = None
    transport_options: dict[str, Any] | None = None


class NewKombuExchange(_NewEndpoint):
    """An exchange on a message broker. For the administrator."""

    kind: Literal["kombu"]
    broker_url: str
    exchange: Key
    exchange_type: Literal["topic", "direct", "fanout", "headers"] = "topic"
    routing_key: Key | None = None
    transport_options: dict[str, Any] | None = None


def _kind_of(body: object) -> str:
    return str(body.get("kind", "webhook")) if isinstance(body, dict) else "webhook"


def _without_kind_in_errors(body: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(body)
    except ValidationError as error:
        if error.errors()[0]["type"] == "union_tag_invalid":
            raise ValueError("kind must be webhook, celery or kombu") from None
        faults: Any = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
        raise ValidationError.from_exception_data(error.title, faults) from None


NewEndpoint = Annotated[
    Annotated[NewWebhook, Tag("webhook")]
    | Annotated[NewCeleryTask, Tag("celery")]
    | Annotated[NewKombuExchange, Tag("kombu")],
    Discriminator(_kind_of),
    WrapValidator(_without_kind_in_errors),
]


class Change(Body):
    """What is left out stays, and so does a masked value. A null `rateLimit` lifts the limit."""

    url: Url | None = None
    headers: dict[str, str] | None = None
    method: Method | None = None
    max_concurrency: Concurrency | None = None
    rate_limit: Rate | None = None
    block_on_failure: bool | None = None


class Rotation(Body):
    """During `overlap`, requests carry the old signature too."""

    secret: str | None = None
    overlap: float | str = Field(DEFAULT_OVERLAP, description="Seconds, or such as `5m` or `7d`.")


@dataclass(frozen=True)
class CreatedEndpoint(EndpointInfo):
    """A new endpoint. For a webhook, `secret` is what its receiver verifies with."""

    secret: str | None = field(repr=False)


@dataclass(frozen=True)
class Secret(View):
    """What the receiver verifies with: a `whsec_` secret, or a `whpk_` public key."""

    secret: str = field(repr=False)


@router.post("/endpoints", status_code=201)
def add_endpoint(new: NewEndpoint, admin: Caller) -> CreatedEndpoint:
    endpoints, arguments = admin.endpoints, new.model_dump(exclude={"kind"})
    if new.kind == "webhook":
        return CreatedEndpoint(
            **vars(endpoints.add(**arguments)), secret=endpoints.secret(new.name)
        )
    add = endpoints.add_celery if new.kind == "celery" else endpoints.add_kombu
    return CreatedEndpoint(**vars(add(**arguments)), secret=None)


@router.get("/endpoints")
def list_endpoints(
    admin: Caller, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT
) -> Page[EndpointInfo]:
    return admin.endpoints.list(cursor=cursor, limit=limit)


@router.get("/endpoints/{name}")
def get_endpoint(name: Name, admin: Caller) -> EndpointInfo:
    return admin.endpoints.get(name)


@router.patch("/endpoints/{name}")
def update_endpoint(name: Name, change: Change, admin: Caller) -> EndpointInfo:
    return admin.endpoints.update(name, **change.model_dump(exclude_unset=True))


@router.delete("/endpoints/{name}", status_code=204)
def delete_endpoint(name: Name, admin: Caller) -> None:
    """With its bindings. Its pending deliveries end as FAILED."""
    admin.endpoints.delete(name)


@router.post("/endpoints/{name}/pause")
def pause_endpoint(name: Name, admin: Caller) -> EndpointInfo:
    """Hold its deliveries. Those that are being sent finish."""
    return admin.endpoints.pause(name)


@router.post("/endpoints/{name}/resume")
def resume_endpoint(name: Name, admin: Caller) -> EndpointInfo:
    """Send again, whether it was paused, disabled, asked to wait or found dead."""
    return admin.endpoints.resume(name)


@router.get("/endpoints/{name}/secret")
def get_secret(name: Name, admin: Caller) -> Secret:
    return Secret(admin.endpoints.secret(name))


@router.post("/endpoints/{name}/rotate-secret")
def rotate_secret(name: Name, admin: Caller, rotation: Rotation | None = None) -> Secret:
    return Secret(admin.endpoints.rotate_secret(name, **dict(rotation or ())))


@router.post("/endpoints/{name}/test", status_code=202)
def send_test_event(name: Name, admin: Caller) -> Published:
    """Publish an event that reaches this endpoint alone, whatever its bindings."""
    return admin.endpoints.send_test(name)
