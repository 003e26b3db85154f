"""Settings, read from the environment and `.env`, and checked before anything starts."""

import codecs
import difflib
import io
import logging
import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from dotenv.parser import parse_stream
from pydantic import (
    BeforeValidator,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from outbox.errors import ConfigurationError
from outbox.model.durations import to_seconds
from outbox.model.names import DEFAULT_PREFIX

# `outbox dev` writes the first, so that other commands in that folder find its servers.
DEV_ENV_FILE = Path(".outbox/dev.env")
ENV_FILES = (DEV_ENV_FILE, Path(".env"))
MIN_SECRET_KEY = 32
_PREFIX = "OUTBOX_"

log = logging.getLogger(__name__)


def _split(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


Seconds = Annotated[float, BeforeValidator(to_seconds), Field(gt=0)]
Listed = BeforeValidator(_split)


class Settings(BaseSettings):
    """See docs/settings.md. Durations are held in seconds."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    mongo_url: SecretStr = SecretStr("mongodb://127.0.0.1:27017/outbox")
    broker_url: SecretStr = SecretStr("redis://127.0.0.1:6379/0")
    environment: str = Field("default", pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    collection_prefix: str = Field(DEFAULT_PREFIX, pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    mongo_timeout: Seconds = 5
    broker_timeout: Seconds = 5

    secret_key: SecretStr | None = None
    old_secret_keys: Annotated[tuple[SecretStr, ...], NoDecode, Listed] = ()
    api_token: SecretStr | None = None
    tenant_from_host: bool = False
    webhooq_expiry: Seconds = 12 * 3600
    allow_networks: Annotated[tuple[IPv4Network | IPv6Network, ...], NoDecode] = ()
    ca_file: FilePath | None = None
    proxy_url: SecretStr | None = None

    lease_time: Seconds = 10
    poll_interval: Seconds = 1
    batch_size: int = Field(500, ge=1, le=10_000)
    claim_timeout: Seconds = 30
    request_timeout: Seconds = 15
    handler_timeout: Seconds = 900
    shutdown_timeout: Seconds = 25
    worker_slots: int = Field(1000, ge=1, le=20_000)

    recovery_interval: Seconds = 5
    recovery_batch_limit: int = Field(500, ge=0, le=100_000)
    recovery_refill: bool = True

    max_attempts: int = Field(20, ge=1, le=10_000)
    max_crashes: int = Field(10, ge=1, le=10_000)
    retry_initial: Seconds = 5
    retry_max: Seconds = 12 * 3600
    breaker_threshold: int = Field(20, ge=1)
    disable_after: Seconds = 5 * 86400

    retention: Seconds = 7 * 86400
    max_payload: int = Field(1024 * 1024, ge=1, le=15 * 1024 * 1024)
    handlers: Annotated[tuple[str, ...], NoDecode, Listed] = ()
    handler_path: Path | None = None
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    log_format: Literal["text", "json"] = "text"

    @field_validator("mongo_url")
    @classmethod
    def _check_mongo_url(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("mongodb://", "mongodb+srv://")):
            raise ValueError("must start with mongodb:// or mongodb+srv://")
        return url

    @field_validator("broker_url")
    @classmethod
    def _check_broker_url(cls, url: SecretStr) -> SecretStr:
        if not re.match(r"(rediss?|amqps?|pyamqp)://", url.get_secret_value()):
            raise ValueError("must start with redis://, rediss://, amqp:// or amqps://")
        return url

    @field_validator("proxy_url")
    @classmethod
    def _check_proxy_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("must start with http:// or https://")
        return url

    @field_validator("secret_key")
    @classmethod
    def _check_secret_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and len(key) < MIN_SECRET_KEY:
            raise ValueError(
                f"must have {MIN_SECRET_KEY} or more characters: try `openssl rand -hex 32`"
            )
        return key

    @field_validator("allow_networks", mode="before")
    @classmethod
    def _read_networks(cls, value: Any) -> list[IPv4Network | IPv6Network]:
        networks: Any = _split(value)
        return [ip_network(network, strict=False) for network in networks]

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        pairs = (("claim_timeout", "request_timeout"), ("lease_time", "poll_interval"))
        for longer, shorter in pairs:
            if getattr(self, longer) <= getattr(self, shorter):
                raise ValueError(
                    f"{_variable(longer)} ({getattr(self, longer):g}s) must be longer than "
                    f"{_variable(shorter)} ({getattr(self, shorter):g}s): change one of them"
                )
        return self

    @property
    def database_name(self) -> str:
        address = self.mongo_url.get_secret_value().partition("://")[2].partition("?")[0]
        return unquote(address.partition("/")[2]) or "outbox"

    def lease_name(self, job: Literal["poll", "recover"]) -> str:
        return f"{self.environment}:outbox:{job}"

    def queue_name(self, task: Literal["poll", "deliver", "recover"]) -> str:
        return f"outbox.{self.environment}.{task}"


def load_settings(**overrides: Any) -> Settings:
    """Read the settings. The environment wins over `.env`, and `overrides` over both."""
    from_files = read_env_files()
    in_environment = {name.upper() for name, value in os.environ.items() if value}
    known = {_variable(field): field for field in Settings.model_fields}
    for name in sorted({*from_files, *in_environment} - known.keys()):
        if name.startswith(_PREFIX) and (close := difflib.get_close_matches(name, known, 1, 0.85)):
            log.warning("%s is not a setting and is ignored: did you mean %s?", name, close[0])
    values: dict[str, Any] = {
        known[name]: value
        for name, value in from_files.items()
        if name in known and name not in in_environment
    }
    try:
        return Settings(**(values | overrides))
    except ValidationError as error:
        problems = [
            (f"{_variable(str(problem['loc'][0]))}: " if problem["loc"] else "")
            + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        ]
        raise ConfigurationError("; ".join(problems)) from None


def read_env_files() -> dict[str, str]:
    return {name: value for path in ENV_FILES for name, value in _read_env_file(path).items()}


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
    values = {}
    for entry in parse_stream(io.StringIO(decode_text(path.read_bytes(), str(path)))):
        text = entry.original.string
        # The file may serve other programs too: only our own lines have to be readable.
        if entry.value is None and re.match(rf"\s*(\w+\s+)?{_PREFIX}", text, re.IGNORECASE):
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigurationError(
                f"{path}, line {line}: write it as NAME=value, and close any quote"
            )
        if entry.key and entry.value:
            values[entry.key.upper()] = entry.value
    return values


def _variable(field: str) -> str:
    return _PREFIX + field.upper()
