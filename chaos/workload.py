"""What is published, and where each event has to arrive."""

import base64
import hashlib
import json
import random
from dataclasses import dataclass
from typing import NamedTuple

SECRET = "whsec_" + base64.b64encode(b"the chaos run's signing secret!!").decode()
CRASH_CODE = 86
BOOKS = "books"
CRASHER = "crasher"


class Webhook(NamedTuple):
    cap: int
    delay: float  # how long the receiver takes, in seconds
    refuses: bool = False  # it answers 500 to the first request for some events


WEBHOOKS = {
    "plain": Webhook(cap=400, delay=0, refuses=True),
    "audit": Webhook(cap=50, delay=0),
    # So that every worker has requests in flight whenever a fault strikes.
    "slow": Webhook(cap=50, delay=0.7),
    "narrow": Webhook(cap=3, delay=0.03),
    "ordered": Webhook(cap=50, delay=0.005, refuses=True),
    "burst": Webhook(cap=10_000, delay=0),
}
# The endpoints of each routing key.
ROUTES = {
    "plain": ("plain",),
    "shared": ("plain", "audit"),
    "slow": ("slow",),
    "narrow": ("narrow",),
    "ordered": ("ordered",),
    "payment": (BOOKS,),
    "burst": ("burst",),
    "poison": (CRASHER,),
}
_MIX = {"plain": 73, "shared": 5, "slow": 6, "narrow": 3, "ordered": 8, "payment": 5}
_KEYS_PER_PRODUCER = 12


@dataclass(frozen=True, slots=True)
class Sent:
    """An event as its producer remembers it. `number` rises within an ordering key."""

    event_id: str
    routing_key: str
    digest: str
    number: int = 0
    ordering_key: str | None = None
    amount: int = 0


def digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:24]


def make_event(
    rng: random.Random, producer: str, number: int, routing_key: str | None = None
) -> tuple[Sent, bytes]:
    """Each producer has its own ordering keys, so its commits give their order."""
    routing_key = routing_key or rng.choices(list(_MIX), list(_MIX.values()))[0]
    event_id = f"{producer}-{number}"
    ordering_key = None
    if routing_key == "ordered" or (routing_key == "payment" and rng.random() < 0.7):
        ordering_key = f"{routing_key}-{producer}-{rng.randrange(_KEYS_PER_PRODUCER)}"
    amount = rng.randrange(1, 10**6) if routing_key == "payment" else 0
    filler = rng.randbytes(rng.randrange(500)).hex()
    fields = {"id": event_id, "amount": amount, "note": f"Größe 😀 {filler}"}
    body = json.dumps(fields, ensure_ascii=False).encode()
    return Sent(event_id, routing_key, digest(body), number, ordering_key, amount), body
