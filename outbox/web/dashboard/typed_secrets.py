"""Takes the secrets out of what was typed into an endpoint's form, before a page shows it again.

`TYPE_AGAIN` stands in their place, and a form that still has it is refused. An empty field would
save the endpoint without its secret, and the mask `***` would keep the old one.
"""

import re

from outbox.endpoints.options import Option
from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.errors import InvalidInput

TYPE_AGAIN = "<type again>"


def without_secrets(field: Option, typed: str, stored: str) -> str:
    """`stored` is the text that the form began with, whose secrets are masked."""
    if typed.strip() in ("", MASK):
        return typed
    if field.name in ("url", "token_url"):
        return _url(typed)
    if field.name == "headers":
        harmless = ("", *stored.split("\n"))
        return "\n".join(line if line in harmless else _header(line) for line in typed.split("\n"))
    # A certificate is often pasted together with its key.
    return TYPE_AGAIN if field.secret or "PRIVATE KEY-----" in typed else typed


def _url(typed: str) -> str:
    try:
        masked = parse_webhook_url(typed).masked
    except InvalidInput:  # Any part of a malformed URL may be a password.
        return TYPE_AGAIN
    return typed if masked == typed.strip() else masked.replace(MASK, TYPE_AGAIN)


def _header(line: str) -> str:
    name = re.match(r"\s*([\w-]+)\s*:", line)
    return f"{name[1]}: {TYPE_AGAIN}" if name else TYPE_AGAIN
