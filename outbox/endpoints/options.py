"""The options of an endpoint. The API, TOML, CLI flags, the form and the views derive from them.

The command line imports this module to print its help, so it imports nothing heavy.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict

from outbox.errors import InvalidInput
from outbox.model import endpoint as limits
from outbox.model.names import DEFAULT_EXCHANGE, check_name
from outbox.model.topology import check_binding_key

MAX_KEYS = 1000


class InvalidOption(InvalidInput):
    """`field` names the option, so that a form can show the message beside it."""

    field = ""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Lay any bad input that is found inside to the option `name`."""
    try:
        yield
    except InvalidInput as error:
        blamed = InvalidOption(str(error))
        blamed.field = name
        raise blamed from None


@dataclass(frozen=True, slots=True)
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

    @property
    def stored_name(self) -> str:
        return self.stored_as or camel(self.name)

    def checked(self, value: Any) -> Any:
        with blaming(self.name):
            return None if value is None and self.default is None else self.check(value)


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def _check_keys(keys: str | Iterable[str]) -> list[str]:
    patterns = dict.fromkeys(map(check_binding_key, [keys] if isinstance(keys, str) else keys))
    if len(patterns) > MAX_KEYS:
        raise InvalidInput(f"keys has over {MAX_KEYS:,} entries, the limit: bind the rest later")
    return list(patterns)


def _check_blocking(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput("block_on_failure must be True or False")
    return value


# These two make bindings, and are not stored with the endpoint.
KEYS = Option(
    "keys", list[str], "Routing keys", "Routing keys to receive: 'order.*', or '#' for all.",
    default=[], check=_check_keys,
)  # fmt: skip
SOURCE = Option(
    "source", str, "Exchange", "The exchange that the keys are bound from.",
    default=DEFAULT_EXCHANGE, check=lambda name: check_name("the exchange", name),
)  # fmt: skip

OPTIONS = (
    Option(
        "max_concurrency", int, "Concurrency", "Deliveries in flight at once.",
        default=limits.DEFAULT_MAX_CONCURRENCY, check=limits.check_concurrency,
        bounds={"ge": 1, "le": limits.MAX_CONCURRENCY},
    ),
    Option(
        "rate_limit", float, "Rate limit", "Deliveries a second.", check=limits.check_rate,
        bounds={"ge": limits.MIN_RATE_LIMIT, "le": limits.MAX_RATE_LIMIT},
    ),
    Option(
        "block_on_failure", bool, "Block on failure",
        "When a delivery fails for good, hold later events with its ordering key.",
        default=False, check=_check_blocking,
    ),
)  # fmt: skip


class Options(TypedDict, total=False):
    """The same options as Python keywords, for type checkers. A test keeps the two alike."""

    keys: str | Iterable[str]
    source: str
    max_concurrency: int
    rate_limit: float | None
    block_on_failure: bool
