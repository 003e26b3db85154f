"""What a kind of endpoint provides, and the registry of kinds.

A new kind is a folder with a `Spec` and a `Sender`, and one line in `KINDS`. It then has its
command, its body in the API and its table in TOML, and tests/endpoints/test_contract.py tries it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from outbox.endpoints.options import OPTIONS, Option
from outbox.errors import ConfigurationError, InvalidInput
from outbox.model.endpoint import Endpoint

if TYPE_CHECKING:
    from outbox.model.event import Event
    from outbox.model.reply import Reply
    from outbox.security import SecretBox
    from outbox.settings import Settings

KINDS = {
    "webhook": "outbox.endpoints.webhook.spec:WEBHOOK",
    "pull": "outbox.endpoints.pull.spec:PULL",
    "handler": "outbox.endpoints.handler.spec:HANDLER",
    "task": "outbox.endpoints.task.spec:TASK",
    "celery": "outbox.endpoints.broker.spec:CELERY",
    "kombu": "outbox.endpoints.broker.spec:KOMBU",
    "sqs": "outbox.endpoints.sqs.spec:SQS",
    "kafka": "outbox.endpoints.kafka.spec:KAFKA",
}


@dataclass(frozen=True, slots=True)
class Target:
    """Where an endpoint's events go. docs/reference/storage.md lists each kind's fields."""

    shown: dict[str, Any]  # stored as `target`, with credentials masked
    secret: dict[str, Any] = field(repr=False)  # stored encrypted, as `sealed`
    # The options that hold secrets, by their stored names. They are sealed with the rest.
    options: dict[str, Any] = field(default_factory=dict, repr=False)


class Sender(Protocol):
    """Sends to all endpoints of a kind. It is made and used inside one running event loop."""

    def __init__(self, settings: "Settings", box: "SecretBox") -> None: ...

    async def send(self, endpoint: Endpoint, event: "Event", now: datetime) -> "Reply":
        """Make one attempt, within `endpoint.timeout` or else OUTBOX_REQUEST_TIMEOUT.

        It raises only CancelledError, and never blocks the loop. `now` is the database's time.
        """

    async def close(self) -> None: ...


class Secret(NamedTuple):
    """The secret that a kind shares with the other side."""

    use: str  # stands before it in a sentence
    read: Callable[[str, Target], str]  # takes the endpoint's id and its target
    rotate: Callable[..., Target]  # takes the target, and `secret` and `overlap_until` as keywords


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """A kind. Its module loads for `outbox --help`, so it must import no client library."""

    summary: str  # completes "Add ...", such as "a webhook"
    describe: Callable[[Mapping[str, Any]], str]  # the destination in one line, from `shown`
    # The target's fields. The first is its address, which `update` calls `url` for every kind.
    fields: tuple[Option, ...] = ()
    # Takes the settings, and the given fields as keywords. None if code declares the endpoint.
    build: Callable[..., Target] | None = None
    # Takes the settings, the target and the changed fields. Without it, `build` runs again.
    change: Callable[..., Target] | None = None
    sender: str = ""  # the `Sender`, as "module:Class"
    options: tuple[Option, ...] = OPTIONS
    # The module of its client library, and what to install to get that.
    requires: tuple[str, str] | None = None
    secret: Secret | None = None

    def values(self, target: Target) -> dict[str, Any]:
        """The value of each field that the target holds under the field's stored name."""
        stored = target.shown | target.secret
        return {one.name: stored[key] for one in self.fields if (key := one.stored_name) in stored}


def spec_of(kind: str) -> Spec:
    if kind not in KINDS:
        raise InvalidInput(f"the kind {kind!r:.40} is not known: use {', '.join(addable_kinds())}")
    spec: Spec = resolve_name(KINDS[kind])
    return spec


def addable_kinds() -> dict[str, Spec]:
    return {kind: spec for kind in KINDS if (spec := spec_of(kind)).build}


def changeable_fields() -> list[Option]:
    """The targets' fields that `update` takes, over all kinds."""
    url = Option("url", str, "URL", "The webhook's, or the broker's.")
    others = (one for spec in addable_kinds().values() for one in spec.fields[1:])
    return [url, *{one.name: one for one in others if one.changeable}.values()]


def open_target(endpoint: Endpoint, box: "SecretBox") -> Target:
    if endpoint.sealed is None:
        raise ConfigurationError("this endpoint has no sealed secrets: create it again")
    secret = box.open(endpoint.id, endpoint.sealed)
    options = secret.pop("options", {})
    return Target(dict(endpoint.target), secret, options)
