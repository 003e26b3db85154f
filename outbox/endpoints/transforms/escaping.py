"""Keeps the values in a JSON template from changing the JSON around them.

In `{"text": "by {{ name }}", "n": {{ n }}}` the name is escaped, since it stands between quotes.
The other value stands outside quotes, so it must be whole JSON by itself. A template's output is
kept in pieces for that reason: the template's own text, and the values.
"""

import json
import re
from collections.abc import Callable, Iterable
from json.encoder import encode_basestring
from typing import Self

from outbox.endpoints.transforms.values import refuse_constant

# This stands for a value outside quotes that is not JSON. No JSON can have it.
_REFUSED = "\0"
_ESCAPE_OR_SPECIAL = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\\x00-\x1f]')
_JSON_TYPE = re.compile(r"[^;]*[/+-](json|(?P<lines>ndjson|jsonl))(;|$)", re.IGNORECASE)
# Text may start with a bracket too, as "[paid] order 7" does.
_OPENS_AS_JSON = re.compile(r'\s*(\{|\[(?![^]"{,]*\]|[^]"{]*\]\s*\S))')
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=refuse_constant)


class Verbatim(str):
    """The template's own text, which is written as it is."""


class Joined(str):
    """An array as Liquid prints it. As the value of a JSON member it is written as `array`."""

    array: str


class Marked(str):
    """Text that is not just data. In JSON it is `quoted` between quotes, and `bare` elsewhere."""

    bare: str
    quoted: str

    def __new__(cls, text: str, bare: str, quoted: str) -> Self:
        marked = super().__new__(cls, text)
        marked.bare, marked.quoted = bare, quoted
        return marked


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def literal(text: str) -> Marked:
    """A string in the template. The separator in `["{{ tags | join: '","' }}"]` ends a string."""
    return Marked(text, text, text if re.fullmatch(r'"\s*,\s*"', text) else _escape_rest(text))


def already_escaped(text: str) -> Marked:
    return Marked(text, _bare(text), _escape_rest(text))


def edited(text: str, edit: Callable[[str], str]) -> str:
    """Applies a filter to text, and keeps the escapes that are the template's own."""
    result = edit(text)
    if not isinstance(text, Marked):
        return result
    has_escapes = "\\" in text and (text.bare == text or text.quoted != escape(text))
    quoted = _escape_rest(result) if has_escapes else escape(result)
    return Marked(result, _bare(edit(str(text.bare))), quoted)


def combined(pieces: list[str]) -> Marked:
    return Marked("".join(pieces), _as_json(pieces), "".join(map(_quoted, pieces)))


def finish(pieces: list[str], content_type: str) -> tuple[str, str]:
    """The body and its content type. Raises ValueError if it should be JSON, and is not."""
    declared = _JSON_TYPE.match(content_type)
    if content_type and not declared:
        return "".join(pieces), content_type
    text = _as_json(pieces)
    try:
        for document in text.strip().split("\n") if declared and declared["lines"] else [text]:
            _DECODER.decode(document)
    except ValueError as error:
        first = next((piece for piece in pieces if piece.strip()), None)
        if declared or (isinstance(first, Verbatim | Marked) and _OPENS_AS_JSON.match(text)):
            raise ValueError(_explain(error)) from None
        return "".join(pieces), "text/plain; charset=utf-8"
    return text, content_type or "application/json"


def _explain(error: ValueError) -> str:
    reason = str(error).partition(" (char")[0]
    if isinstance(error, json.JSONDecodeError) and error.doc[error.pos :].startswith(_REFUSED):
        reason = f"the value at line {error.lineno} column {error.colno} needs quotes"
    return (
        f"its output is not JSON ({reason}): write a value as {{{{ value | json }}}}, "
        "or assign another content_type"
    )


def _as_json(pieces: Iterable[str]) -> str:
    written, is_quoted = [""], False
    for piece in pieces:
        if isinstance(piece, Verbatim):
            text: str = piece
        elif is_quoted:
            text = _quoted(piece)
        elif isinstance(piece, Joined) and written[-1].rstrip().endswith(":"):
            text = piece.array
        else:
            text = _bare(piece)
        if '"' in text and text.replace("\\\\", "").replace('\\"', "").count('"') % 2:
            is_quoted = not is_quoted
        written.append(text)
    return "".join(written)


def _quoted(piece: str) -> str:
    if isinstance(piece, Marked):
        return piece.quoted
    return _escape_rest(piece) if isinstance(piece, Verbatim) else escape(piece)


def _bare(piece: str) -> str:
    """Several values may stand together, as in `[{{ ids | join: "," }}]`."""
    if isinstance(piece, Marked):
        return piece.bare
    try:
        _DECODER.decode(f"[{piece}]")
    except (ValueError, RecursionError):
        return _REFUSED
    return piece


def _escape_rest(text: str) -> str:
    return _ESCAPE_OR_SPECIAL.sub(lambda found: found[1] or escape(found[0]), text)
