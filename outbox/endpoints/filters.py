"""Filters: MongoDB queries over an event's JSON body, with MongoDB's rules for paths and arrays.

A filter is compiled once into nested functions. A test compares their verdicts with a server's.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

from outbox.endpoints.filter_values import TYPES, Reader, reader_for
from outbox.errors import InvalidInput
from outbox.model.endpoint import Endpoint

MAX_CONDITIONS = 64
MAX_PATH = 32

_MISSING: Any = object()
_NOT_JSON: Any = object()
_LOGICAL = ("$and", "$or", "$nor")
_ORDERS = {"$eq": (0,), "$gt": (1,), "$gte": (0, 1), "$lt": (-1,), "$lte": (-1, 0)}
_OPERATORS = (*_ORDERS, "$ne", "$in", "$nin", "$exists", "$not", "$elemMatch")
# BSON's order of types. Values of different rank never match, except inside arrays and objects.
_RANKS = {type(None): 0, int: 1, float: 1, str: 2, dict: 3, list: 4, bool: 5}
_BYTES_PARSED_IN_A_STEP = 50
_STEPS_TO_READ = 4
# The outbox itself writes these names, for a DBRef, a MinKey and a MaxKey.
_WRITTEN_NAMES = ("$ref", "$id", "$db", "$minKey", "$maxKey")


class OverBudget(Exception):
    """The filters need more work than the budget has left. Nothing was decided."""


class Budget:
    """Bounds the work that filters may do, in steps of about half a microsecond."""

    def __init__(self, steps: float = 50_000) -> None:
        self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise OverBudget


Test = Callable[[Any, Budget], bool]


def passed_over(
    body: bytes, endpoints: Iterable[Endpoint], budget: Budget | None = None
) -> list[str]:
    """The ids of the endpoints whose filter does not match the body."""
    filters = {one.id: one.filter for one in endpoints if one.filter}
    if not filters:
        return []
    budget = budget or Budget(math.inf)
    budget.spend(len(body) // _BYTES_PARSED_IN_A_STEP)
    if (document := _parse(body)) is _NOT_JSON:
        return list(filters)
    return [id_ for id_, text in filters.items() if not compile_filter(text)(document, budget)]


@lru_cache(maxsize=4096)
def compile_filter(text: str) -> Test:
    """Takes the filter as JSON. Raises InvalidInput if it is not one that this release knows."""
    return _Compiler().query(json.loads(text))


def check_filter(query: dict[str, Any]) -> None:
    """Also refuses too many conditions, and one that no event can meet.

    A stored filter may have either: a handler's joins the filters of all its live releases.
    """
    _Compiler(is_new=True).query(query)


def is_json(body: bytes) -> bool:
    return _parse(body) is not _NOT_JSON


def _parse(body: bytes) -> Any:
    try:
        value = _DECODER.decode(body.decode(json.detect_encoding(body)))
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value if type(value) is dict else {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class _Compiler:
    def __init__(self, *, is_new: bool = False) -> None:
        self._conditions = 0
        self._is_new = is_new

    def query(self, query: Any) -> Test:
        if not isinstance(query, dict):
            raise InvalidInput('the filter needs an object here, such as {"total": {"$gt": 100}}')
        return _all([self._clause(name, value) for name, value in query.items()])

    def _clause(self, name: str, value: Any) -> Test:
        if name in _LOGICAL:
            self._count()
            if not isinstance(value, list) or not value:
                raise InvalidInput(f"the filter's {name} takes a list of one or more conditions")
            tests = [self.query(one) for one in value]
            if name == "$and":
                return _all(tests)
            none = _all([_negated(test) for test in tests])
            return none if name == "$nor" else _negated(none)
        if name.startswith("$"):
            raise InvalidInput(
                f"the filter has {name:.40} where a field's path or {', '.join(_LOGICAL)} belongs"
            )
        path = tuple(name.split("."))
        if len(path) > MAX_PATH:
            raise InvalidInput(f"a path in the filter has over {MAX_PATH} parts, the limit")
        return self._operators(path, value if _has_operators(value) else {"$eq": value})

    def _operators(self, path: tuple[str, ...], operators: dict[str, Any]) -> Test:
        """With an empty path the operators test the value itself, as inside $elemMatch."""
        tests = [self._operator(path, name, value) for name, value in operators.items()]
        if self._is_new:
            _check_operands(operators)
        return _all(tests)

    def _operator(self, path: tuple[str, ...], name: str, operand: Any) -> Test:
        self._count()
        if name in _ORDERS or name == "$ne":
            test = _at(path, _comparison(_ORDERS.get(name, (0,)), operand))
            return _negated(test) if name == "$ne" else test
        if name in ("$in", "$nin"):
            if not isinstance(operand, list) or any(map(_has_operators, operand)):
                raise InvalidInput(f"the filter's {name} takes a list of values")
            test = _at(path, _membership(operand))
            return _negated(test) if name == "$nin" else test
        if name == "$exists":
            if not isinstance(operand, int):
                raise InvalidInput("the filter's $exists takes true or false")
            test = _at(path, lambda value, _: value is not _MISSING)
            return test if operand else _negated(test)
        if name == "$not":
            if not _has_operators(operand):
                raise InvalidInput('the filter\'s $not takes operators, such as {"$gt": 100}')
            return _negated(self._operators(path, operand))
        if name == "$elemMatch":
            return _at(path, self._element_match(operand), unwind=False)
        raise InvalidInput(
            f"the filter has {name!r:.40} where an operator belongs: use {', '.join(_OPERATORS)}"
        )

    def _element_match(self, operand: Any) -> Test:
        on_values = _has_operators(operand) and next(iter(operand)) not in _LOGICAL
        test = self._operators((), operand) if on_values else self.query(operand)

        def matches(array: Any, budget: Budget) -> bool:
            if type(array) is not list:
                return False
            budget.spend(len(array))
            for item in array:
                if not on_values and type(item) is list:
                    budget.spend(len(item))
                    item = {str(index): value for index, value in enumerate(item)}
                if (on_values or type(item) is dict) and test(item, budget):
                    return True
            return False

        return matches

    def _count(self) -> None:
        self._conditions += 1
        if self._is_new and self._conditions > MAX_CONDITIONS:
            raise InvalidInput(
                f"the filter has over {MAX_CONDITIONS} conditions, the limit: join some with $in"
            )


def _has_operators(value: Any) -> bool:
    first = next(iter(value), "") if isinstance(value, dict) else ""
    return first.startswith("$") and first not in TYPES and first not in _WRITTEN_NAMES


def _check_operands(operators: dict[str, Any]) -> None:
    for name, operand in operators.items():
        if (name, operand) in (("$in", []), ("$gt", None), ("$lt", None)):
            raise InvalidInput(
                f"the filter's {name} of {json.dumps(operand)} can never match: give it a value"
            )
        if name not in ("$not", "$elemMatch"):
            for value in operand if name in ("$in", "$nin") else [operand]:
                if not reader_for(value):
                    _check_plain(value)


def _check_plain(value: Any) -> None:
    if isinstance(value, dict):
        for name in value:
            if name.startswith("$") and name not in _WRITTEN_NAMES:
                raise InvalidInput(
                    f"the filter's {json.dumps(value):.60} can never match: give a valid "
                    f"{', '.join(TYPES)} or a plain value, and name an inner field by its path"
                )
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _check_plain(item)


def _all(tests: list[Test]) -> Test:
    if len(tests) == 1:
        return tests[0]
    return lambda value, budget: all(test(value, budget) for test in tests)


def _negated(test: Test) -> Test:
    return lambda value, budget: not test(value, budget)


def _at(path: tuple[str, ...], test: Test, *, unwind: bool = True) -> Test:
    """Whether any value that the path reaches passes the test."""

    def matches(document: Any, budget: Budget) -> bool:
        budget.spend(2 + len(path))
        if not path:
            return test(document, budget)
        return any(test(value, budget) for value in _reach(document, path, unwind, budget))

    return matches


def _reach(value: Any, path: tuple[str, ...], unwind: bool, budget: Budget) -> Iterator[Any]:
    """With `unwind`, an array at the path's end gives its elements as well as itself."""
    while path and type(value) is dict:
        value, path = value.get(path[0], _MISSING), path[1:]
    if type(value) is not list:
        yield _MISSING if path else value
        return
    budget.spend(len(value) * (1 + len(path)))
    if not path:
        yield from value if unwind else ()
        yield value
        return
    for index, item in enumerate(value):
        if type(item) is dict:
            yield from _reach(item, path, unwind, budget)
        if path[0] == str(index):
            if len(path) == 1:
                yield item
            elif type(item) in (dict, list):
                yield from _reach(item, path[1:], unwind, budget)


