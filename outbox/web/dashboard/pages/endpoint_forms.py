"""The staff's form for a webhook or a pull endpoint, with every option and a preview."""

import difflib
import json
from typing import get_args

from starlette.responses import Response

from outbox.endpoints.kinds import spec_of
from outbox.endpoints.options import ALL_OPTIONS, SOURCE
from outbox.endpoints.text import to_text
from outbox.errors import Conflict, InvalidInput
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.views import Preview
from outbox.model.endpoint import CUSTOMER_KINDS
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT
from outbox.web.dashboard.endpoint_form import EndpointForm, chosen_kind, fields_of
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages import secret
from outbox.web.dashboard.pages.endpoints import back_to_endpoint

_PART_DEFAULTS = {
    (f"{one.name}.{part.name}", to_text(part.default))
    for one in ALL_OPTIONS
    for part in one.parts[1:]
}


def add(request: PageRequest) -> Response:
    spec = spec_of(chosen_kind(request))
    form = EndpointForm(request, request.admin, (*spec.fields, SOURCE, *spec.options))
    if not request.is_post:
        form.texts = {
            "owner": request.query("owner") or DEFAULT_TENANT,
            "keys": request.query("key") or "",
            "source": request.query("source") or DEFAULT_EXCHANGE,
        }
        return _page(form)
    if request.spans_tenants:
        with form.field("owner") as text:
            form.admin = form.admin.for_tenant(text.strip())
    if request.query("preview"):
        return _preview(form)
    if request.spans_tenants:
        _question_new_tenant(form)
    name, keys, values = form.read_name(), form.read_keys("keys"), form.read(form.options)
    with form.field("source"):
        form.admin.exchanges.get(values.get("source", DEFAULT_EXCHANGE))
    if not form.texts.get("max_concurrency", "").strip():
        del values["max_concurrency"]  # The default may be lower for this tenant.
    if not form.errors:
        with form.field(""):
            endpoint = form.admin.endpoints.add_kind(
                chosen_kind(request), name, keys=keys, **values
            )
            return secret.redirect(request, endpoint, secret.ADDED)
    return _page(form)


def edit(request: PageRequest) -> Response:
    admin, name = request.owner, request.name
    endpoint = admin.endpoints.get(name)
    if endpoint.kind not in CUSTOMER_KINDS:
        raise Conflict(f"{name!r} is of kind {endpoint.kind}, which is not changed here")
    spec = spec_of(endpoint.kind)
    fields = (one for one in spec.fields if one.changeable)
    form = EndpointForm(request, admin, (*fields, *spec.options), endpoint)
    if not request.is_post:
        return _page(form)
    if request.query("preview"):
        return _preview(form)
    return back_to_endpoint(request, form.note) if form.save() else _page(form)


def _question_new_tenant(form: EndpointForm) -> None:
    """A mistyped tenant would get no events. Sending the form again confirms the name."""
    tenant = form.admin.tenant
    if tenant != form.texts.get("new_tenant") and not form.admin.tenants.is_known(tenant):
        known = [one.name for one in form.admin.tenants.list(prefix=tenant[0], limit=MAX_LIMIT)]
        meant = "".join(f", unlike {one!r}" for one in difflib.get_close_matches(tenant, known, 1))
        form.texts["new_tenant"] = tenant
        form.errors["owner"] = (
            f"the tenant {tenant!r} has no endpoint and no event yet{meant}: "
            "correct it, or send the form again to begin a new tenant"
        )


def _preview(form: EndpointForm) -> Response:
    values = form.read(["filter", "transform"])
    source = form.texts.get("source", "").strip()
    values["bindings"] = {
        source or exchange: form.read_keys(field) for field, exchange in form.key_fields.items()
    }
    with form.field("sample") as text:
        values |= _read_sample(text.strip())
        if not form.errors:
            return _page(form, form.admin.endpoints.preview(**values))
    return _page(form)


def _read_sample(text: str) -> dict[str, object]:
    if not text:
        raise InvalidInput("give the id of a stored event, or a payload as JSON")
    if text[0] not in "{[":
        return {"event_id": text}
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the sample is not valid JSON: {error}") from None
    return {"payload": text.encode()}


def _page(form: EndpointForm, preview: Preview | None = None) -> Response:
    defaults = _PART_DEFAULTS | {(one.name, to_text(one.default)) for one in form.options.values()}
    return form.page(
        options=form.options,
        fields_of=fields_of,
        key_fields=form.key_fields,
        filled={name for name, text in form.texts.items() if (name, text) not in defaults and text},
        choices=lambda option: [one for one in get_args(option.type) if isinstance(one, str)],
        preview=preview,
    )
