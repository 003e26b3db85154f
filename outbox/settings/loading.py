"""Reads the settings that the user chose, from the environment and from `.env` files."""

import difflib
import io
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from outbox.errors import ConfigurationError
from outbox.settings.model import DEFAULTS, PREFIX, Settings, variable

log = logging.getLogger(__package__)

# `outbox dev` writes this file, so that other commands in its folder find its servers.
DEV_ENV_FILE = Path(".outbox/dev.env")
_ENV_FILES = (DEV_ENV_FILE, Path(".env"))
_FIELDS = {variable(name): name for name in DEFAULTS}


def load_settings(**overrides: Any) -> Settings:
    """The environment wins over `.env`, and `overrides` over both. An empty value is left out."""
    in_environment = {name.upper(): text for name, text in os.environ.items() if text}
    chosen = read_env_files(PREFIX) | in_environment
    _warn_of_typos(set(chosen))
    values = {_FIELDS[name]: text for name, text in chosen.items() if name in _FIELDS}
    return Settings(**values | overrides)


def read_env_files(prefix: str = "") -> dict[str, str]:
    """Return the variables whose names start with `prefix`. Other lines may be in any state."""
    files = (_read_env_file(path, prefix) for path in _ENV_FILES if path.is_file())
    return {name: value for file in files for name, value in file.items()}


def _read_env_file(path: Path, prefix: str) -> dict[str, str]:
    """The library's own `dotenv_values` skips a broken line, and expands `${...}` in a secret."""
    data, values = path.read_bytes(), {}
    stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
    if line := _line_in_another_encoding(data, stream):
        raise ConfigurationError(
            f"{path}, line {line}: this line has another encoding than the file, or a byte order "
            "mark: type it again, and save the file as UTF-8"
        )
    stream.seek(0)
    for entry in parse_stream(stream):
        text = entry.original.string
        line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if entry.value is None and re.match(rf"\s*(\w+\s+)?{PREFIX}", text, re.IGNORECASE):
            raise ConfigurationError(
                f"{path}, line {line}: write it as NAME=value, and close any quote"
            )
        if entry.key and entry.value and entry.key.upper().startswith(prefix):
            if "\N{REPLACEMENT CHARACTER}" in entry.value:
                raise ConfigurationError(
                    f"{path}, line {line}: this is not UTF-8 or UTF-16 text: save the file as UTF-8"
                )
            values[entry.key.upper()] = entry.value
    return values


def _line_in_another_encoding(data: bytes, stream: io.TextIOWrapper) -> int | None:
    """Find a setting that `>>` appended, which would be read as some other name."""
    if not stream.encoding.startswith("utf-8") and PREFIX.encode() in data:
        return data.partition(PREFIX.encode())[0].count(b"\n") + 1
    for number, line in enumerate(stream, 1):
        plain = re.sub("[\0\ufeff]", "", line)
        if plain != line and PREFIX in plain.partition("#")[0].upper():
            return number
    return None


def _warn_of_typos(names: set[str]) -> None:
    for name in sorted(names - _FIELDS.keys()):
        if name.startswith(PREFIX) and (close := difflib.get_close_matches(name, _FIELDS, 1, 0.85)):
            log.warning("%s is not a setting and is ignored: did you mean %s?", name, close[0])
