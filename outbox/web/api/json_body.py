"""Reads a JSON body, and keeps each event's payload as the text that was sent.

Parsing and writing it again would turn 19.90 into 19.9, and break a signature made over it.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outbox.errors import InvalidInput, TooLarge
from outbox.publishing import MAX_BATCH

_Read = tuple[Any, int]
_SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True, slots=True)
class RawJson:
    text: str


def read_json(body: bytes) -> Any:
    try:
        text = body.decode("utf-8-sig")
        value, end = _envelope(text, _skip(text, 0))
        if _skip(text, end) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except InvalidInput:
        raise
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the body is not UTF-8 at byte {error.start}: encode it") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"the body is not JSON: {error}") from None
    except ValueError:
        raise InvalidInput("the body has a number with too many digits: send it as text") from None
    except RecursionError:
        raise TooLarge("the body is nested too deeply: stay within a limit of 200 levels") from None
    return value


def _refuse_constant(name: str) -> None:
    raise InvalidInput(f"the body has {name}, which is not JSON: send null or text instead")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode
# This decoder builds no number, so that a payload's may have any length.
_pass_over = json.JSONDecoder(
    parse_constant=_refuse_constant, parse_int=len, parse_float=len
).raw_decode


def _envelope(text: str, at: int) -> _Read:
    if not text.startswith("{", at):
        return _decode(text, at)
    members: dict[str, Any] = {}

    def member(at: int) -> int:
        if not text.startswith('"', at):
            raise json.JSONDecodeError("Expecting a name in double quotes", text, at)
        name, at = _decode(text, at)
        if name in members:
            raise InvalidInput(f"the body has {name!r:.100} twice: keep one")
        read = {"payload": _payload, "events": _events}.get(name, _decode)
        members[name], at = read(text, _after(":", text, at))
        return at

    return members, _each(member, "}", text, at)


def _payload(text: str, at: int) -> _Read:
    value, end = _pass_over(text, at)
    return value if value is None or isinstance(value, str) else RawJson(text[at:end]), end


def _events(text: str, at: int) -> _Read:
    if not text.startswith("[", at):
        return _decode(text, at)
    events: list[Any] = []

    def event(at: int) -> int:
        if len(events) == MAX_BATCH:
            raise TooLarge(f"the batch is over the limit of {MAX_BATCH:,} events: split it")
        value, at = _envelope(text, at)
        events.append(value)
        return at

    return events, _each(event, "]", text, at)


def _each(read: Callable[[int], int], closer: str, text: str, at: int) -> int:
    """Read the items between the bracket at `at` and `closer`, and return where that ends."""
    at = _skip(text, at + 1)
    if not text.startswith(closer, at):
        while not text.startswith(closer, at := _skip(text, read(at))):
            at = _after(",", text, at)
    return at + 1


def _after(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at := _skip(text, at)):
        raise json.JSONDecodeError(f"Expecting {mark!r}", text, at)
    return _skip(text, at + 1)


def _skip(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at
