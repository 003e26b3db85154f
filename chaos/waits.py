"""How long a bystander's event may take to arrive, given the faults that struck meanwhile."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chaos.evidence import Evidence, Strike
from chaos.options import RESEND, TAKEOVER
from chaos.workload import BYSTANDER

# The bounds say when a delivery is under way again. It then has this long to arrive.
DELIVERY = 1.0
# A poller can claim an event shortly before its producer hears of the commit.
_SLACK = 0.5


class Wait(NamedTuple):
    event_id: str
    committed: float
    seconds: float
    allowed: float
    beside: str  # This is "nothing", "a loss" or "an outage", whichever is worst.


def bystander_waits(evidence: Evidence) -> Iterator[Wait]:
    """Yield the wait of each event that arrived, from its commit to its first request."""
    strikes = sorted(evidence.strikes, key=lambda strike: strike.began)
    first = {a.event_id: a.at for a in reversed(evidence.arrivals) if a.endpoint == BYSTANDER}
    for event_id, arrived in first.items():
        committed = evidence.committed_at.get(event_id)
        if committed is not None and committed >= evidence.upgraded_at:
            deadline, beside = _deadline(committed, arrived, strikes)
            yield Wait(event_id, committed, arrived - committed, deadline - committed, beside)


def _deadline(committed: float, arrived: float, strikes: Sequence[Strike]) -> tuple[float, str]:
    """Follow the event through the faults in the order of their start.

    A fault counts only if it began while the event could still rightly be waiting.
    """
    sent_by, beside = committed, "nothing"

    def deadline() -> float:
        return max(sent_by, committed + TAKEOVER) + DELIVERY

    for strike in strikes:
        if strike.began > min(arrived, deadline()):
            break
        if _is_an_outage(strike, strikes):
            # Afterwards a poller must be elected, and then claims may have to expire.
            if committed <= strike.healed + TAKEOVER:
                sent_by, beside = max(sent_by, strike.healed + TAKEOVER + RESEND), "an outage"
        elif strike.loses_until is not None and committed <= strike.loses_until + _SLACK:
            # A node that stands still can also swallow the message that its successor sends.
            lost_at = min(max(sent_by, strike.began + TAKEOVER), strike.loses_until)
            sent_by = max(sent_by, lost_at + RESEND)
            beside = "a loss" if beside == "nothing" else beside
    return deadline(), beside


def _is_an_outage(strike: Strike, strikes: Sequence[Strike]) -> bool:
    """Without beat a poller goes on, but nothing that another fault loses is made good."""
    if strike.stops != "ticks":
        return strike.stops == "everything"
    return any(
        other.began <= strike.healed and strike.began <= other.healed + TAKEOVER + RESEND
        for other in strikes
        if other.stops == "everything" or other.loses_until is not None
    )
