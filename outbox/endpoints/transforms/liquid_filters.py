"""The filters of a template. Those of python-liquid are wrapped or replaced where they would
show a Python value, round as Python does, or fail on null or on a missing field."""

import html
import math
import operator
import re
from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from functools import partial
from typing import Any

from liquid import Environment, is_undefined

from outbox.endpoints.transforms import escaping
from outbox.endpoints.transforms.dates import date
from outbox.endpoints.transforms.escaping import Marked
from outbox.endpoints.transforms.values import (
    Number,
    is_equal,
    is_true,
    to_json,
    to_list,
    to_number,
    to_text,
)

Filter = Callable[..., Any]

_ARITHMETIC = Context(prec=400, rounding=ROUND_HALF_UP)
_KEEP_NULL = ("escape", "truncate", "truncatewords", "url_encode", "url_decode")
_ANY_VALUE = ("default", "first", "last", "size")


def install(environment: Environment) -> None:
    library = {
        name: partial(one, environment=environment) if hasattr(one, "with_environment") else one
        for name, one in environment.filters.items()
    }
    filters: dict[str, Filter] = {
        **{name: partial(_on_text, name, one) for name, one in (library | _TEXT).items()},
        **{name: partial(_on_numbers, one) for name, one in _NUMBERS.items()},
        **{name: partial(_on_items, one) for name, one in _ITEMS.items()},
        **{name: library[name] for name in _ANY_VALUE},
        "append": lambda value, end: _concatenate([to_text(value), to_text(end)]),
        "prepend": lambda value, start: _concatenate([to_text(start), to_text(value)]),
        "date": date,
        "json": lambda value: Marked(text := to_json(value), text, escaping.escape(text)),
        "safe": lambda value: Marked(text := to_text(value), text, text),
        "slice": _slice,
        "split": _split,
    }
    for name, one in filters.items():
        environment.add_filter(name, partial(_call, one))


def _call(function: Filter, /, *values: Any, **options: Any) -> Any:
    try:
        return function(*(None if is_undefined(one) else one for one in values), **options)
    except ZeroDivisionError:
        raise TypeError("cannot divide by 0") from None
    except ArithmeticError:
        raise TypeError("the number is too large") from None
    except TypeError as error:
        raise TypeError(
            "wrong number of arguments" if " argument" in str(error) else error
        ) from None


def _on_text(name: str, function: Filter, value: Any, *arguments: Any) -> str | None:
    if value is None and name in _KEEP_NULL:
        return None
    texts = [to_text(one) for one in arguments]
    result = escaping.edited(to_text(value), lambda text: function(text, *texts))
    is_escape = name == "replace" and isinstance(texts[-1], Marked) and texts[-1].startswith("\\")
    return escaping.already_escaped(result) if is_escape or name == "escapejs" else result


def _concatenate(pieces: list[str]) -> str:
    if any(isinstance(one, Marked) and ('"' in one or "\\" in one) for one in pieces):
        return escaping.combined(pieces)
    return "".join(pieces)


def _replace_last(text: str, old: str, new: str) -> str:
    return new.join(text.rsplit(old, 1)) if old else text + new


def _truncate(text: str, length: str = "50", end: str = "...") -> str:
    limit = _integer(length)
    return text if len(text) <= limit else text[: max(limit - len(end), 0)] + end


def _truncate_words(text: str, count: str = "15", end: str = "...") -> str:
    words, limit = text.split(), max(_integer(count), 1)
    return text if len(words) <= limit else " ".join(words[:limit]) + end


def _escape_html(text: str) -> str:
    return html.escape(text).replace("&#x27;", "&#39;")


def _slice(value: Any, start: Any, length: Any = None) -> Any:
    whole = value if isinstance(value, list) else to_text(value)
    offset, count = _integer(start), 1 if length is None else _integer(length)
    part = whole[offset:][: max(count, 0) if offset >= -len(whole) else 0]
    return escaping.edited(whole, lambda _: str(part)) if isinstance(whole, str) else part


def _split(value: Any, separator: Any) -> list[str]:
    text, separator = to_text(value), to_text(separator)
    parts = text.split(None if separator == " " else separator) if separator else list(text)
    while parts and not parts[-1]:
        parts.pop()
    return parts


def _integer(value: Any) -> int:
    if not re.fullmatch(r"\s*-?[0-9]+\s*", text := to_text(value)):
        raise TypeError("it needs a whole number")
    return int(text)


