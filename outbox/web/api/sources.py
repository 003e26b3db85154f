"""Sources, which only the administrator manages."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from fastapi import Request
from pydantic import Field, create_model

from outbox.manage.secrets import DEFAULT_OVERLAP
from outbox.manage.views import Page, SourceInfo
from outbox.security.providers import OPTIONS, PROVIDERS
from outbox.web.api.common import Body, Key, Name, Paging, json_router
from outbox.web.route import CallersAdmin
from outbox.web.sources import with_full_url

router = json_router("sources")

_OPTIONS: dict[str, Any] = {"description": (Key, "")} | {
    name: (Key | None, Field(None, description=f"For `{provider}`. {meaning}"))
    for name, (provider, _, meaning) in OPTIONS.items()
}
if TYPE_CHECKING:
    NewSource = Body
    SourceChanges = Body
else:
    _Provider = Literal[tuple(PROVIDERS)]
    _REQUIRED = {"name": (Name, ...), "provider": (_Provider, ...), "secret": (str, ...)}
    NewSource = create_model("NewSource", __base__=Body, **_REQUIRED, **_OPTIONS)
    SourceChanges = create_model(
        "SourceChanges", __base__=Body, provider=(_Provider, None), **_OPTIONS
    )


class SourceRotation(Body):
    """The provider's new secret, and how long the old one is accepted too."""

    secret: str
    overlap: float | str = DEFAULT_OVERLAP


@router.post("/sources", status_code=201)
def add_source(new: NewSource, request: Request, admin: CallersAdmin) -> SourceInfo:
    """Give the provider the `url` of the answer."""
    return with_full_url(admin.sources.add(**dict(new)), request)


@router.get("/sources")
def list_sources(request: Request, admin: CallersAdmin, page: Paging) -> Page[SourceInfo]:
    found = admin.sources.list(**page)
    return replace(found, items=tuple(with_full_url(source, request) for source in found))


@router.get("/sources/{name}")
def get_source(name: Name, request: Request, admin: CallersAdmin) -> SourceInfo:
    return with_full_url(admin.sources.get(name), request)


@router.patch("/sources/{name}")
def update_source(
    name: Name, changes: SourceChanges, request: Request, admin: CallersAdmin
) -> SourceInfo:
    """What is left out stays, and null removes an option."""
    changed = admin.sources.update(name, **changes.model_dump(exclude_unset=True))
    return with_full_url(changed, request)


@router.post("/sources/{name}/rotate-secret")
def rotate_source_secret(
    name: Name, rotation: SourceRotation, request: Request, admin: CallersAdmin
) -> SourceInfo:
    return with_full_url(admin.sources.rotate_secret(name, **dict(rotation)), request)


@router.delete("/sources/{name}", status_code=204)
def delete_source(name: Name, admin: CallersAdmin) -> None:
    """Its URL refuses every request from now on. The events that it made stay."""
    admin.sources.delete(name)
