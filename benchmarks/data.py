"""The events and endpoints that the scenarios use."""

import json
import random
import uuid

from bson import Timestamp

from benchmarks.rig import SECRET
from outbox.endpoints.targets import webhook_target
from outbox.security import SecretBox
from outbox.store.catalog.endpoints import new_endpoint_id

PAYLOAD_BYTES = 1024
_TEXT = random.Random(0).randbytes(1 << 20).hex()


def events(count, keys):
    """Events of 1 KB that take the routing keys in turn. Ids and bodies are all different."""
    length = PAYLOAD_BYTES - len(json.dumps({"data": ""}))
    for number in range(count):
        start = random.randrange(len(_TEXT) - length)
        yield {
            "eventId": uuid.uuid4().hex,
            "routingKey": f"order.{number % keys}",
            "payload": f'{{"data": "{_TEXT[start : start + length]}"}}',
            "status": "PENDING",
            "seq": Timestamp(0, 0),
        }


def add_endpoints(database, count, *, delay_ms=0, fan_out=False, max_concurrency=50):
    """Each is bound to its own key, or all to every key. In bulk, since there may be 10,000."""
    settings, store = database.settings, database.store
    store.prepare()
    box = SecretBox.from_settings(settings)
    endpoints, bindings = [], []
    for number in range(count):
        url = f"{database.rig.receiver_url}/{delay_ms}/{number}"
        target = webhook_target(url, secret=SECRET, allow_networks=settings.allow_networks)
        endpoint_id = new_endpoint_id()
        endpoints.append(
            {
                "_id": endpoint_id,
                "tenant": "default",
                "name": f"endpoint-{number}",
                "kind": "webhook",
                "target": target.shown,
                "sealed": box.seal(endpoint_id, target.secret),
                "maxConcurrency": max_concurrency,
                "state": "active",
                "revision": 1,
                "createdAt": store.clock.now(),
            }
        )
        key = "order.*" if fan_out else f"order.{number}"
        bindings.append(
            {"tenant": "default", "source": "events", "key": key, "endpoint": endpoint_id}
        )
    store.collections.endpoints.insert_many(endpoints)
    store.collections.bindings.insert_many(bindings)
    store.routes.changed("default")
    return [endpoint["_id"] for endpoint in endpoints]
