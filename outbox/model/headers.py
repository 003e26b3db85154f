"""The rules for the custom headers of an event or an endpoint."""

import re
from collections.abc import Mapping

from bson import Decimal128, ObjectId

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.payload import as_uuid

MESSAGE_ID = "x-wq-msg-id"  # Webhooq's receivers dedupe on this header.
MAX_HEADERS = 64
MAX_HEADER_BYTES = 16 * 1024  # all names and values together

_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_UNSENDABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_RESERVED = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)


def is_reserved(name: str) -> bool:
    """Whether the sender owns this header."""
    name = name.lower()
    return name in _RESERVED or name.startswith("webhook-")


def check_characters(what: str, text: str) -> None:
    """Refuse text that could break out of a header or a log line. Never quotes the text."""
    if not text.isprintable() and (found := _UNSENDABLE.search(text)):
        fault = "a control character" if found[0] < "\ud800" else "invalid Unicode"
        raise InvalidEvent(f"{what} has {fault} at position {found.start()}: remove or encode it")


def check_headers(value: object) -> dict[str, str]:
    """Return the headers as text, less those that are null. Errors never quote a value."""
    if not isinstance(value, Mapping):
        raise InvalidEvent(
            f"headers is of type {type(value).__name__}: "
            'give names and values, such as {"x-source": "shop"}'
        )
    if len(value) > MAX_HEADERS:
        raise TooLarge(f"headers has {len(value)} entries, over the limit of {MAX_HEADERS}")
    headers: dict[str, str] = {}
    seen = set()
    size = 0
    for name, given in value.items():
        if given is None:
            continue
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise InvalidEvent(
                f"headers: {name!r:.100} is not a header name: use letters, digits and '-'"
            )
        if name == "$ref":
            raise InvalidEvent("headers.$ref would be read as a MongoDB reference: rename it")
        if is_reserved(name):
            raise InvalidEvent(f"headers.{name:.100} is set by the sender: remove or rename it")
        if name.lower() in seen:
            raise InvalidEvent(f"headers.{name:.100} is given twice, in different case: keep one")
        seen.add(name.lower())
        headers[name] = text = _as_text(name, given)
        size += len(name) + len(text.encode())
    if size > MAX_HEADER_BYTES:
        raise TooLarge(f"headers has {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    return headers


def _as_text(name: str, value: object) -> str:
    if isinstance(value, str):
        check_characters(f"headers.{name:.100}", value)
        return str.__str__(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, ObjectId | Decimal128):
        return str(value)
    if uuid := as_uuid(value):
        return str(uuid)
    raise InvalidEvent(f"headers.{name:.100} is of type {type(value).__name__}: give text")
