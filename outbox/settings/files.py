"""`.env` and other text files, as people save them."""

import codecs
import io
import re
from pathlib import Path

from outbox.errors import ConfigurationError
from outbox.settings.table import PREFIX

# `outbox dev` writes the first, so that other commands in that folder find its servers.
DEV_ENV_FILE = Path(".outbox/dev.env")
_ENV_FILES = (DEV_ENV_FILE, Path(".env"))


def read_env_files() -> dict[str, str]:
    return {name: value for path in _ENV_FILES for name, value in _read_env_file(path).items()}


def decode_text(data: bytes, source: str) -> str:
    """Decode a file as editors save it: UTF-8 or UTF-16, any byte-order mark, any line ends."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigurationError(
            f"{source}, line {line}: this is not UTF-8 or UTF-16 text: save the file as UTF-8"
        ) from None


def _read_env_file(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    from dotenv.parser import parse_stream

    values = {}
    for entry in parse_stream(io.StringIO(decode_text(path.read_bytes(), str(path)))):
        text = entry.original.string
        # The file may serve other programs too: only our own lines have to be readable.
        if entry.value is None and re.match(rf"\s*(\w+\s+)?{PREFIX}", text, re.IGNORECASE):
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigurationError(
                f"{path}, line {line}: write it as NAME=value, and close any quote"
            )
        if entry.key and entry.value:
            values[entry.key.upper()] = entry.value
    return values
