"""The figures of a run, as the Markdown table that docs/explanation/guarantees.md holds."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from chaos import checker
from chaos.evidence import Evidence, Strike
from chaos.faults import FAULTS
from chaos.options import RESEND, TAKEOVER, Options
from chaos.run import Result
from chaos.waits import DELIVERY, bystander_waits
from chaos.workload import BATCHED, PULLED, WEBHOOKS

_Row = tuple[str, str]


def table(options: Options, result: Result, problems: Mapping[str, list[str]]) -> str:
    evidence = result.evidence
    rows = [
        *_size(options, result),
        *((name, f"{len(found):,}") for name, found in problems.items()),
        *((name, f"{count:,}") for name, count in result.task_figures.items()),
        *_side_effects(evidence),
        *_times(evidence),
        *_bystanders(evidence),
        *_large_crash(result),
    ]
    return "\n".join(["| figure | value |", "|---|--:|", *(f"| {a} | {b} |" for a, b in rows)])


def _size(options: Options, result: Result) -> Iterator[_Row]:
    evidence = result.evidence
    strikes = [strike for strike in evidence.strikes if strike.kind in FAULTS]
    alone = sum(strike.alone for strike in strikes)
    kinds = len({strike.kind for strike in strikes})
    ordered = sum(sent.ordering_key is not None for sent in evidence.committed.values())
    yield "length of the run", f"{result.duration:.0f} s"
    builds = [build.name for build in (options.upgrade_from, options.build) if build]
    yield "build and broker", f"{', then '.join(builds)}; {options.broker}"
    yield "pollers", ", then ".join(map(str, options.pollers))
    yield "tenants", str(len({sent.tenant for sent in evidence.committed.values()}))
    yield "faults", f"{len(strikes)} of {kinds} kinds: {alone} alone, {len(strikes) - alone} mixed"
    yield "events committed", f"{len(evidence.committed):,}"
    yield "events aborted", f"{len(evidence.aborted):,}"
    yield "deliveries", f"{len(evidence.deliveries):,}"
    yield "events with an ordering key", f"{ordered:,}"
    yield "payments booked by the transactional handler", f"{len(evidence.entries):,}"
    arrivals = Counter(arrival.endpoint for arrival in evidence.arrivals)
    yield "events that came in batches", f"{arrivals[BATCHED]:,}"
    repeats = sum(n for key, n in checker.duplicates(evidence).items() if key[0] == PULLED)
    yield "events pulled, and repeats after a crash", f"{arrivals[PULLED]:,} and {repeats:,}"


def _side_effects(evidence: Evidence) -> Iterator[_Row]:
    peak = max((a.in_flight for a in evidence.arrivals if a.endpoint == "narrow"), default=0)
    yield "duplicates", f"{checker.duplicates(evidence).total():,}"
    yield (
        "repeats that came after a later event of their key",
        f"{len(checker.late_repeats(evidence))}",
    )
    yield "requests over a cap, faults included", f"{len(checker.over_cap(evidence)):,}"
    yield f"most requests at once under a cap of {WEBHOOKS['narrow'].cap}", str(peak)


def _times(evidence: Evidence) -> Iterator[_Row]:
    """Time only the faults that struck alone: nothing can take over during an outage."""
    alone = [strike for strike in evidence.strikes if strike.alone]

    def takeovers(*kinds: str) -> list[float]:
        return [s.takeover for s in alone if s.kind in kinds and s.takeover is not None]

    died = takeovers("kill-leader", "pause-leader", "kill-worker", "pause-worker")
    yield "a partition was taken over after its poller died or froze", _longest(died, TAKEOVER)
    yield "the same after SIGTERM", _longest(takeovers("term-leader", "term-worker"))
    killed = [s for s in alone if s.kind in ("kill-worker", "kill-leader", "crash-handler")]
    orphans = [wait for strike in killed for wait in _resent_after_death(evidence, strike)]
    yield "a dead worker's claim was started again", _longest(orphans, RESEND)
    lost = {id_: strike.began for strike in alone for id_ in strike.lost_messages}
    yield "a flushed message was sent again", _longest(_waits(evidence, lost), RESEND)


def _bystanders(evidence: Evidence) -> Iterator[_Row]:
    waits = list(bystander_waits(evidence))
    calm = [wait.seconds for wait in waits if wait.beside == "nothing"]
    if calm:
        yield "a bystander's median wait while nothing was lost", f"{statistics.median(calm):.2f} s"
    yield "its longest wait then", _longest(calm, TAKEOVER + DELIVERY)
    lost = (wait.seconds for wait in waits if wait.beside == "a loss")
    yield "its longest wait when a poller, a worker or a message was lost", _longest(lost)
    stopped = sum(wait.beside == "an outage" for wait in waits)
    yield "bystanders' events that met an outage", f"{stopped:,} of {len(waits):,}"


def _large_crash(result: Result) -> Iterator[_Row]:
    if waits := _waits(result.evidence, result.stale_claims):
        what = f"of {len(waits):,} claims whose messages were lost"
        yield f"the first {what} was sent again", f"{min(waits):.1f} s (bound {RESEND:g} s)"
        yield f"the last {what} was sent again", f"{max(waits):.1f} s"


def _resent_after_death(evidence: Evidence, strike: Strike) -> Iterator[float]:
    for delivery in evidence.deliveries.values():
        for cut, after in zip(delivery.attempts, delivery.attempts[1:], strict=False):
            if cut.pid == strike.victim and cut.duration is None and after.began > strike.began:
                yield after.began - strike.began


def _waits(evidence: Evidence, since: Mapping[str, float]) -> list[float]:
    """Measure from the given time of each delivery until its next attempt."""
    waits = []
    for delivery in evidence.deliveries.values():
        if (at := since.get(delivery.id)) is not None:
            waits += [a.began - at for a in delivery.attempts if a.began > at][:1]
    return waits


def _longest(times: Iterable[float], bound: float | None = None) -> str:
    if not (times := list(times)):
        return "did not occur"
    limit = f", bound {bound:g} s" if bound else ""
    return f"{max(times):.1f} s (longest of {len(times):,}{limit})"
