"""Reading a posted form, and refusing one that another site sent."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.datastructures import QueryParams
from starlette.requests import Request

from outbox.errors import Forbidden, InvalidInput

MAX_FORM_BYTES = 256 * 1024
MAX_FIELDS = 1100  # The portal has a checkbox for each of up to 1,000 event types.


async def read_form(request: Request) -> QueryParams:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise Forbidden("this form was sent from another site, so nothing was changed")
    bodies = request.app.state.bodies
    async with bodies.receive(request, MAX_FORM_BYTES, "shorten the form's fields") as file:
        body = file.read()
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise InvalidInput(f"a form is UTF-8 text with at most {MAX_FIELDS:,} fields") from None
    return QueryParams([*fields])


def read_revision(form: Mapping[str, str]) -> int:
    """Return the revision of the endpoint that the form's page showed. No endpoint has -1."""
    text = form.get("revision", "")
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else -1


def read_keys(text: str) -> list[str]:
    """Split binding patterns at commas and white space, and question those that cannot match."""
    keys = list(dict.fromkeys(re.findall(r"[^\s,]+", text)))
    if not keys:
        raise InvalidInput("give at least one pattern, such as order.* or # for every event")
    for key in keys:
        if any(len(word) > 1 and {"*", "#"} & set(word) for word in key.split(".")):
            meant = ".".join(re.findall(r"[*#]|[^*#.]+", key))
            raise InvalidInput(
                f"in {key!r:.60}, * and # are not wildcards, because they stand only for whole "
                f"words between dots: did you mean {meant!r:.60}?"
            )
    return keys
