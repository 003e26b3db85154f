"""Every setting, with its default and its limits.

docs/reference/settings.md says what each one means.
"""

from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field, SecretStr, ValidationError, model_validator

from outbox.errors import ConfigurationError
from outbox.model.names import DEFAULT_PREFIX
from outbox.settings.values import (
    Color,
    File,
    Flag,
    ImageUrl,
    Listed,
    Name,
    Network,
    Origin,
    PublicUrl,
    Seconds,
    SecretKey,
    between,
    one_of,
    starting,
)

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

PREFIX = "OUTBOX_"
_HOUR, _DAY, _MIB = 3600.0, 86400.0, 1024 * 1024
_LONGER_THAN = {"claim_timeout": "request_timeout", "lease_time": "poll_interval"}
_MESSAGES = {"extra_forbidden": "is not a setting", "bool_parsing": "must be true or false"}

MongoUrl = Annotated[SecretStr, starting("mongodb://", "mongodb+srv://")]
BrokerUrl = Annotated[
    SecretStr, starting("redis://", "rediss://", "sentinel://", "amqp://", "amqps://", "pyamqp://")
]


class MongoArguments(SecretStr):
    """A `mongo_url` that names only the database. The rest is in arguments for `MongoClient`."""

    def __init__(self, database: str, arguments: dict[str, Any]) -> None:
        super().__init__(f"mongodb:///{quote(database, safe='')}")
        self.arguments = arguments


class Settings(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """The given values and the defaults. `load_settings` also reads the environment and `.env`."""

    mongo_url: MongoUrl = SecretStr("mongodb://127.0.0.1:27017/outbox")
    broker_url: BrokerUrl = SecretStr("redis://127.0.0.1:6379/0")
    environment: Name = "default"
    collection_prefix: Name = DEFAULT_PREFIX
    mongo_timeout: Seconds = 5.0
    broker_timeout: Seconds = 5.0

    secret_key: SecretKey | None = None
    old_secret_keys: Listed[SecretStr] = ()
    api_token: SecretStr | None = None
    tenant_from_host: Flag = False
    webhooq_expiry: Seconds = 12 * _HOUR
    allow_networks: Listed[Network] = ()
    ca_file: File | None = None
    proxy_url: Annotated[SecretStr, starting("http://", "https://")] | None = None

    public_url: PublicUrl | None = None
    portal_name: Annotated[str, Field(max_length=100)] = ""
    portal_logo: ImageUrl | None = None
    portal_color: Color = "#4f46e5"
    portal_theme: Literal["light", "dark", "system"] = "light"
    portal_origins: Listed[Origin] = ()

    pollers: Annotated[int, between(1, 64)] = 1
    lease_time: Seconds = 10.0
    poll_interval: Seconds = 1.0
    batch_size: Annotated[int, between(1, 10_000)] = 500
    claim_timeout: Seconds = 30.0
    request_timeout: Seconds = 15.0
    handler_timeout: Seconds = 900.0
    shutdown_timeout: Seconds = 25.0
    worker_slots: Annotated[int, between(1, 20_000)] = 1000
    worker_bytes: Annotated[int, between(_MIB, 64 * 1024 * _MIB)] = 64 * _MIB

    recovery_interval: Seconds = 5.0
    recovery_batch_limit: Annotated[int, between(0, 100_000)] = 500
    recovery_refill: Flag = True

    max_attempts: Annotated[int, between(1, 10_000)] = 20
    max_crashes: Annotated[int, between(1, 10_000)] = 10
    retry_initial: Seconds = 5.0
    retry_max: Seconds = 12 * _HOUR
    breaker_threshold: Annotated[int, between(1, 2**63 - 1)] = 20
    disable_after: Seconds = 5 * _DAY

    retention: Seconds = 7 * _DAY
    failed_retention: Seconds | None = None
    audit_retention: Seconds = 365 * _DAY
    max_payload: Annotated[int, between(1, 15 * _MIB)] = _MIB
    handlers: Listed[str] = ()
    handler_path: Path | None = None
    log_level: Annotated[str, one_of("DEBUG", "INFO", "WARNING", "ERROR")] = "INFO"
    log_format: Annotated[str, one_of("text", "json")] = "text"

    def __init__(self, **given: Any) -> None:
        """Raise a ConfigurationError that names every bad value."""
        try:
            super().__init__(**given)
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
            raise ConfigurationError("; ".join(map(_describe, problems))) from None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if problems := [
            f"{variable(longer)} ({getattr(self, longer):g}s) must be longer than "
            f"{variable(shorter)} ({getattr(self, shorter):g}s): change one of them"
            for longer, shorter in _LONGER_THAN.items()
            if getattr(self, longer) <= getattr(self, shorter)
        ]:
            raise ValueError("; ".join(problems))
        return self

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were not left to their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def changed(self, **changes: object) -> "Settings":
        return Settings(**self.given | changes)

    @property
    def database_name(self) -> str:
        address = self.mongo_url.get_secret_value().partition("://")[2].partition("?")[0]
        return unquote(address.partition("/")[2]) or "outbox"

    def mongo_arguments(self, **more: Any) -> dict[str, Any]:
        """The keywords for a `MongoClient`. They hold the password."""
        url = self.mongo_url
        if isinstance(url, MongoArguments):
            return url.arguments | more
        return {"host": url.get_secret_value()} | more

    def lease_name(self, job: Literal["poll", "recover"]) -> str:
        return f"{self.environment}:outbox:{job}"

    def queue_name(self, task: str) -> str:
        return f"outbox.{self.environment}.{task}"


DEFAULTS = MappingProxyType({name: field.default for name, field in Settings.model_fields.items()})


def variable(name: str) -> str:
    return PREFIX + name.upper()


def _describe(problem: "ErrorDetails") -> str:
    message = _MESSAGES.get(problem["type"], problem["msg"])
    message = message.removeprefix("Value error, ").replace("Input should", "must")
    return f"{variable(str(problem['loc'][0]))}: {message}" if problem["loc"] else message
