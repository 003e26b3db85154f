"""Reads the files that commands are given."""

import io
import json
import sys
from pathlib import Path

from outbox.errors import InvalidInput

MAX_FILE_BYTES = 256 * 1024 * 1024
STDIN = "-"


def source_name(path: str) -> str:
    return "standard input" if path == STDIN else path


def read_bytes(path: str) -> bytes:
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"{source_name(path)} is over the limit of 256 MiB: split it")
    return data


def read_text(path: str) -> str:
    data = read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(
            f"{source_name(path)}, line {line}: this is not UTF-8 or UTF-16 text: "
            "save the file as UTF-8"
        ) from None


def text_or_file(argument: str, name: str) -> tuple[str, str]:
    """Return the text of an argument, which may be `@FILE`, and what errors should call it."""
    if argument.startswith("@") and (path := argument[1:]):
        return read_text(path).strip(), source_name(path)
    return argument, name
