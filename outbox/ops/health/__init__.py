"""Whether events are moving, judged from outside the workers by what they leave in MongoDB.

`doctor` prints every finding. `status` and the dashboard show the troubles among them, and the
probes reduce them to yes or no.
"""

from dataclasses import dataclass

from pymongo.errors import PyMongoError

from outbox.manage.cluster import Cluster, last_runs
from outbox.ops.health.broker import ask_broker, waiting_ticks
from outbox.ops.health.endpoints import unsupported
from outbox.ops.health.finding import Finding, ok
from outbox.ops.health.processes import Processes, is_recent
from outbox.settings import Settings
from outbox.store import Store

_CONSEQUENCES = ("no_leader", "no_poll", "no_recovery")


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


def check_health(store: Store, settings: Settings) -> HealthChecks:
    broker = waiting_ticks(settings) is not None
    try:
        runs = last_runs(store)
    except PyMongoError:
        return HealthChecks(mongodb=False, broker=broker, beat=False, poll=False)
    beat, poll = (is_recent(runs.get(job), settings) for job in ("tick", "poll"))
    if broker and not beat:
        # A broker that answers may still refuse writes, and then beat is not to blame.
        broker = ask_broker(settings)[0].level != "problem"
    return HealthChecks(mongodb=True, broker=broker, beat=beat, poll=poll)


def troubles(store: Store, settings: Settings, cluster: Cluster) -> list[Finding]:
    """Return what is wrong, with the deepest cause first. Ticks that arrive prove the broker."""
    is_proven = is_recent(cluster.tick, settings) and not cluster.is_stalled
    broker, ticks = (ok("broker", "Ticks arrive."), None) if is_proven else ask_broker(settings)
    processes = Processes(store, settings, cluster, ticks, may_wait=False)
    return [
        one
        for one in (*processes.check(broker), *unsupported(cluster))
        if one.level == "problem" or (one.level == "warning" and one.cause not in _CONSEQUENCES)
    ]
