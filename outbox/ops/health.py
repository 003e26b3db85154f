"""Whether events are moving, judged from outside the workers by what they leave in MongoDB."""

from dataclasses import dataclass

from pymongo.errors import PyMongoError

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


def waiting_ticks(settings: Settings) -> int:
    """Count the ticks in the broker's queue. This raises whatever its transport raises."""
    connection = connect(settings)
    try:
        return queue_depth(connection, settings.queue_name("poll"))
    finally:
        connection.release()


def check_health(store: Store, settings: Settings) -> HealthChecks:
    try:
        waiting_ticks(settings)
        broker = True
    except Exception:  # kombu's transports share no root error
        broker = False
    try:
        pulses, now = store.workers.pulses(), store.clock.now()
    except PyMongoError:
        return HealthChecks(mongodb=False, broker=broker, beat=False, poll=False)
    limit = silence_limit(settings)
    recent = {job for job, pulse in pulses.items() if (now - pulse["at"]).total_seconds() <= limit}
    return HealthChecks(mongodb=True, broker=broker, beat="tick" in recent, poll="poll" in recent)
