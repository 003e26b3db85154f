"""What is published, and where each event has to arrive."""

import base64
import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SECRET = "whsec_" + base64.b64encode(b"the chaos run's signing secret!!").decode()
CRASH_CODE = 86
BOOKS = "books"
CRASHER = "crasher"
BYSTANDER = "bystander"
NOISY = "noisy"
BATCHED, PULLED = "batched", "pulled"  # consumers.py adds these two, to the default tenant.
# These tenants publish now and then, and some fall into each of two, three or four partitions.
BYSTANDERS = tuple(f"calm-{number}" for number in (0, 1, 4, 10))


class Webhook(NamedTuple):
    cap: int
    delay: float  # The receiver takes this many seconds.
    refuses: bool = False  # It answers 500 to the first request for some events.


WEBHOOKS = {
    "plain": Webhook(cap=400, delay=0, refuses=True),
    "audit": Webhook(cap=50, delay=0),
    # Through this one, every worker has requests in flight whenever a fault strikes.
    "slow": Webhook(cap=50, delay=0.7),
    "narrow": Webhook(cap=3, delay=0.03),
    "ordered": Webhook(cap=50, delay=0.005, refuses=True),
    "burst": Webhook(cap=10_000, delay=0),
    "noise": Webhook(cap=10_000, delay=1.2),
    BYSTANDER: Webhook(cap=50, delay=0),
    BATCHED: Webhook(cap=2, delay=0.2, refuses=True),
    PULLED: Webhook(cap=50, delay=0.2, refuses=True),
}
# These are the endpoints of each routing key, within the event's tenant.
ROUTES = {
    "plain": ("plain",),
    "shared": ("plain", "audit"),
    "slow": ("slow",),
    "narrow": ("narrow",),
    "ordered": ("ordered",),
    "payment": (BOOKS,),
    "burst": ("burst",),
    "noise": ("noise",),
    BYSTANDER: (BYSTANDER,),
    "poison": (CRASHER,),
    BATCHED: (BATCHED,),
    PULLED: (PULLED,),
}
_MIX = {"plain": 79, "shared": 4, "slow": 5, "narrow": 2, "ordered": 8, "payment": 2}
_ORDERED_SHARE = {"payment": 0.7, BATCHED: 0.1, PULLED: 0.2}
_KEYS_PER_PRODUCER = 4


@dataclass(frozen=True, slots=True)
class Sent:
    """An event as its producer remembers it. `number` rises within an ordering key."""

    event_id: str
    routing_key: str
    digest: str
    number: int = 0
    ordering_key: str | None = None
    amount: int = 0
    tenant: str = "default"


def tenant_names(count: int) -> list[str]:
    """Name the tenants that share the steady load."""
    return ["default", *(f"shop-{number}" for number in range(1, count))]


def webhooks_by_tenant(count: int) -> Iterator[tuple[str, str]]:
    shared = [name for name in WEBHOOKS if name not in ("noise", BYSTANDER, BATCHED, PULLED)]
    yield from ((tenant, name) for tenant in tenant_names(count) for name in shared)
    yield from ((tenant, BYSTANDER) for tenant in BYSTANDERS)
    yield NOISY, "noise"


def digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:24]


def make_event(
    rng: random.Random,
    producer: str,
    number: int,
    tenants: Sequence[str],
    routing_key: str | None = None,
) -> tuple[Sent, bytes]:
    """A producer uses its own ordering keys in every tenant, so its commits give their order."""
    routing_key = routing_key or rng.choices(list(_MIX), list(_MIX.values()))[0]
    # Two tenants get all of the narrow events, which is enough to press on their caps.
    tenant = rng.choice(tenants[:2] if routing_key == "narrow" else tenants)
    event_id = f"{producer}-{number}"
    ordering_key = None
    if routing_key == "ordered" or rng.random() < _ORDERED_SHARE.get(routing_key, 0):
        ordering_key = f"{routing_key}-{producer}-{rng.randrange(_KEYS_PER_PRODUCER)}"
    amount = rng.randrange(1, 10**6) if routing_key == "payment" else 0
    filler = rng.randbytes(rng.randrange(500)).hex()
    fields = {"id": event_id, "amount": amount, "note": f"Größe 😀 {filler}"}
    body = json.dumps(fields, ensure_ascii=False).encode()
    return Sent(event_id, routing_key, digest(body), number, ordering_key, amount, tenant), body
