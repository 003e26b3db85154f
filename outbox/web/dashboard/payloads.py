"""A body as text for a page. JSON gets new white space and nothing else: no value is parsed."""

import base64
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup, escape

from outbox.manage.views import EventDetail

MAX_TEXT = 50_000  # The limit counts characters.
MAX_BINARY = 1024  # The limit counts bytes.

_DEEPEST_INDENT = 16
_ROW = 16
_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|(\{\s*\}|\[\s*\]|[][{},])|([^][{},\s]+)')
_NOT_PLAIN = re.compile(r"[^\t\n -~]")
# Controls, direction overrides and the like, by which a text could pose as another.
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"


@dataclass(frozen=True, slots=True)
class RenderedBody:
    kind: Literal["json", "text", "binary"]
    html: Markup
    limit: str | None = None  # The size that the body was cut to, if it was.


def body_of(event: EventDetail) -> bytes:
    if event.payload is not None:
        return event.payload.encode()
    return base64.b64decode(event.payload_base64 or "")


def show(body: bytes | str, *, raw: bool = False) -> RenderedBody:
    if isinstance(body, bytes):
        limit = f"{MAX_BINARY:,} bytes" if len(body) > MAX_BINARY else None
        return RenderedBody("binary", escape("\n".join(_hex_rows(body[:MAX_BINARY]))), limit)
    if len(body) > MAX_TEXT:
        return RenderedBody("text", escape(visible(body[:MAX_TEXT])), f"{MAX_TEXT:,} characters")
    if not raw and _is_json(body):
        return RenderedBody("json", Markup("".join(_indented(body))))
    return RenderedBody("text", escape(visible(body)))


def visible(text: str) -> str:
    """Replace invisible characters with their escape sequences."""

    def spell(match: re.Match[str]) -> str:
        hidden = unicodedata.category(match[0]) in _INVISIBLE and match[0] not in _JOINERS
        return ascii(match[0])[1:-1] if hidden else match[0]

    return _NOT_PLAIN.sub(spell, text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return False
    return True


def _indented(text: str) -> Iterator[str]:
    """Yield pieces of HTML, in which everything that came from `text` is escaped."""
    depth = 0
    for string, colon, mark, literal in _TOKEN.findall(text):
        if colon:
            yield f'<span class="key">{escape(visible(string))}</span>: '
        elif string:
            yield f'<span class="string">{escape(visible(string))}</span>'
        elif literal:
            yield f'<span class="literal">{escape(literal)}</span>'
        elif len(mark) > 1:
            yield mark[0] + mark[-1]
        else:
            depth += (mark in "[{") - (mark in "]}")
            line = "\n" + "  " * min(depth, _DEEPEST_INDENT)
            yield line + mark if mark in "]}" else mark + line


def _hex_rows(data: bytes) -> Iterator[str]:
    for start in range(0, len(data), _ROW):
        row = data[start : start + _ROW]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        yield f"{start:04x}  {row.hex(' '):<{_ROW * 3}} {letters}"
