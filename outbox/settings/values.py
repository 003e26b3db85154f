"""The types of the settings' values. A message follows the setting's name, and shows no secret."""

import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, TypeAdapter, ValidationError

from outbox.model.durations import to_seconds

T = TypeVar("T")

_INTEGER = TypeAdapter(int)
# Addresses go into headers such as Content-Security-Policy, so they hold no quote or separator.
_HOST = r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?"
_PATH = r"/[A-Za-z0-9_.~%/+@=-]*"


def matching(pattern: str, message: str) -> AfterValidator:
    def check(value: str | SecretStr) -> str | SecretStr:
        text = value.get_secret_value() if isinstance(value, SecretStr) else value
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(message)
        return value

    return AfterValidator(check)


def starting(*starts: str) -> AfterValidator:
    pattern = f"({'|'.join(map(re.escape, starts))}).*"
    return matching(pattern, f"must start with {_any_of(starts)}")


def between(least: int, most: int) -> BeforeValidator:
    def read(value: object) -> int:
        try:
            if least <= (number := _INTEGER.validate_python(str(value))) <= most:
                return number
        except ValidationError:
            pass
        raise ValueError(f"must be an integer from {least:,} to {most:,}, in digits alone")

    return BeforeValidator(read)


def one_of(*words: str) -> BeforeValidator:
    """Accept any of the words, in upper or lower case."""

    def read(value: object) -> str:
        for word in words:
            if word.lower() == str(value).strip().lower():
                return word
        raise ValueError(f"must be {_any_of(words)}")

    return BeforeValidator(read)


def _any_of(words: tuple[str, ...]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


def _split(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _existing(path: Path) -> Path:
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {str(path)!r:.300}: check the path")
    return path


Seconds = Annotated[float, BeforeValidator(to_seconds), Field(gt=0)]
Flag = Annotated[bool, BeforeValidator(lambda value: str(value).strip())]
Name = Annotated[
    str, matching(r"[A-Za-z0-9_.-]{1,64}", "must be 1 to 64 letters, digits, _ . or -")
]
SecretKey = Annotated[
    SecretStr, matching(".{32,}", "must have 32 or more characters: try `openssl rand -hex 32`")
]
File = Annotated[Path, AfterValidator(_existing)]
Network = Annotated[
    IPv4Network | IPv6Network, BeforeValidator(lambda value: ip_network(str(value), strict=False))
]
Listed = Annotated[tuple[T, ...], BeforeValidator(_split)]

_NO_LAST_SLASH = AfterValidator(lambda url: url.rstrip("/"))
PublicUrl = Annotated[
    str,
    matching(
        f"https?://{_HOST}({_PATH})?",
        "must be a URL without a login or a query, such as https://shop.example/outbox",
    ),
    _NO_LAST_SLASH,
]
Origin = Annotated[
    str,
    matching(
        rf"https?://(\*\.)?{_HOST}/?",
        "must list origins without a path, such as https://shop.example or https://*.shop.example",
    ),
    _NO_LAST_SLASH,
]
ImageUrl = Annotated[
    str,
    matching(
        rf"(https?://{_HOST}|(?!//)){_PATH}(\?[A-Za-z0-9_.~%/+@=&-]*)?",
        "must be a URL or a path, such as https://shop.example/logo.svg or /logo.svg",
    ),
]
Color = Annotated[
    str,
    matching("#([0-9A-Fa-f]{3}){1,2}", "must be a colour such as '#4f46e5', quoted in .env"),
    AfterValidator(lambda color: color if len(color) == 7 else re.sub(r"\w", r"\g<0>\g<0>", color)),
]
