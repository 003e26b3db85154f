"""Writes endpoints in the stored format of version 1, which every build opens.

This is quick for thousands of endpoints, and leaves the indexes to the build that is under test.
"""

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from bson import ObjectId
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pymongo.database import Database

from chaos.workload import SECRET

SECRET_KEY = "a key for fault runs and benchmarks, and for nothing else"
WRONG_KEY = "the key of some other deployment altogether"


class NewWebhook(NamedTuple):
    tenant: str
    name: str
    url: str
    keys: Sequence[str]
    cap: int = 50


def add_webhooks(db: Database[Any], webhooks: Iterable[NewWebhook]) -> list[str]:
    """Store the webhooks with their bindings, and return their ids."""
    by_id = {os.urandom(12).hex(): webhook for webhook in webhooks}
    db.outbox_endpoints.insert_many(_endpoint(*item) for item in by_id.items())
    db.outbox_bindings.insert_many(
        {"tenant": webhook.tenant, "source": "events", "key": key, "endpoint": endpoint_id}
        for endpoint_id, webhook in by_id.items()
        for key in webhook.keys
    )
    for tenant in {webhook.tenant for webhook in by_id.values()}:
        version = {"$set": {"version": ObjectId()}}
        db.outbox_meta.update_one({"_id": f"routing:{tenant}"}, version, upsert=True)
    return list(by_id)


def time_prefix(time: datetime) -> str:
    """Return the digits with which tokens and delivery ids of that time begin."""
    return f"{round(time.timestamp() * 1000):012x}"


def _endpoint(endpoint_id: str, webhook: NewWebhook) -> dict[str, Any]:
    request = {"url": webhook.url, "method": "POST", "headers": {}}
    return {
        "_id": endpoint_id,
        "tenant": webhook.tenant,
        "name": webhook.name,
        "kind": "webhook",
        "target": request | {"signing": "hmac"},
        "sealed": _seal(endpoint_id, request | {"keys": [{"key": SECRET}]}),
        "maxConcurrency": webhook.cap,
        "state": "active",
        "revision": 1,
        "createdAt": datetime.now(UTC),
    }


def _seal(endpoint_id: str, secrets: dict[str, Any]) -> bytes:
    cipher, header = _cipher()
    nonce, bound_to = os.urandom(12), header + endpoint_id.encode()
    return header + nonce + cipher.encrypt(nonce, json.dumps(secrets).encode(), bound_to)


@functools.cache
def _cipher() -> tuple[AESGCM, bytes]:
    salt = b"celery-mongo-outbox sealed 1"
    derived = hashlib.scrypt(SECRET_KEY.encode(), salt=salt, n=16384, r=8, p=1, dklen=40)
    return AESGCM(derived[:32]), b"\x01" + derived[32:]
