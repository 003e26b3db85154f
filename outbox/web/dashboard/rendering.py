"""The template environments. Everything that goes into a page is escaped."""

import json
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from outbox.ops.wording import counted, duration_text
from outbox.web.dashboard import badges, formats, paging, payloads

_FOLDER = Path(__file__).parent
_ADMIN_SECTIONS = {
    name: name.replace("-", " ").capitalize()
    for name in ("tokens", "portal-links", "limits", "event-types", "audit-log")
}
_FILTERS = {
    "time_field": formats.time_field,
    "counted": counted,
    "span": duration_text,
    "utc": formats.utc,
    "relative": formats.relative,
    "size": formats.size,
    "milliseconds": formats.milliseconds,
    "sentence": formats.sentence,
    "number": "{:,}".format,
    "visible": payloads.visible,
    "tenant_name": formats.tenant_name,
    "json_text": partial(json.dumps, ensure_ascii=False),
    "percent_done": formats.percent_done,
    "detail": formats.detail,
    "says_more": formats.says_more,
    "event_badge": badges.event_badge,
    "delivery_badge": badges.delivery_badge,
    "endpoint_badge": badges.endpoint_badge,
    "attempt_badge": badges.attempt_badge,
}


def _environment(*folders: str) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([_FOLDER / folder for folder in folders]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= _FILTERS
    environment.globals |= {"page_links": paging.pager, "admin_sections": _ADMIN_SECTIONS}
    return environment


dashboard_templates = _environment("templates")
# A template of the portal takes the place of the dashboard's template with the same name.
portal_templates = _environment("portal/templates", "templates")


def compile_templates() -> None:
    """Compile the dashboard's templates at start-up, so that the first visitor does not wait."""
    for name in dashboard_templates.list_templates():
        dashboard_templates.get_template(name)
