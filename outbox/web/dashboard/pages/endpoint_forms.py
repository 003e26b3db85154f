"""Adding and changing a webhook. A secret is in the answer to the post that had it, only."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

from starlette.responses import Response

from outbox.endpoints.options import ALL_OPTIONS, KEYS, SOURCE, InvalidOption, Option
from outbox.endpoints.text import from_text, to_text
from outbox.endpoints.webhook.spec import WEBHOOK
from outbox.errors import Conflict, InvalidInput, NotFound
from outbox.manage import Admin
from outbox.manage.endpoints import DEFAULT_OVERLAP
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.views import EndpointInfo, Preview
from outbox.model.endpoint import Kind
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, check_name
from outbox.web.dashboard.forms import read_headers, read_keys
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import back_to_endpoint, named

_FIELDS = {one.name: one for one in (*WEBHOOK.fields, SOURCE, *ALL_OPTIONS)}
_CHANGEABLE = (*(one for one in WEBHOOK.fields if one.changeable), *ALL_OPTIONS)
_DEFAULTS = {(one.name, to_text(one.default)) for one in _FIELDS.values()} | {
    (f"{one.name}.{part.name}", part.default) for one in ALL_OPTIONS for part in one.parts
}


class _Reading:
    """A posted form: the values that are fine, and a message for each field that is not."""

    def __init__(self, form: Mapping[str, str]) -> None:
        self.form = form
        self.values: dict[str, Any] = {}
        self.errors: dict[str, str] = {}

    @contextmanager
    def field(self, name: str) -> Iterator[str]:
        """Give the field's text. An error that names no field of its own goes beside this one."""
        try:
            yield self.form.get(name, "")
        except (InvalidInput, NotFound, Conflict) as error:
            own = error.field if isinstance(error, InvalidOption) else name
            self.errors.setdefault(own, str(error))

    def read(self, option: Option) -> None:
        with self.field(option.name) as text:
            value = self._value(option, text)
            option.checked(value)
            self.values[option.name] = value

    def _value(self, option: Option, text: str) -> Any:
        if option.parts:
            typed = {one: self.form.get(f"{option.name}.{one.name}", "") for one in option.parts}
            # A choice always has a value, so it does not show that the table is wanted.
            is_wanted = any(text.strip() for part, text in typed.items() if not part.default)
            parts = {part.name: from_text(part, text) for part, text in typed.items()}
            return parts if is_wanted else None
        if option.type is bool:
            return option.name in self.form
        if option.name == "headers":
            return read_headers(text)
        if text.strip():
            return from_text(option, text.replace("\r\n", "\n"))
        if option.required:
            raise InvalidInput(f"give the {option.label}")
        return option.default


def show_new(request: PageRequest) -> Response:
    values = {
        "owner": request.query("owner") or DEFAULT_TENANT,
        "keys": request.query("key") or "",
        "source": request.query("source") or DEFAULT_EXCHANGE,
    }
    return _form(request, None, values)


def add(request: PageRequest) -> Response:
    admin, reading = request.admin, _Reading(request.form)
    if request.spans_tenants:
        with reading.field("owner") as text:
            admin = admin.for_tenant(text.strip())
    if request.query("preview"):
        return _preview(request, admin, None, reading)
    with reading.field("name") as text:
        name = check_name("the endpoint", text.strip())
    with reading.field("keys") as text:
        reading.values["keys"] = KEYS.checked(read_keys(text)) if text.strip() else []
    for option in _FIELDS.values():
        reading.read(option)
    with reading.field("source"):
        admin.exchanges.get(reading.values.get("source", DEFAULT_EXCHANGE))
    if not request.form.get("max_concurrency", "").strip():
        del reading.values["max_concurrency"]  # the default may be lower for this tenant
    if not reading.errors:
        with reading.field("name"):
            endpoint = admin.endpoints.add(name, **reading.values)
    if reading.errors:
        return _form(request, None, request.form, reading.errors)
    secret = admin.endpoints.secret(endpoint.name)
    return request.offline_page("secret", endpoint=endpoint, secret=secret, overlap=None)


