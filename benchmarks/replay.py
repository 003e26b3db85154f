"""The bare reads and writes of a healthy delivery, with no poller, worker or receiver.

It gives the floor of the stored format. Try a change of indexes or updates here first.
"""

import time
from collections import Counter
from contextlib import closing, contextmanager
from datetime import timedelta

import psutil

from benchmarks import data
from outbox.delivery.recording import finish_sole_events
from outbox.delivery.starting import start
from outbox.dispatch.commands import Route
from outbox.dispatch.routing import Routing
from outbox.dispatch.sending import Sending
from outbox.model.delivery import new_token
from outbox.model.reply import Outcome, Reply
from outbox.store import Store
from outbox.store.deliveries.attempts import attempt_document
from outbox.store.events.candidates import Search
from outbox.store.events.states import EventClaim
from outbox.store.shards import EventRef

BATCH = 250


class _Broker(list):
    def publish(self, claims):
        self[:] = claims
        return {}


def measure(site, events):
    """Return the microseconds of MongoDB's processor time for each event, by step and in all."""
    data.add_endpoints(site, 10)
    mongod, spent = psutil.Process(site.rig.mongod.pid), Counter()

    @contextmanager
    def step(name):
        before = sum(mongod.cpu_times()[:2])
        yield
        spent[name] += sum(mongod.cpu_times()[:2]) - before

    batches, began = max(1, events // BATCH), time.monotonic()
    with closing(Store.connect(site.settings)) as store:
        store.prepare()
        for _ in range(batches):
            replay_batch(site, store, step)
    if site.db.outbox_events.count_documents({"status": "DONE"}) != batches * BATCH:
        raise RuntimeError("the replay left events unfinished")
    spent["in all"] = spent.total()
    rate = {"replayed_per_second": batches * BATCH / (time.monotonic() - began)}
    return rate | {f"cpu_us {name}": used * 1e6 / (batches * BATCH) for name, used in spent.items()}


def replay_batch(site, store, step):
    settings, now, broker = site.settings, store.clock.now(), _Broker()
    claim = EventClaim(new_token(now), now, now + timedelta(seconds=settings.claim_timeout))
    routing = Routing(store, settings)
    with step("insert events"):
        data.insert(site, data.events(BATCH, 10))
    with step("claim events"):
        [found] = routing.find([Search(None, [], (), BATCH)])
        routed, _ = routing.route(Route(found.events, {}), claim)
    with step("insert deliveries"):
        Sending(store, settings, broker).send(routed.unstored, claim)
    with step("start deliveries"):
        runs = [job.run for job in start(store, settings, broker, "run", "w", room=BATCH).jobs]
    with step("insert attempts"):
        store.attempts.record([attempt_document(r, Reply(Outcome.SUCCEEDED), 0, "w") for r in runs])
    with step("finish events"):
        events = {run.delivery_id: EventRef(run.event_document_id, run.tenant, "") for run in runs}
        finish_sole_events(store, events, now)
    with step("finish deliveries"):
        store.deliveries.finish_if_running({}, now, runs)
