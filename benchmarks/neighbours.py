"""What a noisy neighbour or a sick worker can do to a bystander. The tests use these too."""

import json
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from signal import SIGCONT, SIGSTOP
from threading import Event

from benchmarks import data
from chaos.stored import WRONG_KEY, NewWebhook, add_webhooks, time_prefix
from outbox import Outbox

KEY = "order-1"
HANDLERS = "benchmarks.handlers"
NEVER_MS = 3_600_000
_PUBLISH_EVERY = 0.2
_ITEMS = 70_000
_LONG_LIST = json.dumps({"items": [{"n": n} for n in range(_ITEMS)]})  # This is nearly 1 MiB.


class Bystander:
    """One quick endpoint, in a tenant of its own or `inside` another. `fields` go to `publish`."""

    def __init__(self, site, routing_key="quiet", *, inside=None, **fields):
        self._name = new_tenant("bystander")
        self.tenant = inside or self._name
        self.published = {}
        self._site = site
        self._outbox = Outbox(site.db)
        self._event = {"routing_key": routing_key, "payload": {"n": 1}, "tenant": self.tenant}
        self._event |= fields
        url = f"{site.rig.receiver_url}/0/{self._name}/0"
        add_webhooks(site.db, [NewWebhook(self.tenant, "quiet", url, ["quiet"], 50)])

    def publish(self):
        at = time.monotonic()
        event_id = self._outbox.publish(**self._event)
        self.published[event_id] = at
        return event_id

    def arrivals(self):
        """Return, for each event in order of arrival, its time and how many came before it."""
        return self._site.rig.ask_receiver(f"arrivals/{self._name}")

    def measure(self, seconds, *, until=lambda: False, takeover=0):
        """Publish for that long, and report the waits. An event that never came counts until now.

        With `takeover`, the events of that many further seconds count toward no median.
        """
        began = time.monotonic()
        while time.monotonic() - began < takeover + seconds:
            self.publish()
            time.sleep(_PUBLISH_EVERY)
            if until():
                break
        deadline = time.monotonic() + seconds
        while len(self.arrivals()) < len(self.published) and time.monotonic() < deadline:
            time.sleep(0.1)
        arrived, now = self.arrivals(), time.monotonic()
        waits = {at: arrived.get(id_, [now])[0] - at for id_, at in self.published.items()}
        counted = [wait for at, wait in waits.items() if at >= began + takeover]
        return {
            "median_wait_s": statistics.median(counted),
            "longest_wait_s": max(waits.values()),
            "events": len(waits),
            "never_arrived": len(waits) - len(arrived),
        }


def new_tenant(role):
    return f"{role}-{uuid.uuid4().hex[:8]}"


def wait_for_requests(site, counter, least):
    def enough():
        return site.rig.ask_receiver("count")[counter] >= least

    site.rig.receiver.wait_until(enough, f"count {least} as {counter}")


# What a noisy tenant does. Each function returns once all of it is stored.


def burst(site, tenant, events=50_000):
    data.add_endpoints(site, 10, tenant=tenant)
    data.insert(site, data.events(events, 10, tenant=tenant))


def fan_out(site, tenant, events=40, endpoints=1000):
    data.add_endpoints(site, endpoints, tenant=tenant, fan_out=True)
    data.insert(site, data.events(events, tenant=tenant))


def without_seq(site, tenant, events=2000, until=lambda: True):
    """Keep that many events pending, with no `seq`, so that they sort before all others."""
    data.add_endpoints(site, 10, tenant=tenant)
    pending = 0
    while True:
        more = data.events(max(0, events - pending), 10, tenant=tenant)
        data.insert(site, ({n: v for n, v in event.items() if n != "seq"} for event in more))
        if until():
            return
        time.sleep(0.1)
        pending = site.db.outbox_events.count_documents({"status": "PENDING", "tenant": tenant})


def hanging_endpoints(site, tenant, endpoints=40, events=4000):
    data.add_endpoints(site, endpoints, tenant=tenant, delay_ms=NEVER_MS)
    data.insert(site, data.events(events, endpoints, tenant=tenant))


def highest_cap(site, tenant, events=10_000, delay_ms=12_000):
    site.admin(tenant).tenants.set_limits(tenant, max_concurrency=10_000)
    own_rights = site.admin(tenant).restricted()
    data.add_endpoints_with(own_rights, site, 1, delay_ms=delay_ms, max_concurrency=10_000)
    data.insert(site, data.events(events, tenant=tenant))


def large_events(site, tenant, events=1000):
    data.add_endpoints(site, 20, tenant=tenant, delay_ms=3000)
    data.insert(site, data.events(events, 20, size=2**20, tenant=tenant))


def slow_filters(site, tenant, events=30):
    for number in range(10):
        last_item = {"items": {"$elemMatch": {"n": {"$gte": _ITEMS - 1 - number}}}}
        url = f"{site.rig.receiver_url}/0/{tenant}/{number}"
        site.admin(tenant).endpoints.add(f"picky-{number}", url, keys="order.0", filter=last_item)
    data.insert(site, data.events(events, tenant=tenant, payload=_LONG_LIST))


def slow_template(site, tenant, events=30):
    template = "{% for item in payload.items limit: 9000 %}{{ item.n | plus: 1 }} {% endfor %}"
    data.add_endpoints_with(site.admin(tenant), site, 1, transform=template)
    data.insert(site, data.events(events, tenant=tenant, payload=_LONG_LIST))


