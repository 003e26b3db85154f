"""The administrator's page for the catalogue of event types. `?key=` picks one to edit."""

import json
from typing import Any

from starlette.responses import Response

from outbox.errors import Forbidden, InvalidInput
from outbox.manage.paging import MAX_LIMIT
from outbox.web.dashboard.page_request import PageRequest

_JSON_FIELDS = ("example", "schema")


def show_or_save(request: PageRequest) -> Response:
    if not request.is_administrator:
        raise Forbidden("only the administrator may change event types")
    catalogue, form, errors = request.admin.event_types, request.form, request.errors
    found, editing, stored = catalogue.list(limit=MAX_LIMIT), request.query("key"), {}
    if form:
        key, parsed = editing or request.typed("key"), {}
        if not editing and any(one.routing_key == key for one in found):
            errors["key"] = "this type exists already: edit it in the list, or use another key"
        for field in _JSON_FIELDS:
            with request.noting(field):
                parsed[field] = _read_json(form.get(field, ""))
        with request.noting():
            if not errors:
                catalogue.put(key, form.get("description", "").replace("\r\n", "\n"), **parsed)
                return request.done("The event type is saved.", request.links.to("event-types"))
    elif editing:
        stored = vars(catalogue.get(editing)).copy()
        for field in _JSON_FIELDS:
            value = stored[field]
            stored[field] = "" if value is None else json.dumps(value, indent=2, ensure_ascii=False)
    return request.page("catalogue", stored, found=found, editing=editing)


def delete(request: PageRequest) -> Response:
    request.admin.event_types.delete(request.form.get("key", ""))
    return request.done("The event type is deleted.", request.links.to("event-types"))


def _read_json(text: str) -> Any:
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"this is not valid JSON: {error}") from None
