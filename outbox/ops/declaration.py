"""The TOML file of `outbox apply`. docs/cli.md describes it."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from outbox.errors import InvalidInput
from outbox.model.endpoint import DEFAULT_MAX_CONCURRENCY
from outbox.model.names import DEFAULT_EXCHANGE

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


class EndpointTable(_Table):
    keys: Keys = []
    source: str = DEFAULT_EXCHANGE
    max_concurrency: int = DEFAULT_MAX_CONCURRENCY
    rate_limit: float | None = None
    block_on_failure: bool = False


class WebhookTable(EndpointTable):
    kind: Literal["webhook"] = "webhook"
    url: Hidden
    secret: Hidden | None = None
    signing: Literal["hmac", "ed25519"] | None = None
    headers: dict[str, Hidden] = {}
    method: str = "POST"


class CeleryTable(EndpointTable):
    kind: Literal["celery"]
    broker_url: Hidden
    task: str
    queue: str | None = None
    transport_options: dict[str, Any] = {}


class KombuTable(EndpointTable):
    kind: Literal["kombu"]
    broker_url: Hidden
    exchange: str
    exchange_type: str = "topic"
    routing_key: str | None = None
    transport_options: dict[str, Any] = {}


AnyEndpoint = WebhookTable | CeleryTable | KombuTable


def _with_kind(table: object) -> object:
    return {"kind": "webhook"} | table if isinstance(table, dict) else table


class File(_Table):
    tenant: str | None = None
    exchanges: dict[str, ExchangeTable] = {}
    endpoints: dict[
        str, Annotated[AnyEndpoint, Field(discriminator="kind"), BeforeValidator(_with_kind)]
    ] = {}
    bindings: list[BindingTable] = []


_FIELDS = {
    name
    for table in (File, ExchangeTable, BindingTable, WebhookTable, CeleryTable, KombuTable)
    for name in table.model_fields
}


@dataclass(frozen=True)
class Source:
    """Says where in the text an entry is, since the TOML parser does not."""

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


def read_declaration(source: Source, environment: Mapping[str, str]) -> File:
    try:
        file = File.model_validate(tomllib.loads(source.text), context=environment)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{source.name} is not valid TOML: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{source.name} is nested too deeply: flatten it") from None
    except ValidationError as error:
        # A misspelt field is also reported as the missing one.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = first["loc"]
        if place[0] == "endpoints" and len(place) > 2:
            place = (*place[:2], *place[3:])  # without the kind
        raise InvalidInput(f"{source.locate(place)}: {_explain(first, place)}") from None
    keys = sum(len(endpoint.keys) for endpoint in file.endpoints.values())
    entries = len(file.exchanges) + len(file.endpoints) + len(file.bindings) + keys
    if not entries:
        raise InvalidInput(f"{source.name} declares nothing: add [endpoints.NAME] with a url")
    if entries > MAX_ENTRIES:
        raise InvalidInput(
            f"{source.name} has {entries:,} exchanges, endpoints and bindings, over the limit of "
            f"{MAX_ENTRIES:,}: split it"
        )
    return file


def _explain(problem: Mapping[str, Any], place: Place) -> str:
    if problem["type"] == "extra_forbidden":
        name = str(place[-1])
        close = difflib.get_close_matches(name, _FIELDS - {name}, 1)
        return "this is not a field here" + (f": did you mean {close[0]}?" if close else "")
    if problem["type"] == "dict_type" and len(place) == 1:
        return f"write each as [{place[0]}.NAME]"
    if problem["type"] == "list_type" and len(place) == 1:
        return f"write each as [[{place[0]}]]"
    return "this is missing" if problem["type"] == "missing" else _lower(problem["msg"])


def _lower(message: str) -> str:
    message = message.removeprefix("Value error, ")
    return message[0].lower() + message[1:]
