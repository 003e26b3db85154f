"""Endpoints and their secrets."""

from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Query
from pydantic import Discriminator, Field, Tag, ValidationError, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from outbox.endpoints.kinds import addable_kinds, changeable_fields
from outbox.endpoints.options import ALL_OPTIONS, KEYS, SOURCE, Option
from outbox.endpoints.schema import model_of
from outbox.manage.previews import SAMPLE_KEY
from outbox.manage.secrets import DEFAULT_OVERLAP
from outbox.manage.views import BackfillInfo, EndpointInfo, Page, Preview, Published, View
from outbox.model.endpoint import CUSTOMER_KINDS, EndpointHealth, Kind
from outbox.web.api.common import Body, Key, Name, Paging, Since, Until, json_router
from outbox.web.route import CallersAdmin

router = json_router("endpoints")


def _type_of(option: Option) -> Any:
    if option is KEYS:
        return list[Key]
    return Name if option is SOURCE else Annotated[option.type, Field(**option.bounds)]


_TITLES = {"celery": "NewCeleryTask", "kombu": "NewKombuExchange"}
_BODIES = {
    kind: model_of(
        _TITLES.get(kind, f"New{kind.capitalize()}"),
        Body,
        (*spec.fields, KEYS, SOURCE, *spec.options),
        _type_of,
        Body,
        doc=f"Adds {spec.summary}." + ("" if kind in CUSTOMER_KINDS else " For the administrator."),
        name=(Name, ...),
        kind=(Literal[kind], kind if kind == Kind.WEBHOOK else ...),
    )
    for kind, spec in addable_kinds().items()
}


def _kind_of(body: object) -> str:
    return str(body.get("kind", "webhook")) if isinstance(body, dict) else "webhook"


def _without_kind_in_errors(body: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(body)
    except ValidationError as error:
        if error.errors()[0]["type"] == "union_tag_invalid":
            raise ValueError(f"kind must be one of {', '.join(_BODIES)}") from None
        faults: Any = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
        raise ValidationError.from_exception_data(error.title, faults) from None


if TYPE_CHECKING:
    NewEndpoint = Body
    Change = Body
else:
    NewEndpoint = Annotated[
        reduce(or_, (Annotated[body, Tag(kind)] for kind, body in _BODIES.items())),
        Discriminator(_kind_of),
        WrapValidator(_without_kind_in_errors),
    ]
    Change = model_of(
        "Change",
        Body,
        (*changeable_fields(), KEYS, SOURCE, *ALL_OPTIONS),
        _type_of,
        Body,
        doc="What is left out stays, and so does a masked value. Null removes an option.",
        partial=True,
        revision=(int | None, Field(None, description="Answer 409 unless it is the endpoint's.")),
    )


class Rotation(Body):
    """During `overlap`, requests carry the old signature too."""

    secret: str | None = None
    overlap: float | str = Field(DEFAULT_OVERLAP, description="Seconds, or such as `5m` or `7d`.")


class TestEvent(Body):
    """With `eventType`, the payload is that type's example from the catalogue."""

    event_type: Key | None = None


class Period(Body):
    """Without `since` it starts at the oldest retained event, and without `until` it ends now."""

    since: Since = None
    until: Until = None


class Sample(Body):
    """A stored event or a payload. A given `transform` or `filter` stands in for the endpoint's."""

    transform: str | None = None
    filter: dict[str, Any] | None = None
    event_id: str | None = None
    ref: str | None = None
    payload: Any = None
    routing_key: Key = SAMPLE_KEY


@dataclass(frozen=True)
class CreatedEndpoint(EndpointInfo):
    """A new endpoint. A receiver verifies with `secret`, and a consumer logs in with it."""

    secret: str | None = field(repr=False)


@dataclass(frozen=True)
class Secret(View):
    """A receiver's `whsec_` secret or `whpk_` public key, or a pull consumer's bearer token."""

    secret: str = field(repr=False)


@router.post("/endpoints", status_code=201)
def add_endpoint(new: NewEndpoint, admin: CallersAdmin) -> CreatedEndpoint:
    given = new.model_dump(exclude_unset=True)
    added = admin.endpoints.add_kind(given.pop("kind", Kind.WEBHOOK), given.pop("name"), **given)
    secret = admin.endpoints.secret(added.name) if added.kind in CUSTOMER_KINDS else None
    return CreatedEndpoint(**vars(added), secret=secret)


@router.get("/endpoints")
def list_endpoints(
    admin: CallersAdmin,
    page: Paging,
    health: EndpointHealth | Literal["unwell"] | None = None,
    search: Annotated[str | None, Query(description="A part of the name.")] = None,
) -> Page[EndpointInfo]:
    return admin.endpoints.list(health=health, search=search, **page)


@router.get("/endpoints/{name}")
def get_endpoint(name: Name, admin: CallersAdmin) -> EndpointInfo:
    return admin.endpoints.get(name)


@router.patch("/endpoints/{name}")
def update_endpoint(name: Name, change: Change, admin: CallersAdmin) -> EndpointInfo:
    return admin.endpoints.update(name, **change.model_dump(exclude_unset=True))


@router.delete("/endpoints/{name}", status_code=204)
def delete_endpoint(name: Name, admin: CallersAdmin, revision: int | None = None) -> None:
    """Delete it with its bindings. Its pending deliveries end as FAILED."""
    admin.endpoints.delete(name, revision=revision)


@router.post("/endpoints/{name}/pause")
def pause_endpoint(name: Name, admin: CallersAdmin) -> EndpointInfo:
    """Hold its deliveries. Those that are being sent finish."""
    return admin.endpoints.pause(name)


@router.post("/endpoints/{name}/resume")
def resume_endpoint(name: Name, admin: CallersAdmin) -> EndpointInfo:
    """Send again, whether it was paused, disabled, asked to wait or found dead."""
    return admin.endpoints.resume(name)


@router.get("/endpoints/{name}/secret")
def get_secret(name: Name, admin: CallersAdmin) -> Secret:
    return Secret(admin.endpoints.secret(name))


@router.post("/endpoints/{name}/rotate-secret")
def rotate_secret(name: Name, admin: CallersAdmin, rotation: Rotation | None = None) -> Secret:
    return Secret(admin.endpoints.rotate_secret(name, **dict(rotation or ())))


@router.post("/endpoints/{name}/test", status_code=202)
def send_test_event(name: Name, admin: CallersAdmin, test: TestEvent | None = None) -> Published:
    """Publish an event that reaches this endpoint alone, whatever its bindings."""
    return admin.endpoints.send_test(name, **dict(test or ()))


@router.post("/endpoints/{name}/backfill", status_code=202)
def backfill_endpoint(
    name: Name, admin: CallersAdmin, period: Period | None = None
) -> BackfillInfo:
    """Send it the retained events that it matches, each once. Its `backfill` shows the progress."""
    return admin.endpoints.backfill(name, **dict(period or ()))


@router.post("/endpoints/{name}/preview")
def preview_endpoint(name: Name, sample: Sample, admin: CallersAdmin) -> Preview:
    """Show what its filter and transform make of an event. Nothing is sent."""
    return admin.endpoints.preview(name, **dict(sample))
