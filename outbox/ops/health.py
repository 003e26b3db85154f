"""Whether events are moving, judged from outside the workers by what they leave in MongoDB."""

from dataclasses import dataclass

from pymongo.errors import PyMongoError

from outbox.celery.transport.check import check_broker
from outbox.celery.transport.connection import connect, queue_depth
from outbox.settings import Settings
from outbox.store import Store

# A takeover needs about one lease time, and must not look like an outage.
_LEASE_TIMES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class HealthChecks:
    """Anyone may see these results. Without MongoDB, `beat` and `poll` are false too."""

    mongodb: bool
    broker: bool
    beat: bool
    poll: bool

    @property
    def ok(self) -> bool:
        return self.mongodb and self.broker and self.beat and self.poll


def silence_limit(settings: Settings) -> float:
    """After this many seconds without a tick or a poll, beat or the poller has stopped."""
    return _LEASE_TIMES * settings.lease_time


def waiting_ticks(settings: Settings) -> int | None:
    """Count the ticks in the broker's queue, or return None if the broker does not answer."""
    try:
        with connect(settings) as connection:
            return queue_depth(connection, settings.queue_name("poll"))
    except Exception:  # kombu's transports share no root error
        return None


def check_health(store: Store, settings: Settings) -> HealthChecks:
    broker = waiting_ticks(settings) is not None
    try:
        pulses, now = store.workers.pulses(), store.clock.now()
    except PyMongoError:
        return HealthChecks(mongodb=False, broker=broker, beat=False, poll=False)
    limit = silence_limit(settings)
    recent = {job for job, pulse in pulses.items() if (now - pulse["at"]).total_seconds() <= limit}
    if broker and "tick" not in recent:
        # A broker that answers may still refuse writes, and then beat is not to blame.
        broker = any(check.problem is None for check in check_broker(settings))
    return HealthChecks(mongodb=True, broker=broker, beat="tick" in recent, poll="poll" in recent)