def show_edit(request: PageRequest) -> Response:
    (admin, name), endpoint = named(request), _webhook(request)
    target, keys = endpoint.target, _keys(admin, name)
    values: dict[str, object] = {
        "revision": endpoint.revision,
        "url": target["url"],
        "method": target["method"],
        "headers": "\n".join(f"{name}: {value}" for name, value in target["headers"].items()),
        "keys": keys,
        "shown_keys": keys,
    }
    for one in ALL_OPTIONS:
        if (value := getattr(endpoint, one.name)) is None or value is False:
            continue
        values[one.name] = to_text(value)
        for part in one.parts:
            values[f"{one.name}.{part.name}"] = to_text(value.get(part.stored_name, ""))
    return _form(request, endpoint, values)


def edit(request: PageRequest) -> Response:
    (admin, name), endpoint, form = named(request), _webhook(request), request.form
    reading = _Reading(form)
    if request.query("preview"):
        return _preview(request, admin, endpoint, reading)
    for option in _CHANGEABLE:
        reading.read(option)
    # Binding a key does not raise the revision, so the keys are compared, and left unless edited.
    shown = form.get("shown_keys", "").split()
    is_stale = form.get("revision") != str(endpoint.revision)
    with reading.field("keys") as text:
        if text.split() != shown:
            reading.values["keys"] = read_keys(text) if text.strip() else []
            is_stale = is_stale or _keys(admin, name).split() != shown
    if is_stale:
        problem = (
            "the endpoint has changed since this form was opened, so nothing was saved: "
            "open its Edit page again, and repeat your change there"
        )
        return _form(request, endpoint, form, {"": problem}, status=409)
    if not reading.errors:
        with reading.field(""):
            admin.endpoints.update(name, revision=endpoint.revision, **reading.values)
    if reading.errors:
        return _form(request, endpoint, form, reading.errors)
    return back_to_endpoint(request, "saved")


def rotate(request: PageRequest) -> Response:
    (admin, name), endpoint = named(request), _webhook(request)
    # Reloading the page that shows the secret posts again, which must not replace that secret.
    if request.form.get("revision") != str(endpoint.revision):
        raise Conflict(
            "the endpoint has changed since that page was shown, perhaps by this very rotation: "
            "to get a new secret, open the endpoint and rotate again"
        )
    overlap = request.form.get("overlap", "").strip() or DEFAULT_OVERLAP
    secret = admin.endpoints.rotate_secret(name, overlap=overlap)
    return request.offline_page("secret", endpoint=endpoint, secret=secret, overlap=overlap)


def _preview(
    request: PageRequest, admin: Admin, endpoint: EndpointInfo | None, reading: _Reading
) -> Response:
    reading.read(_FIELDS["filter"])
    reading.read(_FIELDS["transform"])
    preview = None
    with reading.field("sample") as text:
        if not (text := text.strip()):
            raise InvalidInput("give the id of a stored event, or a payload as JSON")
        if not reading.errors:
            sample = {"payload": text.encode()} if text[0] in "{[" else {"event_id": text}
            preview = admin.endpoints.preview(**reading.values | sample)
    return _form(request, endpoint, request.form, reading.errors, preview=preview)


def _webhook(request: PageRequest) -> EndpointInfo:
    admin, name = named(request)
    endpoint = admin.endpoints.get(name)
    if endpoint.kind is not Kind.WEBHOOK:
        raise Conflict(f"{name!r} is of kind {endpoint.kind}: only a webhook is changed here")
    return endpoint


def _keys(admin: Admin, name: str) -> str:
    bindings = admin.bindings.list(source=DEFAULT_EXCHANGE, endpoint=name, limit=MAX_LIMIT)
    return "\n".join(binding.key for binding in bindings)


def _form(
    request: PageRequest,
    endpoint: EndpointInfo | None,
    values: Mapping[str, object],
    errors: Mapping[str, str] | None = None,
    *,
    status: int = 400,
    preview: Preview | None = None,
) -> Response:
    return request.page(
        "endpoint_form",
        http_status=status if errors else 200,
        endpoint=endpoint,
        values=values,
        errors=errors or {},
        options=_FIELDS,
        filled={name for name, text in values.items() if text and (name, text) not in _DEFAULTS},
        choices=lambda option: [one for one in get_args(option.type) if isinstance(one, str)],
        preview=preview,
    )
