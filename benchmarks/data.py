"""The events and endpoints that the scenarios use."""

import json
import random
import uuid

from bson import Timestamp

from chaos.stored import NewWebhook, add_webhooks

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
    """Bind each endpoint to a key of its own, or with `fan_out` all of them to every key."""
    url = f"{database.rig.receiver_url}/{delay_ms}"
    keys = ["order.*" if fan_out else f"order.{number}" for number in range(count)]
    webhooks = (
        NewWebhook("default", f"endpoint-{number}", f"{url}/{number}", [key], max_concurrency)
        for number, key in enumerate(keys)
    )
    return add_webhooks(database.db, webhooks)
