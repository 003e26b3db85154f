"""The options of an endpoint. The API, TOML, CLI flags, the form and the views derive from them.

The command line imports this module to print its help, so it imports nothing heavy.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypedDict

from outbox.endpoints import checks
from outbox.errors import InvalidInput
from outbox.model import endpoint as limits
from outbox.model.endpoint import Endpoint
from outbox.model.names import DEFAULT_EXCHANGE, check_name
from outbox.model.numbers import whole_number

MAX_PEM = 32 * 1024

Duration = float | str
JsonObject = dict[str, Any]
_Encoding = Literal["hex", "base64"]


class InvalidOption(InvalidInput):
    """`field` names the option, so that a form can show the message beside it."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def errors_about(name: str) -> Iterator[None]:
    """Raise any bad input that the block finds as an error of the option `name`."""
    try:
        yield
    except InvalidOption:
        raise
    except InvalidInput as error:
        raise InvalidOption(str(error), name) from None


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    name: str  # in Python and TOML. The API spells it in camel case, and the CLI with dashes.
    type: Any  # what the API and TOML accept. It also chooses the flag and the form's control.
    label: str
    help: str
    default: Any = None
    check: Callable[[Any], Any] = lambda value: value  # returns the value that is stored
    required: bool = False  # the CLI takes it as an argument
    changeable: bool = False  # `update` takes it
    secret: bool = False  # TOML may take it from the environment
    stored_as: str = ""  # if that differs from its name in the API
    bounds: Mapping[str, Any] = field(default_factory=dict)  # for the OpenAPI document
    lines: int = 0  # a form gives a long text this many lines, and a flag takes it as @FILE
    trimmed: bool = True  # white space around a typed line is dropped
    # The members of an option that is a table. Such an option may hold secrets, and is sealed.
    parts: tuple["Option", ...] = ()
    # The limits and `portal` are attributes of `Endpoint`. The others are in its `options`.
    is_limit: bool = False

    @property
    def stored_name(self) -> str:
        return self.stored_as or camel(self.name)

    def checked(self, value: Any) -> Any:
        """None stands for an option that is not set, and so does empty text."""
        if self.default is None and (value is None or value == ""):
            return None
        with errors_about(self.name):
            return self._checked_parts(value) if self.parts else self.check(value)

    def stored(self, value: Any) -> Any:
        """JSON is stored as text, since MongoDB gives a meaning to `$` and `.` in names.

        Compare values in this form: to Python, but not to a filter, 1 equals true.
        """
        return json.dumps(value) if self.type == JsonObject else value

    def value_in(self, endpoint: Endpoint) -> Any:
        """The value as it may be shown, with its secrets masked."""
        if self.is_limit:
            return getattr(endpoint, self.name)
        value = endpoint.options.get(self.stored_name)
        return json.loads(value) if value and self.type == JsonObject else value

    def _checked_parts(self, given: object) -> dict[str, Any] | None:
        names = {name: part for part in self.parts for name in (part.name, part.stored_name)}
        if not isinstance(given, Mapping) or given.keys() - names.keys():
            known = ", ".join(part.name for part in self.parts)
            raise InvalidInput(f"{self.name} must be a table with no other names than {known}")
        values = {names[name].name: value for name, value in given.items()}
        return checked_fields(self.parts, values, self.name) or None


def checked_fields(
    fields: Iterable[Option], given: Mapping[str, Any], table: str = ""
) -> dict[str, Any]:
    """Check a target's fields, or the parts of a `table`. Those that are set get stored names."""
    checked = {}
    for one in fields:
        with errors_about(f"{table}.{one.name}" if table else one.name):
            value = given.get(one.name)
            if (value := one.default if value in (None, "") else value) is not None:
                checked[one.stored_name] = one.check(value)
            elif one.required:
                needer = f"the option {table}" if table else "the endpoint"
                raise InvalidInput(f"{needer} needs its {one.name}")
    return checked


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def _part(name: str, label: str, help_: str, limit: int = 4096, **more: Any) -> Option:
    check = checks.text(f"the {label.lower()}", limit, lines="lines" in more)
    return Option(name, str, label, help_, check=check, **more)


def _count(name: str, label: str, help_: str, default: int, least: int, most: int) -> Option:
    check = partial(whole_number, f"the {label.lower()}", least=least, most=most)
    return Option(name, int, label, help_, default, check, bounds={"ge": least, "le": most})


def _check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False")
    return value


# These two make bindings, and are not stored with the endpoint.
KEYS = Option(
    "keys", list[str], "Routing keys", "Routing keys to receive: 'order.*', or '#' for all.",
    default=[], check=checks.keys,
)  # fmt: skip
SOURCE = Option(
    "source", str, "Exchange", "The exchange that the keys are bound from.",
    default=DEFAULT_EXCHANGE, check=lambda name: check_name("the exchange", name),
)  # fmt: skip

