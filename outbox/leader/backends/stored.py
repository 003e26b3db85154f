"""What the built-in backends share: the stored form of slots and candidates."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from outbox.leader.backend import Candidate, Holder

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def read_time(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def read_holder(name: str, slot: int | str, stored: Mapping[str, Any]) -> Holder:
    return Holder(
        name=name,
        slot=int(slot),
        node=stored["node"],
        owner=stored["owner"],
        fencing_number=int(stored["fencingNumber"]),
        acquired_at=read_time(stored["acquiredAt"]),
        renewed_at=read_time(stored["renewedAt"]),
        expires_at=read_time(stored["expiresAt"]),
        released=stored["released"],
    )


def read_candidates(stored: Iterable[Mapping[str, Any]], now: datetime) -> list[Candidate]:
    return [
        Candidate(
            node=each["node"],
            registered_at=read_time(each["registeredAt"]),
            expires_at=read_time(each["expiresAt"]),
            successes=each["successes"],
            failures=each["failures"],
            idle_seconds=(now - read_time(each["idleSince"])).total_seconds(),
        )
        for each in stored
        if read_time(each["expiresAt"]) > now
    ]
