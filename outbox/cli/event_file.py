"""Events from JSON: one object, a list of them, or one after the other, as in JSON Lines."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from outbox.endpoints.options import camel
from outbox.errors import InvalidInput
from outbox.model.event import is_pending
from outbox.model.fields import read_time
from outbox.model.json_reader import JsonReader
from outbox.publishing import NewEvent

_ARGUMENTS = {camel(field.name): field.name for field in fields(NewEvent)}
# Joining files leaves byte-order marks and end-of-file marks between events.
_GAP = re.compile(r"(?:[ \t-\r\x1a\x1c-\x1f]|\xef\xbb\xbf|\xc2\xa0)*+")
_EXAMPLE = '{"routingKey": "order.paid", "payload": {...}}'


def read_events(text: str, source: str) -> Iterator[tuple[int, NewEvent]]:
    """Yield each event with the line that it starts on."""
    with _reading(text, source) as reader:
        while first := reader.peek(_GAP):
            for _ in reader.items() if first == "[" else [None]:
                if reader.peek() != "{":
                    reader.unexpected(f"an event such as {_EXAMPLE}")
                yield reader.line, _event(reader)


def check_json(text: str, source: str) -> None:
    with _reading(text, source) as reader:
        reader.text()
        reader.expect_end("for many events, use --file")


def read_value(text: str, source: str) -> Any:
    with _reading(text, source) as reader:
        value = reader.value()
        reader.expect_end("give one value")
    return value


@contextmanager
def _reading(text: str, source: str) -> Iterator[JsonReader]:
    reader = JsonReader(text.encode(errors="surrogatepass"))
    try:
        yield reader
    except InvalidInput as error:
        raise InvalidInput(f"{source}, line {reader.line}: {error}") from None


def _event(reader: JsonReader) -> NewEvent:
    given: dict[str, Any] = {}
    for name in reader.names():
        value = reader.payload() if name == "payload" else reader.value()
        if name in ("notBefore", "expiresAt"):
            value = read_time(name, value)
        if name == "status":
            if not is_pending(value):
                raise InvalidInput("status must be PENDING: leave it out")
        elif name not in _ARGUMENTS:
            close = difflib.get_close_matches(name, _ARGUMENTS, 1)
            fix = f"did you mean {close[0]}?" if close else f"put your data in payload: {_EXAMPLE}"
            raise InvalidInput(f"{name!r:.100} is not a field of an event: {fix}")
        elif value is not None:
            given[_ARGUMENTS[name]] = value
    if "routing_key" not in given:
        raise InvalidInput('routingKey is missing: add one, such as "order.paid"')
    return NewEvent(**given)
