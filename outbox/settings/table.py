"""Every setting, with its default and its limits."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar, cast
from urllib.parse import unquote

from outbox.errors import ConfigurationError
from outbox.model.names import DEFAULT_PREFIX
from outbox.settings import values
from outbox.settings.values import Reader, flag, integer, listed, one_of, optional, seconds, url

T = TypeVar("T")

PREFIX = "OUTBOX_"
_LONGER_THAN = {"claim_timeout": "request_timeout", "lease_time": "poll_interval"}


class _Setting(NamedTuple):
    read: Reader[object]
    default: object


def _setting(read: Reader[T], default: object = None) -> T:
    """Typed as the value that takes its place on an instance."""
    return cast(T, _Setting(read, default))


class Settings:
    """See docs/settings.md. Durations are held in seconds. `load_settings` reads the user's."""

    mongo_url = _setting(url("mongodb", "mongodb+srv"), "mongodb://127.0.0.1:27017/outbox")
    broker_url = _setting(
        url("redis", "rediss", "amqp", "amqps", "pyamqp"), "redis://127.0.0.1:6379/0"
    )
    environment = _setting(values.name, "default")
    collection_prefix = _setting(values.name, DEFAULT_PREFIX)
    mongo_timeout = _setting(seconds, 5)
    broker_timeout = _setting(seconds, 5)

    secret_key = _setting(optional(values.secret_key))
    old_secret_keys = _setting(listed(values.secret), ())
    api_token = _setting(optional(values.secret))
    tenant_from_host = _setting(flag, False)
    webhooq_expiry = _setting(seconds, "12h")
    allow_networks = _setting(listed(values.network), ())
    ca_file = _setting(optional(values.file))
    proxy_url = _setting(optional(url("http", "https")))

    lease_time = _setting(seconds, 10)
    poll_interval = _setting(seconds, 1)
    batch_size = _setting(integer(1, 10_000), 500)
    claim_timeout = _setting(seconds, 30)
    request_timeout = _setting(seconds, 15)
    handler_timeout = _setting(seconds, 900)
    shutdown_timeout = _setting(seconds, 25)
    worker_slots = _setting(integer(1, 20_000), 1000)

    recovery_interval = _setting(seconds, 5)
    recovery_batch_limit = _setting(integer(0, 100_000), 500)
    recovery_refill = _setting(flag, True)

    max_attempts = _setting(integer(1, 10_000), 20)
    max_crashes = _setting(integer(1, 10_000), 10)
    retry_initial = _setting(seconds, 5)
    retry_max = _setting(seconds, "12h")
    breaker_threshold = _setting(integer(1, 2**63 - 1), 20)
    disable_after = _setting(seconds, "5d")

    retention = _setting(seconds, "7d")
    max_payload = _setting(integer(1, 15 * 1024 * 1024), 1024 * 1024)
    handlers = _setting(listed(values.text), ())
    handler_path = _setting(optional(values.path))
    log_level = _setting(one_of("DEBUG", "INFO", "WARNING", "ERROR"), "INFO")
    log_format = _setting(one_of("text", "json"), "text")

    given: Mapping[str, Any]  # those that were not left to their default

    def __init__(self, **given: object) -> None:
        """Raises ConfigurationError, which names every bad value."""
        problems = [f"{variable(name)}: is not a setting" for name in given if name not in _TABLE]
        read = {}
        for name, setting in _TABLE.items():
            try:
                read[name] = setting.read(given.get(name, setting.default))
            except ValueError as error:
                problems.append(f"{variable(name)}: {error}")
        if problems := problems or _contradictions(read):
            raise ConfigurationError("; ".join(problems))
        vars(self).update(read, given={name: read[name] for name in given})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("threads share the settings: make new ones with `changed`")

    def changed(self, **changes: object) -> Self:
        return type(self)(**{**self.given, **changes})

    @property
    def database_name(self) -> str:
        address = self.mongo_url.get_secret_value().partition("://")[2].partition("?")[0]
        return unquote(address.partition("/")[2]) or "outbox"

    def lease_name(self, job: Literal["poll", "recover"]) -> str:
        return f"{self.environment}:outbox:{job}"

    def queue_name(self, task: Literal["poll", "deliver", "recover"]) -> str:
        return f"outbox.{self.environment}.{task}"


_TABLE = {name: one for name, one in vars(Settings).items() if isinstance(one, _Setting)}
DEFAULTS = MappingProxyType({name: setting.default for name, setting in _TABLE.items()})


def variable(name: str) -> str:
    return PREFIX + name.upper()


def _contradictions(read: Mapping[str, Any]) -> list[str]:
    return [
        f"{variable(longer)} ({read[longer]:g}s) must be longer than "
        f"{variable(shorter)} ({read[shorter]:g}s): change one of them"
        for longer, shorter in _LONGER_THAN.items()
        if read[longer] <= read[shorter]
    ]
