"""Reads the files that commands are given."""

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
    from outbox.settings import decode_text

    return decode_text(read_bytes(path), source_name(path))