def stuck_in_routing(site, tenant):
    """Store an ordered event that a dead poller has claimed for an hour, and one behind it."""
    data.add_endpoints(site, 1, tenant=tenant)
    first, second = data.events(2, tenant=tenant, orderingKey=KEY)
    now = datetime.now(UTC)
    token = time_prefix(now) + "0" * 12
    first |= {"status": "CLAIMED", "claimToken": token, "claimExpiresAt": now + timedelta(hours=1)}
    first["outbox"] = {"tenant": tenant, "eventId": first["eventId"], "origin": token}
    first["outbox"] |= {"receivedAt": now, "revision": 1}
    data.insert(site, [first, second])


@contextmanager
def held_by_a_transaction(site, tenant, *, delete):
    """Hold a ROUTED event while its deliveries end. Yield the event, and commit at the end."""
    events = site.db.outbox_events
    data.add_endpoints(site, 2, tenant=tenant, delay_ms=NEVER_MS, fan_out=True)
    [event] = data.events(1, tenant=tenant)
    events.insert_one(event)
    routed = {"_id": event["_id"], "status": "ROUTED"}
    site.beat.wait_until(lambda: events.find_one(routed), "have the event routed")
    wait_for_requests(site, "in_flight", 2)
    with site.db.client.start_session() as session, session.start_transaction():
        if delete:
            events.delete_one(routed, session=session)
        else:
            events.update_one(routed, {"$set": {"note": "seen"}}, session=session)
        site.rig.ask_receiver("release")
        yield event


def start_with_links(site):
    """Start two workers, and return the link to MongoDB of each."""
    links = [site.link() for _ in range(2)]
    relays = {site.add_worker(mongo_url=url): relay for relay, url in links}
    site.start(workers=0)
    return relays


# The measurements, each on two workers at default settings.


def beside_nobody(site, size):
    site.start()
    return Bystander(site).measure(size.seconds / 4)


def beside_a_burst(site, size):
    events = size.part(50_000)
    return _beside(site, size, lambda tenant, _: burst(site, tenant, events), events)


def beside_a_fan_out(site, size, events, endpoints):
    endpoints = size.part(endpoints)
    return _beside(
        site, size, lambda tenant, _: fan_out(site, tenant, events, endpoints), events * endpoints
    )


def beside_events_without_seq(site, size):
    return _beside(site, size, lambda tenant, over: without_seq(site, tenant, until=over))


def beside_hanging_endpoints(site, size):
    return _beside(
        site, size, lambda tenant, _: hanging_endpoints(site, tenant, 40, size.part(4000))
    )


def beside_the_highest_cap(site, size):
    return _beside(site, size, lambda tenant, _: highest_cap(site, tenant, size.part(10_000)))


def beside_its_own_tenant(site, size, noise, events, copies=1):
    events = size.part(events)
    return _beside(
        site, size, lambda tenant, _: noise(site, tenant, events), events * copies, inside=True
    )


def beside_a_transaction(site, size, *, delete, ordered):
    site.start()
    bystander = Bystander(site, ordering_key=KEY if ordered else None)
    with held_by_a_transaction(site, new_tenant("noisy"), delete=delete):
        # MongoDB ends a transaction after a minute, and the bystander may take twice its time.
        return bystander.measure(min(size.seconds, 25))


def beside_a_stuck_key(site, size):
    site.start()
    stuck_in_routing(site, new_tenant("noisy"))
    return Bystander(site, ordering_key=KEY).measure(size.seconds / 2)


def beside_a_cut_link(site, size, *, leader):
    relays, bystander, settings = start_with_links(site), Bystander(site), site.settings
    [victim] = (worker for worker in site.workers if (worker in site.pollers()) == leader)
    relays[victim].cut()
    takeover = settings.lease_time + 2 * settings.poll_interval if leader else 0
    return bystander.measure(size.seconds, takeover=takeover)


def beside_the_wrong_key(site, size):
    site.add_worker(secret_key=WRONG_KEY)
    site.start(workers=1)
    return Bystander(site, ordering_key=KEY).measure(size.seconds)


def beside_a_missing_handler(site, size):
    site.add_worker(handlers=HANDLERS)
    site.start(workers=1)
    return Bystander(site, "handled", ordering_key=KEY).measure(size.seconds)


def with_large_events(site, size):
    site.start(workers=1)
    return {"peak_mib": peak_memory(site, size.part(1000))}


def peak_memory(site, events):
    """Return the most MiB that a worker had while that many large events were delivered."""
    tenant, samples = new_tenant("noisy"), []
    with frozen(site):
        large_events(site, tenant, events)

    def delivered():
        samples.append(site.megabytes())
        return len(site.rig.ask_receiver(f"arrivals/{tenant}")) == events

    site.workers[0].wait_until(delivered, "deliver the large events", timeout=200)
    return max(samples)


@contextmanager
def frozen(site):
    """Stop the workers meanwhile, so that they find all that is stored at once."""
    for worker in site.workers:
        worker.signal(SIGSTOP)
    try:
        yield
    finally:
        for worker in site.workers:
            worker.signal(SIGCONT)


def _beside(site, size, noise, deliveries=None, *, inside=False):
    """Measure from the noise's first request until its last, or until the time is up."""
    site.start()
    noisy, over = new_tenant("noisy"), Event()
    bystander = Bystander(site, inside=noisy if inside else None)

    def all_arrived():
        arrived = site.rig.ask_receiver("count")["distinct"] - len(bystander.published)
        return deliveries is not None and arrived >= deliveries

    with ThreadPoolExecutor(1) as thread:
        making_noise = thread.submit(noise, noisy, over.is_set)
        try:
            wait_for_requests(site, "requests", 1)
            return bystander.measure(size.seconds, until=all_arrived)
        finally:
            over.set()
            making_noise.result()
