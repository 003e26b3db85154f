"""Compares what was committed with what arrived. It does no I/O and trusts no status."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from chaos.evidence import Attempt, Evidence, Key, Strike
from chaos.options import TIMING
from chaos.receiver import Arrival
from chaos.waits import bystander_waits
from chaos.workload import BOOKS, CRASHER, PULLED, ROUTES, WEBHOOKS, Sent

# A worker reads its clock shortly before the start that it stamps.
_SLACK = 0.5


def check(evidence: Evidence) -> dict[str, list[str]]:
    """Return what breaks each promise. All lists are empty if the run passed."""
    return {name: list(find(evidence)) for name, find in CHECKS.items()}


def lost(evidence: Evidence) -> Iterator[str]:
    got = {(a.endpoint, a.event_id) for a in evidence.arrivals if a.status == 200}
    got |= {(BOOKS, entry.event_id) for entry in evidence.entries}
    for endpoint, event_id in sorted(_expected(evidence) - got):
        if endpoint != CRASHER:
            yield f"{event_id} never reached {endpoint}"


def invented(evidence: Evidence) -> Iterator[str]:
    expected = _expected(evidence)
    for endpoint, event_id, _ in _received(evidence):
        if (endpoint, event_id) not in expected:
            why = "was aborted" if event_id in evidence.aborted else "was not meant for it"
            yield f"{event_id} reached {endpoint}, but {why}"
    for arrival in evidence.arrivals:
        if (sent := evidence.committed.get(arrival.event_id)) and sent.tenant != arrival.tenant:
            yield f"{sent.event_id} of {sent.tenant} reached an endpoint of {arrival.tenant}"


def damaged(evidence: Evidence) -> Iterator[str]:
    for endpoint, event_id, digest in _received(evidence):
        if (sent := evidence.committed.get(event_id)) and sent.digest != digest:
            yield f"{event_id} reached {endpoint} with another body"
    for arrival in evidence.arrivals:
        if not arrival.signed:
            yield f"{arrival.event_id} reached {arrival.endpoint} with a bad signature"


def unfinished(evidence: Evidence) -> Iterator[str]:
    for event_id, sent in evidence.committed.items():
        wanted = "FAILED" if sent.routing_key == "poison" else "DONE"
        if (status := evidence.statuses.get(event_id, "missing")) != wanted:
            yield f"the event {event_id} is {status}, not {wanted}"
    for (endpoint, event_id), delivery in evidence.deliveries.items():
        ending = ("FAILED", "crashed") if endpoint == CRASHER else ("DONE", None)
        if (delivery.status, delivery.reason) != ending:
            yield f"the delivery of {event_id} to {endpoint} is {delivery.status}"


def duplicates(evidence: Evidence) -> Counter[Key]:
    """Count how often each event was accepted again."""
    accepted = Counter((a.endpoint, a.event_id) for a in evidence.arrivals if a.status == 200)
    return accepted - Counter(accepted.keys())


def unexplained_duplicates(evidence: Evidence) -> Iterator[str]:
    """Each duplicate needs an attempt of its own that a fault cut short, as its record says."""
    for key, count in duplicates(evidence).items():
        attempts = _attempts(evidence, key)
        # The last attempt is the one that counted.
        excuses = sum(bool(_cut_short_by(attempt, evidence.strikes)) for attempt in attempts[:-1])
        if key[0] == PULLED:
            excuses = sum(_was_not_acked(attempt, evidence.strikes) for attempt in attempts[:-1])
        if count > excuses:
            yield f"{key[1]} reached {key[0]} {count + 1} times, with the attempts {attempts}"


def charged_for_our_faults(evidence: Evidence) -> Iterator[str]:
    refusals = Counter((a.endpoint, a.event_id) for a in evidence.arrivals if a.status != 200)
    for key, delivery in evidence.deliveries.items():
        # A message that its consumer never answers counts as a failure.
        if delivery.failures > refusals[key] and key[0] != PULLED:
            yield f"{key[1]} has {delivery.failures} failures, but {key[0]} refused {refusals[key]}"


def wrong_balance(evidence: Evidence) -> Iterator[str]:
    total = sum(sent.amount for sent in evidence.committed.values())
    if evidence.balance != total:
        yield f"the balance is {evidence.balance}, not {total}"
    for event_id, count in Counter(entry.event_id for entry in evidence.entries).items():
        if count > 1:
            yield f"{event_id} was booked {count} times"


def out_of_order(evidence: Evidence) -> Iterator[str]:
    accepted = dict.fromkeys(a.event_id for a in evidence.arrivals if a.status == 200)
    booked = (entry.event_id for entry in sorted(evidence.entries, key=lambda entry: entry.place))
    for sent in _overtaken(evidence, [*accepted, *booked]):
        yield f"{sent.event_id} came after a later event of {sent.ordering_key}"
    for sent in late_repeats(evidence):
        causes = (
            strike.kind
            for attempt in _attempts(evidence, (sent.routing_key, sent.event_id))
            for strike in _cut_short_by(attempt, evidence.strikes)
        )
        if not any(kind.startswith("pause") for kind in causes):
            yield f"{sent.event_id} was sent after a later event, though no paused worker had it"


def late_repeats(evidence: Evidence) -> list[Sent]:
    """Return the requests that came after one for a later event of their ordering key."""
    return list(_overtaken(evidence, (arrival.event_id for arrival in evidence.arrivals)))


def over_cap(evidence: Evidence) -> list[Arrival]:
    return [a for a in evidence.arrivals if a.in_flight > WEBHOOKS[a.endpoint].cap]


def over_cap_outside_faults(evidence: Evidence) -> Iterator[str]:
    """Only a worker that goes on with a claim it has lost can add to the cap."""
    excuses = [s for s in evidence.strikes if s.hits_every_worker or _victim_lives_on(s)]
    for arrival in over_cap(evidence):
        if not any(s.began <= arrival.at <= s.healed + TIMING["request_timeout"] for s in excuses):
            yield f"{arrival.endpoint} had {arrival.in_flight} requests at {arrival.at:.3f}"


def bystanders_held_up(evidence: Evidence) -> Iterator[str]:
    for wait in bystander_waits(evidence):
        if wait.seconds > wait.allowed:
            yield (
                f"{wait.event_id}, committed at {wait.committed:.1f} beside {wait.beside}, "
                f"waited {wait.seconds:.1f} s and not at most {wait.allowed:.1f} s"
            )


def _victim_lives_on(strike: Strike) -> bool:
    return strike.victim is not None and strike.kind.startswith(("pause", "cut"))


def _expected(evidence: Evidence) -> set[Key]:
    committed = evidence.committed.values()
    return {(name, sent.event_id) for sent in committed for name in ROUTES[sent.routing_key]}


def _received(evidence: Evidence) -> Iterator[tuple[str, str, str]]:
    yield from ((a.endpoint, a.event_id, a.digest) for a in evidence.arrivals)
    yield from ((BOOKS, entry.event_id, entry.digest) for entry in evidence.entries)


def _attempts(evidence: Evidence, key: Key) -> list[Attempt]:
    return evidence.deliveries[key].attempts if key in evidence.deliveries else []


def _was_not_acked(attempt: Attempt, strikes: Iterable[Strike]) -> bool:
    """Its consumer was killed, or MongoDB went away between the two writes of the ack."""
    acked_at = attempt.began + (attempt.duration or 0)
    return attempt.outcome == "declined" or any(
        strike.hits_every_worker and strike.began - _SLACK <= acked_at <= strike.healed
        for strike in strikes
    )


def _cut_short_by(attempt: Attempt, strikes: Iterable[Strike]) -> list[Strike]:
    if not (attempt.interrupted or attempt.outcome == "unavailable"):
        return []
    # A worker renews the claim while the request runs. A dead one did not record how long.
    ran_for = TIMING["request_timeout"] if attempt.duration is None else attempt.duration
    open_until = attempt.began + ran_for + TIMING["claim_timeout"]
    return [
        strike
        for strike in strikes
        if (strike.hits_every_worker or strike.victim == attempt.pid)
        and strike.began <= open_until
        and attempt.began <= strike.healed + _SLACK
    ]


def _overtaken(evidence: Evidence, event_ids: Iterable[str]) -> Iterator[Sent]:
    highest: dict[tuple[str, str], int] = defaultdict(int)
    for event_id in event_ids:
        if (sent := evidence.committed.get(event_id)) and sent.ordering_key:
            key = sent.tenant, sent.ordering_key
            if sent.number < highest[key]:
                yield sent
            highest[key] = max(sent.number, highest[key])


CHECKS: dict[str, Callable[[Evidence], Iterable[str]]] = {
    "lost": lost,
    "invented": invented,
    "damaged or badly signed": damaged,
    "left unfinished": unfinished,
    "duplicates that no fault explains": unexplained_duplicates,
    "attempts used up by our own faults": charged_for_our_faults,
    "errors in the transactional balance": wrong_balance,
    "out of order": out_of_order,
    "over a cap outside a fault": over_cap_outside_faults,
    "bystanders that waited too long": bystanders_held_up,
    "unasked exits and tracebacks": lambda evidence: evidence.complaints,
}
