"""An option's value as people type it, after a flag or in a form, and as they read it."""

import json
import re
from collections.abc import Iterable
from typing import Any

from outbox.endpoints.options import Duration, JsonObject, Option
from outbox.errors import InvalidInput

_EMPTY_LIST = "none"


def from_text(option: Option, text: str) -> Any:
    """Only converts: the option's own check comes afterwards."""
    what = f"the {option.label.lower()}"
    try:
        if option.type in (int, float):
            return option.type(text)
        if option.type == JsonObject or option.parts:
            return _read_object(what, text) if text.strip() else ""
        if option.type == dict[str, str]:
            return read_header_lines(filter(str.strip, text.split("\n")))
        if option.type in (list[int], list[Duration]):
            words = re.findall(r"""[^\s,\[\]"']+""", text)
            if not words and "[" not in text and text:
                raise InvalidInput(f"{what} lists nothing: give values, or {_EMPTY_LIST} for none")
            words = [] if words == [_EMPTY_LIST] else words
            return list(map(int, words)) if option.type == list[int] else words
    except InvalidInput:
        raise
    except ValueError:
        wanted = {int: "a whole number", float: "a number"}.get(option.type, "whole numbers")
        raise InvalidInput(f"{what} must be {wanted}, not {text!r:.40}") from None
    return text.replace("\r\n", "\n") if option.lines or not option.trimmed else text.strip()


def to_text(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return ", ".join(map(to_text, value)) or _EMPTY_LIST
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def read_header_lines(lines: Iterable[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        name, colon, value = (part.strip() for part in line.partition(":"))
        # The line is not quoted, since it may hold a credential.
        if not colon or "=" in name or " " in name:
            raise InvalidInput(f"header {number} has no colon after its name: write Name: value")
        if name in headers:
            raise InvalidInput(f"header {number} repeats an earlier name: join their values")
        headers[name] = value
    return headers


def _read_object(what: str, text: str) -> dict[str, Any]:
    where = ""
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except json.JSONDecodeError as error:
        where = f" (see line {error.lineno}, column {error.colno})"
    except (ValueError, RecursionError):
        pass
    raise InvalidInput(f'{what} must be a JSON object, such as {{"name": "value"}}{where}')
