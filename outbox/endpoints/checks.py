"""The checks of the options' values, with their limits. Each returns the value as it is kept."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, get_args

from outbox.endpoints.filters import check_filter
from outbox.errors import InvalidInput
from outbox.model.durations import to_seconds
from outbox.model.topology import check_binding_key

MAX_KEYS = 1000
MAX_FILTER = 8192  # characters of JSON
MAX_METADATA = 4096  # characters of JSON
MAX_NESTING = 20
MAX_TEMPLATE = 16 * 1024
MIN_TIMEOUT, MAX_TIMEOUT = 0.1, 300  # seconds
MAX_RETRIES = 50
MAX_RETRY_WAIT = 30 * 86400  # seconds
MAX_STATUSES = 20
MAX_BATCH_WAIT_SECONDS = 60


def keys(given: str | Iterable[str]) -> list[str]:
    patterns = dict.fromkeys(map(check_binding_key, [given] if isinstance(given, str) else given))
    if len(patterns) > MAX_KEYS:
        raise InvalidInput(f"keys has over {MAX_KEYS:,} entries, the limit: bind the rest later")
    return list(patterns)


def text(what: str, limit: int, *, lines: bool = False) -> Callable[[object], str]:
    """Makes a check. Its errors never quote the text, which may be a secret."""

    def check(value: object) -> str:
        if not isinstance(value, str):
            raise InvalidInput(f"{what} must be text")
        if len(value) > limit:
            raise InvalidInput(f"{what} has {len(value):,} characters: the limit is {limit:,}")
        allowed = "\t\n\r" if lines else ""
        if any((c < " " and c not in allowed) or "\ud800" <= c <= "\udfff" for c in value):
            raise InvalidInput(f"{what} has a control character or invalid Unicode: remove it")
        return value

    return check


def matching(what: str, pattern: str, advice: str) -> Callable[[object], str]:
    """Makes a check that drops the white space around a pasted value, and never quotes it."""

    def check(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.strip(), re.ASCII):
            raise InvalidInput(f"{what} is missing or not valid: {advice}")
        return value.strip()

    return check


def one_of(what: str, choices: Any) -> Callable[[object], str]:
    """Makes a check for a `Literal`, which takes its words in any case."""
    known: dict[str, str] = {choice.lower(): choice for choice in get_args(choices)}

    def check(value: object) -> str:
        if str(value).lower() not in known:
            # The value is not quoted, since it may come from a secret's variable by mistake.
            raise InvalidInput(f"{what} is not known: use {', '.join(known.values())}")
        return known[str(value).lower()]

    return check


def filter_(value: object) -> dict[str, Any]:
    query = json_object("the filter", value, MAX_FILTER, _as_operand)
    check_filter(query)
    return query


def _as_operand(value: object) -> object:
    """A Python value in a filter stands for what a payload with that value would hold."""
    from bson import Decimal128

    from outbox.model.payload import to_json

    plain = json.loads(to_json(value, "a value in the filter"))
    return {"$numberDecimal": plain} if isinstance(value, Decimal | Decimal128) else plain


def form_fields(value: object) -> dict[str, Any]:
    fields = json_object("params", value, MAX_METADATA)
    for name, given in fields.items():
        values = given if isinstance(given, list) else [given]
        if not re.fullmatch(r"[\w.:\[\]-]+", name) or not all(type(one) is str for one in values):
            raise InvalidInput('params takes names and text, as in {"resource": "https://api"}')
        if re.search("secret|password|(assertion|token|key)$|^client_id$", name.lower()):
            raise InvalidInput(f"params is shown to readers, so it cannot hold {name}")
    return fields


def metadata(value: object) -> dict[str, Any]:
    return json_object("the metadata", value, MAX_METADATA)


def transform(value: object) -> str:
    from outbox.endpoints.transforms.template import find_mistake

    source = text("the transform", MAX_TEMPLATE, lines=True)(value)
    if mistake := find_mistake(source):
        raise InvalidInput(f"the transform is not valid Liquid: {mistake}")
    return source


def timeout(value: object) -> float | str:
    if not MIN_TIMEOUT <= to_seconds(value) <= MAX_TIMEOUT:
        raise InvalidInput(f"the timeout must be from {MIN_TIMEOUT} to {MAX_TIMEOUT} seconds")
    return _duration(value)


def batch_wait(value: object) -> float | str:
    if to_seconds(value) > MAX_BATCH_WAIT_SECONDS:
        raise InvalidInput(f"the batch wait must be at most {MAX_BATCH_WAIT_SECONDS} seconds")
    return _duration(value)


def retry_schedule(waits: object) -> list[float | str]:
    if not isinstance(waits, list | tuple) or len(waits) > MAX_RETRIES:
        raise InvalidInput(
            f'the retry schedule must be a list of at most {MAX_RETRIES} waits, as in ["1m", "1h"]'
        )
    if any(to_seconds(wait) > MAX_RETRY_WAIT for wait in waits):
        raise InvalidInput("a wait in the retry schedule is over 30 days, the limit")
    return [_duration(wait) for wait in waits]


def success_statuses(statuses: object) -> list[int]:
    if (
        not isinstance(statuses, list | tuple | set | frozenset)
        or len(statuses) > MAX_STATUSES
        or not all(isinstance(status, int) and 200 <= status <= 599 for status in statuses)
    ):
        raise InvalidInput(
            f"the success statuses must be a list of at most {MAX_STATUSES} numbers from 200 to 599"
        )
    return sorted(set(map(int, statuses)))


def _duration(value: Any) -> float | str:
    """A duration is kept as it was written, so that it reads the same when it is shown."""
    if isinstance(value, str):
        return text("a duration", 32)("".join(value.split()))
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


def json_object(
    what: str, value: object, limit: int, convert: Callable[[object], object] | None = None
) -> dict[str, Any]:
    try:
        if not isinstance(value, Mapping):
            raise TypeError
        written = json.dumps(dict(value), allow_nan=False, ensure_ascii=False, default=convert)
        written.encode()
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(
            f"{what} must be a JSON object of plain values, with no NaN or invalid Unicode"
        ) from None
    if len(written) > limit:
        raise InvalidInput(f"{what} has {len(written):,} characters: the limit is {limit:,}")
    plain: dict[str, Any] = json.loads(written)
    level: list[Any] = [plain]
    for _ in range(MAX_NESTING):
        inner = (item for one in level for item in (one.values() if type(one) is dict else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise InvalidInput(f"{what} is nested over {MAX_NESTING} levels deep, the limit")
    return plain
