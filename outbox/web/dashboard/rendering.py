"""The template environment. Everything that goes into a page is escaped."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from outbox.ops.wording import counted, span
from outbox.web.dashboard import badges, formats, payloads

templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= {
    "counted": counted,
    "span": span,
    "utc": formats.utc,
    "relative": formats.relative,
    "size": formats.size,
    "milliseconds": formats.milliseconds,
    "sentence": formats.sentence,
    "number": "{:,}".format,
    "visible": payloads.visible,
    "says_more": formats.says_more,
    "event_badge": badges.event_badge,
    "delivery_badge": badges.delivery_badge,
    "endpoint_badge": badges.endpoint_badge,
    "attempt_badge": badges.attempt_badge,
}


def compile_templates() -> None:
    """Compile every template at start-up, so that the first visitor does not wait for it."""
    for name in templates.list_templates():
        templates.get_template(name)
