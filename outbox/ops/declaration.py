"""The TOML file of `outbox apply`. docs/reference/cli.md describes it."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
)

from outbox.endpoints.kinds import addable_kinds
from outbox.endpoints.options import ALL_OPTIONS, Option
from outbox.endpoints.schema import model_of
from outbox.errors import InvalidInput
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.security import providers

MAX_ENTRIES = 2000

Place = Sequence[str | int]


def _from_environment(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, dict):
        return value
    if value.keys() != {"env"} or not isinstance(value["env"], str):
        raise ValueError('write text, or { env = "NAME" }')
    if found := (info.context or {}).get(value["env"]):
        return found
    raise ValueError(f"the environment variable {value['env']} is not set")


Hidden = Annotated[str, BeforeValidator(_from_environment)]
Keys = Annotated[list[str], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class ExchangeTable(_Table):
    type: Literal["direct", "topic", "fanout"] = "topic"


class BindingTable(_Table):
    source: str = DEFAULT_EXCHANGE
    key: str
    endpoint: str | None = None
    exchange: str | None = None


class EventTypeTable(_Table):
    key: str
    description: str = ""
    example: Any = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class _Source(_Table):
    provider: str
    secret: Hidden
    description: str = ""


_SOURCE_OPTIONS: dict[str, Any] = dict.fromkeys(providers.OPTIONS, (str, ""))
if TYPE_CHECKING:
    SourceTable = _Source
else:
    SourceTable = create_model("SourceTable", __base__=_Source, **_SOURCE_OPTIONS)


class EndpointTable(_Table):
    """Each kind's table adds that kind's fields and the options."""

    kind: str
    keys: Keys = []
    source: str = DEFAULT_EXCHANGE


_ALSO_FROM_ENVIRONMENT = {
    part.name for one in ALL_OPTIONS for part in one.parts if part.type is str
} | {"encoding"}


def _type_of(option: Option) -> Any:
    if option.secret or option.name in _ALSO_FROM_ENVIRONMENT:
        return dict[str, Hidden] if option.type == dict[str, str] else Hidden
    return str if get_origin(option.type) is Literal else option.type


_ENDPOINT_TABLES: list[type[_Table]] = [
    model_of(
        kind,
        EndpointTable,
        (*spec.fields, *spec.options),
        _type_of,
        _Table,
        kind=(Literal[kind], ...),
    )
    for kind, spec in addable_kinds().items()
]
if TYPE_CHECKING:
    AnyEndpoint = EndpointTable
else:
    AnyEndpoint = reduce(or_, _ENDPOINT_TABLES)


def _with_kind(table: object) -> object:
    return {"kind": "webhook"} | table if isinstance(table, dict) else table


class Declaration(_Table):
    tenant: str | None = None
    exchanges: dict[str, ExchangeTable] = {}
    endpoints: dict[
        str, Annotated[AnyEndpoint, Field(discriminator="kind"), BeforeValidator(_with_kind)]
    ] = {}
    sources: dict[str, SourceTable] = {}
    bindings: list[BindingTable] = []
    event_types: list[EventTypeTable] = []


_TABLES: list[type[_Table]] = [ExchangeTable, BindingTable, EventTypeTable, SourceTable]
_TABLES += [Declaration, *_ENDPOINT_TABLES]
_FIELDS = {part.name for one in ALL_OPTIONS for part in one.parts} | {
    name.rstrip("_") for table in _TABLES for name in table.model_fields
}


@dataclass(frozen=True)
class TomlFile:
    """The file's text. It finds the line of an entry, since tomllib keeps no positions."""

    name: str
    text: str

    def locate(self, place: Place) -> str:
        lines, at, found = self.text.split("\n"), 0, None
        for depth, part in enumerate(place):
            word = re.escape(str(place[depth - 1] if isinstance(part, int) else part))
            pattern = re.compile(rf"""(^|^[^#]*?[\[.{{,])\s*["']?{word}["']?\s*[\].=]""")
            matches = [n for n in range(at, len(lines)) if pattern.match(lines[n])]
            if matches := matches[part if isinstance(part, int) else 0 :]:
                at = found = matches[0]
        path = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place)
        return f"{self.name}{'' if found is None else f', line {found + 1}'}: {path[1:]}"


def read_declaration(file: TomlFile, environment: Mapping[str, str]) -> Declaration:
    try:
        found = Declaration.model_validate(tomllib.loads(file.text), context=environment)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{file.name} is not valid TOML: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{file.name} is nested too deeply: flatten it") from None
    except ValidationError as error:
        # A misspelt field is also reported as the missing one.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = first["loc"]
        if place[0] == "endpoints" and len(place) > 2:
            place = (*place[:2], *place[3:])  # Pydantic adds the kind, which the file lacks.
        raise InvalidInput(f"{file.locate(place)}: {_explain(first, place)}") from None
    entries = len(found.exchanges) + len(found.endpoints) + len(found.bindings)
    entries += len(found.event_types) + len(found.sources)
    entries += sum(len(endpoint.keys) for endpoint in found.endpoints.values())
    if not entries:
        raise InvalidInput(f"{file.name} declares nothing: add [endpoints.NAME] with a url")
    if entries > MAX_ENTRIES:
        raise InvalidInput(
            f"{file.name} has {entries:,} tables and keys, over the limit of "
            f"{MAX_ENTRIES:,}: split it"
        )
    keys = [event_type.key for event_type in found.event_types]
    for number, key in enumerate(keys):
        if key in keys[:number]:
            place = ("event_types", number, "key")
            raise InvalidInput(f"{file.locate(place)}: {key!r} is declared twice: keep one")
    return found


def _explain(problem: Mapping[str, Any], place: Place) -> str:
    if problem["type"] == "extra_forbidden":
        name = str(place[-1])
        close = difflib.get_close_matches(name, _FIELDS - {name}, 1)
        return "this is not a field here" + (f": did you mean {close[0]}?" if close else "")
    if problem["type"] == "dict_type" and len(place) == 1:
        return f"write each as [{place[0]}.NAME]"
    if problem["type"] == "list_type" and len(place) == 1:
        return f"write each as [[{place[0]}]]"
    if problem["type"] == "missing":
        return "this is missing"
    message: str = problem["msg"].removeprefix("Value error, ")
    return message[0].lower() + message[1:]