# Every kind takes these.
OPTIONS = (
    Option(
        "max_concurrency", int, "Concurrency", "Deliveries in flight at once.",
        default=limits.DEFAULT_MAX_CONCURRENCY, check=limits.check_concurrency,
        bounds={"ge": 1, "le": limits.MAX_CONCURRENCY}, is_limit=True,
    ),
    Option(
        "rate_limit", float, "Rate limit", "Deliveries a second.", check=limits.check_rate,
        bounds={"ge": limits.MIN_RATE_LIMIT, "le": limits.MAX_RATE_LIMIT}, is_limit=True,
    ),
    Option(
        "block_on_failure", bool, "Block on failure",
        "When a delivery fails for good, hold later events with its ordering key.",
        default=False, check=partial(_check_flag, "block_on_failure"), is_limit=True,
    ),
    Option(
        "filter", JsonObject, "Filter",
        'A MongoDB query that the JSON body must match, such as {"total": {"$gte": 100}}.',
        check=checks.filter_, lines=2,
    ),
    Option(
        "transform", str, "Transform",
        "A Liquid template that gives the body. It sees payload and event, and has a json filter.",
        check=checks.transform, lines=5,
    ),
    Option(
        "timeout", Duration, "Timeout", "The deadline of one attempt, such as 30s.",
        check=checks.timeout,
    ),
    Option(
        "retry_schedule", list[Duration], "Retry schedule",
        "The waits between attempts: 1m, 1h makes three attempts.", check=checks.retry_schedule,
    ),
    Option(
        "description", str, "Description", "Your own note on the endpoint.",
        check=checks.text("the description", 1000, lines=True),
    ),
    Option(
        "metadata", JsonObject, "Metadata", "Your own data, as a JSON object.",
        check=checks.metadata, lines=2,
    ),
)  # fmt: skip

PORTAL = Option(
    "portal", bool, "Portal", "Show it in the customer's portal, where they can change it.",
    default=False, check=partial(_check_flag, "portal"), is_limit=True,
)  # fmt: skip

WEBHOOK_OPTIONS = (
    PORTAL,
    Option(
        "batch", dict, "Batches",
        'With a size, each request holds several events as {"events": [...]}, and counts once.',
        parts=(
            _count("size", "Batch size", "The most events in one request.", 100, 1, 1000),
            Option(
                "wait", Duration, "Batch wait", "How long an event waits for others to join it.",
                default="200ms", check=checks.batch_wait,
            ),
            _count(
                "bytes", "Batch bytes", "The largest body. A larger event goes alone.",
                2**20, 1024, 16 * 2**20,
            ),
        ),
    ),
    Option(
        "success_statuses", list[int], "Success statuses",
        "Statuses that count as done besides 2xx, such as 409.", check=checks.success_statuses,
    ),
    Option(
        "oauth2", dict, "OAuth2", "Sends a bearer token that it gets with client credentials.",
        parts=(
            _part("token_url", "Token URL", "Where tokens come from.", required=True),
            _part("client_id", "Client id", "The client's name there.", required=True),
            _part("client_secret", "Client secret", "Its password.", required=True, secret=True),
            _part("scope", "Scope", "Scopes, with spaces between."),
            _part("audience", "Audience", "For servers that ask for one."),
            Option(
                "params", JsonObject, "Further fields",
                'For the token request, such as {"resource": "https://api.example.com"}.',
                check=checks.form_fields,
            ),
        ),
    ),
    Option(
        "tls", dict, "TLS", "A client certificate, and a further authority to trust.",
        parts=(
            _part("client_cert", "Client certificate", "PEM, with its chain.", MAX_PEM, lines=3),
            _part("client_key", "Client key", "PEM, unencrypted.", MAX_PEM, lines=3, secret=True),
            _part("ca", "CA", "PEM. Trusted besides the usual authorities.", MAX_PEM, lines=3),
        ),
    ),
    Option(
        "legacy_signature", dict, "Legacy signature",
        "An HMAC-SHA256 of the body in a header of your choice, beside the standard signature.",
        parts=(
            _part("header", "Signature header", "Such as X-Signature.", 128, required=True),
            _part("secret", "Signature secret", "The key, as text.", required=True, secret=True),
            Option(
                "encoding", _Encoding, "Encoding", "How the signature is written.",
                default="hex", check=checks.one_of("the encoding", _Encoding),
            ),
            _part("prefix", "Prefix", "Put before it, such as sha256=", 128, trimmed=False),
        ),
    ),
)  # fmt: skip

ALL_OPTIONS = (*OPTIONS, *WEBHOOK_OPTIONS)


class Options(TypedDict, total=False):
    """The same options as Python keywords, for type checkers. A test keeps the two alike."""

    keys: str | Iterable[str]
    source: str
    max_concurrency: int
    rate_limit: float | None
    block_on_failure: bool
    filter: Mapping[str, Any] | None
    transform: str | None
    timeout: Duration | timedelta | None
    retry_schedule: Sequence[Duration | timedelta] | None
    description: str | None
    metadata: Mapping[str, Any] | None
    portal: bool
    batch: Mapping[str, Any] | None
    success_statuses: Sequence[int] | None
    oauth2: Mapping[str, Any] | None
    tls: Mapping[str, str] | None
    legacy_signature: Mapping[str, str] | None
