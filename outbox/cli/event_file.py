"""Events from JSON: one object, a list of them, or one after the other, as in JSON Lines.

The `json` module parses every value. This reader only steps from field to field, because no JSON
library gives both an event's line, for errors, and a payload's own text, with every digit.
"""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from outbox.errors import InvalidInput
from outbox.model.event import is_pending
from outbox.model.fields import read_time
from outbox.publishing import NewEvent

_ARGUMENTS = {
    "routingKey": "routing_key",
    "payload": "payload",
    "eventId": "event_id",
    "orderingKey": "ordering_key",
    "exchange": "exchange",
    "tenant": "tenant",
    "headers": "headers",
    "contentType": "content_type",
    "notBefore": "not_before",
    "expiresAt": "expires_at",
}
_SPACE = re.compile(r"[ \t\n]*")
# Joining files leaves byte-order marks and end-of-file marks between events.
_GAP = re.compile(r"[\s\ufeff\x1a\x1e]*")
_EXAMPLE = '{"routingKey": "order.paid", "payload": {...}}'


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON: write null, or put it in quotes")


_VALUES = json.JSONDecoder(parse_constant=_refuse_constant)
_SYNTAX_ONLY = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=len, parse_float=len)


def read_events(text: str, source: str) -> Iterator[tuple[int, NewEvent]]:
    """Yield each event with the line that it starts on."""
    reader = _Reader(text, source)
    while reader.skip(_GAP):
        if not reader.take("["):
            yield reader.event()
        elif not reader.take("]"):
            yield reader.event()
            while reader.take(","):
                yield reader.event()
            reader.expect("]", "',' or ']'")


def check_json(text: str, source: str) -> None:
    _Reader(text, source).only_value(_SYNTAX_ONLY, "for many events, use --file")


def read_value(text: str, source: str) -> Any:
    return _Reader(text, source).only_value(_VALUES, "give one value")


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self._source = source
        self._at = 0
        self._line = 1
        self._counted_to = 0

    def skip(self, blank: re.Pattern[str] = _SPACE) -> bool:
        """Skip blank space, and return False at the end of the text."""
        if match := blank.match(self._text, self._at):
            self._at = match.end()
        return self._at < len(self._text)

    def take(self, mark: str) -> bool:
        found = self.skip() and self._text[self._at] == mark
        self._at += found
        return found

    def expect(self, mark: str, what: str) -> None:
        if not self.take(mark):
            self._unexpected(what)

    def value(self, decoder: json.JSONDecoder) -> Any:
        self.skip()
        try:
            value, self._at = decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            self.fail(f"this is not JSON at column {error.colno}: {cause}", error.lineno)
        except RecursionError:
            self.fail("this is nested too deeply: flatten it")
        except ValueError as error:
            self.fail(str(error))
        return value

    def only_value(self, decoder: json.JSONDecoder, fix: str) -> Any:
        value = self.value(decoder)
        if self.skip():
            self.fail(f"there is more after the JSON value: {fix}")
        return value

    def event(self) -> tuple[int, NewEvent]:
        self.expect("{", f"an event such as {_EXAMPLE}")
        line = self._current_line()
        fields: dict[str, Any] = {}
        while not self.take("}"):
            if fields:
                self.expect(",", f"',' or '}}' in the event that starts on line {line}")
            name = self._name()
            if name in fields:
                self.fail(f"{name} is given twice: keep one")
            self.expect(":", "':'")
            fields[name] = self._payload() if name == "payload" else self.value(_VALUES)
        try:
            return line, _to_event(fields)
        except InvalidInput as error:
            self.fail(str(error), line)

    def fail(self, message: str, line: int | None = None) -> NoReturn:
        raise InvalidInput(f"{self._source}, line {line or self._current_line()}: {message}")

    def _name(self) -> str:
        if not self.skip() or self._text[self._at] != '"':
            self._unexpected("the name of a field, in double quotes")
        name: str = self.value(_VALUES)
        if name not in _ARGUMENTS and name != "status":
            close = difflib.get_close_matches(name, _ARGUMENTS, 1)
            fix = f"did you mean {close[0]}?" if close else f"put your data in payload: {_EXAMPLE}"
            self.fail(f"{name!r:.100} is not a field of an event: {fix}")
        return name

    def _payload(self) -> str | None:
        self.skip()
        start = self._at
        value = self.value(_SYNTAX_ONLY)
        return value if value is None or isinstance(value, str) else self._text[start : self._at]

    def _unexpected(self, wanted: str) -> NoReturn:
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        if found[:1] in ("]", "}") and self._text[: self._at].rstrip().endswith(","):
            self.fail(f"JSON allows no comma before {found[0]!r}: remove it")
        self.fail(f"expected {wanted}, but found {repr(found) if found else 'the end'}")

    def _current_line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line


def _to_event(fields: dict[str, Any]) -> NewEvent:
    if not is_pending(fields.pop("status", None)):
        raise InvalidInput("status must be PENDING: leave it out")
    if fields.get("routingKey") is None:
        raise InvalidInput('routingKey is missing: add one, such as "order.paid"')
    for name in ("notBefore", "expiresAt"):
        fields[name] = read_time(name, fields.get(name))
    return NewEvent(**{_ARGUMENTS[name]: one for name, one in fields.items() if one is not None})
