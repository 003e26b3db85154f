"""An election's arguments, checked once."""

import os
import socket
from dataclasses import dataclass

from outbox.errors import InvalidInput
from outbox.leader.backend import LeaseBackend
from outbox.leader.metrics import Reporter
from outbox.leader.policies import Policy
from outbox.model.durations import to_seconds

MAX_LABEL = 512
MIN_SECONDS = 0.001


@dataclass(frozen=True, kw_only=True)
class ElectionOptions:
    backend: LeaseBackend
    name: str
    slots: int
    lease_time: float
    wait_time: float
    retry_interval: float
    min_hold: float
    renew: bool
    label: str | None
    policy: Policy | None
    candidate_time: float
    report: Reporter

    @property
    def node(self) -> str:
        # The process id is read each time, since forked workers inherit an election.
        return self.label or f"{socket.gethostname()}:{os.getpid()}"


def positive_seconds(argument: str, value: object) -> float:
    result = to_seconds(value, argument)
    if result < MIN_SECONDS:
        raise InvalidInput(f"{argument} is {value!r}: give a time of at least 1ms")
    return result


def checked_label(argument: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidInput(f"{argument} is {value!r}: give text that is not blank")
    if len(value) > MAX_LABEL:
        raise InvalidInput(f"{argument} has {len(value)} characters: use at most {MAX_LABEL}")
    if not value.isprintable() or value != value.strip():
        raise InvalidInput(
            f"{argument} is {value!r}: use printable characters, with no space at either end"
        )
    return value


def full_name(name: str, environment: str | None, tenant: str | None) -> str:
    """Join `ENVIRONMENT:TENANT:NAME`. A tenant never stands where an environment would."""
    if tenant is not None and environment is None:
        environment = "default"
    parts = []
    for argument, value in (("environment", environment), ("tenant", tenant)):
        if value is None:
            continue
        if ":" in checked_label(argument, value):
            raise InvalidInput(f"{argument} is {value!r}: leave out ':', which ends a prefix")
        parts.append(value)
    return checked_label(
        "the name with its prefix", ":".join([*parts, checked_label("name", name)])
    )
