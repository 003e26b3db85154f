"""The template environments. Everything that goes into a page is escaped."""

import inspect
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from outbox.endpoints.text import to_text
from outbox.ops import wording
from outbox.web.dashboard import badges, formats, paging, payloads

_FOLDER = Path(__file__).parent
_ADMIN_SECTIONS = {
    name: name.replace("-", " ").capitalize()
    for name in ("tokens", "portal-links", "limits", "event-types", "audit-log")
}
# Each function of these modules is a filter of the same name.
_FILTERS = {
    name: function
    for module in (badges, formats, paging, payloads, wording)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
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
    environment.filters |= _FILTERS | {"to_text": to_text}
    environment.globals["admin_sections"] = _ADMIN_SECTIONS
    return environment


dashboard_templates = _environment("templates")
# A template of the portal takes the place of the dashboard's template with the same name.
portal_templates = _environment("portal/templates", "templates")


def compile_templates() -> None:
    """Compile the dashboard's templates at start-up, so that the first visitor does not wait."""
    for name in dashboard_templates.list_templates():
        dashboard_templates.get_template(name)
