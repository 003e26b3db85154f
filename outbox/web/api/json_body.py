"""Reads a JSON body, and keeps each event's payload as the text that was sent.

Parsing and writing it again would turn 19.90 into 19.9, and break a signature made over it.
Parsed JSON can take twenty times the memory of its text, so nothing large is parsed in one go.
"""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outbox.errors import InvalidInput, TooLarge
from outbox.publishing import MAX_BATCH

MAX_BODY = 512 * 1024
# These are the values outside payloads. A full batch with every header has about 75,000.
MAX_VALUES = 100_000

_Read = tuple[Any, int]
_SPACE = re.compile(r"[ \t\r\n]*")
_FIRST_WINDOW = 4096
# The parser reports a cut literal or escape, such as a surrogate pair, where it starts.
_LONGEST_TOKEN = 12


@dataclass(frozen=True, slots=True)
class RawJson:
    text: str


def read_json(body: bytes, max_payload: int = MAX_BODY) -> Any:
    _check_utf8(body)
    try:
        return _Reader(body, max_payload).read()
    except InvalidInput:
        raise
    except json.JSONDecodeError as error:
        raise InvalidInput(f"the body is not JSON: {error}") from None
    except ValueError:
        raise InvalidInput("the body has a number with too many digits: send it as text") from None
    except RecursionError:
        raise TooLarge("the body is nested too deeply: stay within a limit of 200 levels") from None


def _check_utf8(body: bytes) -> None:
    at = 0
    try:
        while at < len(body):
            end = at + MAX_BODY
            at += codecs.utf_8_decode(body[at:end], "strict", end >= len(body))[1]
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the body is not UTF-8 at byte {at + error.start}: encode it") from None


def _refuse_constant(name: str) -> None:
    raise InvalidInput(f"the body has {name}, which is not JSON: send null or text instead")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode
# This decoder builds no number, so that a payload's may have any length.
_pass_over = json.JSONDecoder(
    parse_constant=_refuse_constant, parse_int=len, parse_float=len
).raw_decode


class _Reader:
    def __init__(self, body: bytes, max_payload: int) -> None:
        self._body = body
        # Latin-1 has one character for each byte. One emoji would make real text four times larger.
        self._text = body.decode("latin-1")
        self._max_payload = max_payload
        self._values = 0

    def read(self) -> Any:
        start = len(codecs.BOM_UTF8) if self._body.startswith(codecs.BOM_UTF8) else 0
        value, end = self._envelope(self._skip(start))
        if self._skip(end) < len(self._text):
            raise json.JSONDecodeError("Extra data", self._text, end)
        return value

    def _envelope(self, at: int) -> _Read:
        if not self._text.startswith("{", at):
            return self._value(at)
        members: dict[str, Any] = {}

        def member(at: int) -> int:
            if not self._text.startswith('"', at):
                raise json.JSONDecodeError("Expecting a name in double quotes", self._text, at)
            name, at = self._scalar(at)
            if name in members:
                raise InvalidInput(f"the body has {name!r:.100} twice: keep one")
            read = (
                self._payload
                if name == "payload"
                else self._events
                if name == "events"
                else self._value
            )
            members[name], at = read(self._after(":", at))
            return at

        return members, self._each(member, "}", at)

    def _events(self, at: int) -> _Read:
        if not self._text.startswith("[", at):
            return self._value(at)
        events: list[Any] = []

        def event(at: int) -> int:
            if len(events) == MAX_BATCH:
                raise TooLarge(f"the batch is over the limit of {MAX_BATCH:,} events: split it")
            self._count(None)
            value, at = self._envelope(at)
            events.append(value)
            return at

        return events, self._each(event, "]", at)

    def _payload(self, at: int) -> _Read:
        if self._text.startswith(('"', "null"), at):
            return self._scalar(at)
        if (end := self._end_within(at, self._max_payload)) is None:
            raise TooLarge(
                f"a payload is over the limit of {self._max_payload:,} bytes: "
                "send a reference to the data, or raise OUTBOX_MAX_PAYLOAD"
            )
        return RawJson(self._body[at:end].decode()), end

    def _value(self, at: int) -> _Read:
        if not self._text.startswith(("[", "{"), at):
            value, end = self._scalar(at)
        elif found := self._end_within(at, MAX_BODY):
            value, end = _decode(self._body[at:found].decode())[0], found
        else:
            raise TooLarge(f"the field at byte {at:,} is over the limit of {MAX_BODY:,} bytes")
        self._count(value)
        return value, end

    def _scalar(self, at: int) -> _Read:
        value, end = _decode(self._text, at)
        if isinstance(value, str) and not value.isascii():
            value = _decode(self._body[at:end].decode())[0]
        return value, end

    def _end_within(self, at: int, limit: int) -> int | None:
        """Check the value at `at` and return its end, or None if it is longer than `limit`."""
        text, size = self._text, _FIRST_WINDOW
        if not text.startswith(("[", "{"), at) or len(text) - at <= limit:
            return _pass_over(text, at)[1]
        while True:
            size = min(size, limit)
            try:
                return at + _pass_over(text[at : at + size])[1]
            except json.JSONDecodeError as error:
                if error.pos < size - _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
                    raise json.JSONDecodeError(error.msg, text, at + error.pos) from None
            if size == limit:
                return None
            size *= 8

    def _count(self, value: object) -> None:
        waiting = [value]
        while waiting:
            self._values += 1
            if isinstance(value := waiting.pop(), list | dict):
                waiting += value.values() if isinstance(value, dict) else value
        if self._values > MAX_VALUES:
            raise TooLarge(f"the body has over {MAX_VALUES:,} values besides payloads, the limit")

    def _each(self, read: Callable[[int], int], closer: str, at: int) -> int:
        """Read the items between the bracket at `at` and `closer`, and return where that ends."""
        at = self._skip(at + 1)
        if not self._text.startswith(closer, at):
            while not self._text.startswith(closer, at := self._skip(read(at))):
                at = self._after(",", at)
        return at + 1

    def _after(self, mark: str, at: int) -> int:
        if not self._text.startswith(mark, at := self._skip(at)):
            raise json.JSONDecodeError(f"Expecting {mark!r}", self._text, at)
        return self._skip(at + 1)

    def _skip(self, at: int) -> int:
        match = _SPACE.match(self._text, at)
        return match.end() if match else at
