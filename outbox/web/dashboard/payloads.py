"""A body as text for a page. JSON is indented, and its numbers keep their digits."""

import base64
import codecs
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup, escape

from outbox.manage.views import EventDetail

MAX_TEXT = 50_000  # The limit counts characters.
MAX_BINARY = 1024  # The limit counts bytes.

_DEEPEST_INDENT = 16
_LONGEST_FILE_NAME = 100
_ROW = 16
_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|(\{\s*\}|\[\s*\]|[][{},])|([^][{},\s]+)')
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([\w.:-]+)', re.IGNORECASE)
_CODECS_FOR_HOST_NAMES = ("idna", "punycode")  # Their time grows with the square of the size.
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


def text_of(event: EventDetail) -> bytes | str:
    """Decode the body by the charset that its content type declares. A binary body stays bytes."""
    if declared := _CHARSET.search(event.content_type or ""):
        with suppress(LookupError, ValueError):
            if codecs.lookup(declared[1]).name not in _CODECS_FOR_HOST_NAMES:
                return body_of(event).decode(declared[1])
    return body_of(event) if event.payload is None else event.payload


def file_name(event: EventDetail) -> str:
    """Name a download after its event, in characters that are safe in any file system."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", event.event_id or event.ref)[:_LONGEST_FILE_NAME]
    if isinstance(text := text_of(event), bytes):
        return f"{stem}.bin"
    return f"{stem}.json" if "json" in (event.content_type or "") and text else f"{stem}.txt"


def show_payload(event: EventDetail, raw: bool) -> RenderedBody:
    return show(text_of(event), raw=raw)


def show_example(example: object) -> RenderedBody:
    return show(json.dumps(example, ensure_ascii=False))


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
            yield f'<span class="key">{escape(visible(_unescaped(string)))}</span>: '
        elif string:
            yield f'<span class="string">{escape(visible(_unescaped(string)))}</span>'
        elif literal:
            yield f'<span class="literal">{escape(literal)}</span>'
        elif len(mark) > 1:
            yield mark[0] + mark[-1]
        else:
            depth += (mark in "[{") - (mark in "]}")
            line = "\n" + "  " * min(depth, _DEEPEST_INDENT)
            yield line + mark if mark in "]}" else mark + line


def _unescaped(string: str) -> str:
    """Spell a JSON string with its own characters in place of Unicode escapes."""
    return json.dumps(json.loads(string), ensure_ascii=False) if "\\u" in string else string


def _hex_rows(data: bytes) -> Iterator[str]:
    for start in range(0, len(data), _ROW):
        row = data[start : start + _ROW]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        yield f"{start:04x}  {row.hex(' '):<{_ROW * 3}} {letters}"