def _comparison(orders: tuple[int, ...], operand: Any) -> Test:
    rank, steps = _RANKS[type(operand)], _steps(operand)
    read = reader_for(operand, is_bound=orders != (0,))
    wanted = read and read(operand)

    def matches(value: Any, budget: Budget) -> bool:
        if value is _MISSING:
            return operand is None and 0 in orders
        budget.spend(steps)
        is_same_type = _RANKS[type(value)] == rank
        if read and not (is_same_type and rank == _RANKS[int]):
            budget.spend(_STEPS_TO_READ)
            if (found := read(value)) is not None:
                return _sign(found, wanted) in orders
        return is_same_type and _compare(value, operand) in orders

    return matches


def _membership(operands: list[Any]) -> Test:
    nested = [one for one in operands if isinstance(one, dict | list)]
    plain = {(_RANKS[type(one)], one) for one in operands if not isinstance(one, dict | list)}
    steps = _steps(nested)
    readings: dict[Reader, set[Any]] = {}
    for one in operands:
        if read := reader_for(one):
            readings.setdefault(read, set()).add(read(one))

    def matches(value: Any, budget: Budget) -> bool:
        if readings:
            budget.spend(_STEPS_TO_READ * len(readings))
            if any(read(value) in wanted for read, wanted in readings.items()):
                return True
        if isinstance(value, dict | list):
            budget.spend(steps)
            return any(_compare(value, one) == 0 for one in nested)
        value = None if value is _MISSING else value
        return (_RANKS[type(value)], value) in plain

    return matches


def _steps(operand: Any) -> int:
    """A comparison stops where the operand ends, so the operand's size bounds its work."""
    return len(json.dumps(operand)) // 2 if isinstance(operand, dict | list) else 1


def _compare(left: Any, right: Any) -> int:
    """-1, 0 or 1, in BSON's order. The order of an object's fields counts."""
    if order := _sign(_RANKS[type(left)], _RANKS[type(right)]):
        return order
    if type(left) is dict:
        for (name, value), (other_name, other) in zip(left.items(), right.items(), strict=False):
            order = _sign((_RANKS[type(value)], name), (_RANKS[type(other)], other_name))
            if order := order or _compare(value, other):
                return order
    elif type(left) is list:
        for value, other in zip(left, right, strict=False):
            if order := _compare(value, other):
                return order
    else:
        return 0 if left is None else _sign(left, right)
    return _sign(len(left), len(right))


def _sign(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)
