"""How a template reads, writes and compares values: by Liquid's rules, and never by Python's."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, NoReturn, Self

from liquid import is_undefined
from liquid.builtin.expressions.primitive import Blank, Empty

DECIMAL = re.compile(r"\s*[-+]?(\d+(\.\d+)?|\.\d+)(e[-+]?\d{1,4})?\s*", re.ASCII | re.IGNORECASE)


class Number(float):
    """A JSON number with a fraction or an exponent, which prints with the digits that it had."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def from_json(text: str | bytes) -> Any:
    return json.loads(text, parse_float=Number, parse_constant=refuse_constant)


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def to_json(value: Any) -> str:
    """The standard encoder would not keep a number's digits."""
    if type(value) in (int, Number, float):
        return repr(value)
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, Mapping) and not is_undefined(value):
        members = (f"{encode_basestring(name)}:{to_json(item)}" for name, item in value.items())
        return "{" + ",".join(members) + "}"
    return "null"


def to_text(value: Any) -> str:
    """Null gives nothing, and an object or an array its JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, range):
        return f"{value.start}..{value.stop - 1}"
    return "" if (text := to_json(value)) == "null" else text


def to_number(value: Any) -> int | Decimal:
    """Text counts as the number that it starts with, and anything else as zero."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return Decimal(repr(value))
    if not isinstance(value, str) or not (start := DECIMAL.match(value)):
        return 0
    return int(start[0]) if start[1].isdigit() and not start[3] else Decimal(start[0])


def to_list(value: Any) -> list[Any]:
    """Nested arrays are flattened, and a single value is an array of one."""
    if not isinstance(value, list | tuple | range):
        return [] if value is None else [value]
    items: list[Any] = []
    for item in value:
        items += to_list(item) if isinstance(item, list | tuple) else [item]
    return items


def is_true(value: Any) -> bool:
    return value is not None and value is not False


def is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, Blank | Empty):
        left, right = right, left
    if isinstance(right, Blank) and not is_true(left):
        return True
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def contains(whole: Any, part: Any) -> bool:
    if not is_true(part):
        return False
    if isinstance(whole, str):
        return to_text(part) in whole
    return isinstance(whole, list | tuple | range | dict) and any(is_equal(x, part) for x in whole)


def is_ordered(holds: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """Liquid refuses to compare text with a number. A decimal is sent as text, so it may be."""
    if isinstance(left, str) and isinstance(right, str):
        return holds(left, right)
    if not all(type(one) is int or isinstance(one, float | str) for one in (left, right)):
        return False
    if any(isinstance(one, str) and not DECIMAL.fullmatch(one) for one in (left, right)):
        raise ValueError("it compares a number with text that is not a number")
    return holds(to_number(left), to_number(right))
