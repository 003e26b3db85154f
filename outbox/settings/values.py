"""Readers of one setting. Each takes text or a value of its own type, or raises ValueError.

A message continues a sentence that starts with the setting's name. None shows a secret.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import TypeVar

from outbox.model.durations import to_seconds

T = TypeVar("T")
Reader = Callable[[object], T]

_MIN_SECRET_KEY = 32
_YES = ("true", "t", "yes", "y", "on", "1")
_NO = ("false", "f", "no", "n", "off", "0")


@dataclass(frozen=True, slots=True)
class Secret:
    """Text that shows in no log or traceback."""

    _text: str = field(repr=False)

    def get_secret_value(self) -> str:
        return self._text


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {type(value).__name__}")
    return value


def name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", found := text(value)):
        raise ValueError("must be 1 to 64 letters, digits, _ . or -")
    return found


def secret(value: object) -> Secret:
    return value if isinstance(value, Secret) else Secret(text(value))


def secret_key(value: object) -> Secret:
    if len((key := secret(value)).get_secret_value()) < _MIN_SECRET_KEY:
        raise ValueError(
            f"must have {_MIN_SECRET_KEY} or more characters: try `openssl rand -hex 32`"
        )
    return key


def url(*schemes: str) -> Reader[Secret]:
    starts = tuple(f"{scheme}://" for scheme in schemes)

    def read(value: object) -> Secret:
        if not (found := secret(value)).get_secret_value().startswith(starts):
            raise ValueError(f"must start with {_any_of(starts)}")
        return found

    return read


def seconds(value: object) -> float:
    if not (found := to_seconds(value)):
        raise ValueError("must be greater than 0")
    return found


def integer(least: int, most: int) -> Reader[int]:
    def read(value: object) -> int:
        found = re.fullmatch(r"\s*\+?([0-9](_?[0-9]){0,19})(\.0+)?\s*", str(value))
        if not found or not least <= int(found[1]) <= most:
            raise ValueError(f"must be an integer from {least:,} to {most:,}, in digits alone")
        return int(found[1])

    return read


def flag(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _YES + _NO:
        raise ValueError("must be true or false")
    return word in _YES


def one_of(*words: str) -> Reader[str]:
    """In any case."""

    def read(value: object) -> str:
        for word in words:
            if word.lower() == text(value).strip().lower():
                return word
        raise ValueError(f"must be {_any_of(words)}")

    return read


def path(value: object) -> Path:
    return Path(value if isinstance(value, os.PathLike) else text(value))


def file(value: object) -> Path:
    if not os.path.isfile(found := path(value)):
        raise ValueError(f"there is no file {str(found)!r:.300}: check the path")
    return found


def network(value: object) -> IPv4Network | IPv6Network:
    return ip_network(str(value), strict=False)


def optional(read: Reader[T]) -> Reader[T | None]:
    return lambda value: None if value is None else read(value)


def listed(read: Reader[T]) -> Reader[tuple[T, ...]]:
    def read_all(value: object) -> tuple[T, ...]:
        if isinstance(value, list | tuple | set | frozenset):
            return tuple(map(read, value))
        return tuple(read(part.strip()) for part in text(value).split(",") if part.strip())

    return read_all


def _any_of(words: tuple[str, ...]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"
