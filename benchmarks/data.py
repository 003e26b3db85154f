"""The events and endpoints that the scenarios use."""

import itertools
import random
import uuid

from bson import Timestamp

from chaos.stored import NewWebhook, add_webhooks

_TEXT = random.Random(0).randbytes(1 << 20).hex()
_BYTES_PER_INSERT = 512 * 1024


def events(count, keys=1, *, size=1024, **fields):
    """Yield events that take the routing keys in turn. Ids and bodies are all different."""
    length = size - len('{"total": 1990, "data": ""}')
    for number in range(count):
        start = random.randrange(len(_TEXT) - length)
        yield {
            "eventId": uuid.uuid4().hex,
            "routingKey": f"order.{number % keys}",
            "payload": f'{{"total": 1990, "data": "{_TEXT[start : start + length]}"}}',
            "status": "PENDING",
            "seq": Timestamp(0, 0),
        } | fields


def insert(site, documents):
    """Insert the events 500 at a time, or fewer if they are larger than 1 KB."""
    documents = iter(documents)
    for first in documents:
        more = min(499, _BYTES_PER_INSERT // len(first["payload"]))
        site.db.outbox_events.insert_many([first, *itertools.islice(documents, more)])


def add_endpoints(site, count, *, tenant="default", delay_ms=0, fan_out=False, cap=50):
    """Bind each endpoint to a key of its own, or with `fan_out` all of them to every key."""
    url = f"{site.rig.receiver_url}/{delay_ms}/{tenant}"
    keys = ["order.*" if fan_out else f"order.{number}" for number in range(count)]
    webhooks = (
        NewWebhook(tenant, f"endpoint-{number}", f"{url}/{number}", [key], cap)
        for number, key in enumerate(keys)
    )
    return add_webhooks(site.db, webhooks)


def add_endpoints_with(admin, site, count, *, delay_ms=0, **options):
    """Add the same endpoints through `Admin`, which checks and stores further options."""
    for number in range(count):
        url = f"{site.rig.receiver_url}/{delay_ms}/{admin.tenant}/{number}"
        admin.endpoints.add(f"endpoint-{number}", url, keys=f"order.{number}", **options)