_TEXT: dict[str, Filter] = {
    "escape": _escape_html,
    "escape_once": lambda text: re.sub(r"&amp;(?=([a-zA-Z]+|#\d+);)", "&", _escape_html(text)),
    "remove_last": lambda text, old: _replace_last(text, old, ""),
    "replace_last": _replace_last,
    "truncate": _truncate,
    "truncatewords": _truncate_words,
}


def _on_numbers(function: Filter, *values: Any) -> int | float:
    """Liquid calculates with decimals, and gives a float unless the result is an integer."""
    with localcontext(_ARITHMETIC):
        result = function(*map(to_number, values))
    if isinstance(result, int):
        return result
    if math.isinf(result):
        raise OverflowError
    return Number(re.sub(r"^(-?\d)e", r"\1.0e", repr(float(result))))


def _divide(number: Any, by: Any) -> Any:
    if not by:
        raise ZeroDivisionError
    return number // by if type(number) is type(by) is int else Decimal(number) / by


def _round(number: Any, places: Any = 0) -> Any:
    places = int(places)
    if places > 0 and isinstance(number, int):
        return number
    rounded = Decimal(number).scaleb(places).to_integral_value().scaleb(-places)
    return rounded if places > 0 else int(rounded)


_NUMBERS: dict[str, Filter] = {
    "abs": abs,
    "at_least": lambda number, least: max(number, least),
    "at_most": lambda number, most: min(number, most),
    "ceil": math.ceil,
    "divided_by": _divide,
    "floor": math.floor,
    "minus": operator.sub,
    "modulo": lambda number, by: number - by * math.floor(_divide(number, by)),
    "plus": operator.add,
    "round": _round,
    "times": operator.mul,
}


def _on_items(function: Filter, value: Any, *arguments: Any) -> Any:
    return function(to_list(value), *arguments)


def _field(item: Any, name: Any) -> Any:
    """Without a name, the item itself. Text has each of its parts as a field, as in Liquid."""
    if name is None:
        return item
    if isinstance(item, str):
        return name if to_text(name) in item else None
    return item.get(to_text(name)) if isinstance(item, dict) else None


def _verdicts(items: list[Any], name: Any, wanted: Any = None) -> Iterator[tuple[Any, bool]]:
    for item in items:
        value = _field(item, name)
        yield item, is_true(value) if wanted is None else is_equal(value, wanted)


def _join(items: list[Any], separator: Any = " ") -> str:
    pieces = [to_text(separator)] * (2 * len(items) - 1)
    pieces[::2] = map(to_text, items)
    return _concatenate(pieces)


def _concat(items: list[Any], more: Any) -> list[Any]:
    if not isinstance(more, list | tuple):
        raise TypeError("it needs an array")
    return [*items, *more]


def _sort(key: Filter, items: list[Any], name: Any = None) -> list[Any]:
    """Null and missing values go last."""
    present = [item for item in items if _field(item, name) is not None]
    try:
        present.sort(key=lambda item: key(_field(item, name)))
    except TypeError:
        raise TypeError("it cannot order values of different types") from None
    return present + [item for item in items if _field(item, name) is None]


def _unique(items: list[Any], name: Any = None) -> list[Any]:
    firsts: dict[str, Any] = {}
    for item in items:
        firsts.setdefault(to_json(_field(item, name)), item)
    return list(firsts.values())


_ITEMS: dict[str, Filter] = {
    "compact": lambda items, name=None: [one for one in items if _field(one, name) is not None],
    "concat": _concat,
    "find": lambda *given: next((item for item, fits in _verdicts(*given) if fits), None),
    "find_index": lambda *given: next(
        (index for index, (_, fits) in enumerate(_verdicts(*given)) if fits), None
    ),
    "has": lambda *given: any(fits for _, fits in _verdicts(*given)),
    "join": _join,
    "map": lambda items, name: [_field(item, to_text(name)) for item in items],
    "reject": lambda *given: [item for item, fits in _verdicts(*given) if not fits],
    "reverse": lambda items: items[::-1],
    "sort": partial(_sort, lambda value: value),
    "sort_natural": partial(_sort, lambda value: to_text(value).lower()),
    "sum": lambda items, name=None: _on_numbers(
        lambda *numbers: sum(numbers), *(_field(item, name) for item in items)
    ),
    "uniq": _unique,
    "where": lambda *given: [item for item, fits in _verdicts(*given) if fits],
}
