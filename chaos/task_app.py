"""An application whose tasks note each run in a file, which no fault can reach."""

import json
import os
import time
from functools import cache
from typing import Any

from celery import Celery
from pymongo import MongoClient

from outbox.celery import install, transaction

app = Celery("shop", broker=os.environ["OUTBOX_BROKER_URL"], backend=os.environ["OUTBOX_MONGO_URL"])
app.conf.update(broker_channel_error_retry=True, broker_connection_max_retries=None)
install(app)


@cache
def _client(pid: int) -> MongoClient[Any]:
    return MongoClient(os.environ["OUTBOX_MONGO_URL"])


def step(given: object, name: str) -> str:
    with open(os.environ["CHAOS_RUNS"], "a") as runs:
        runs.write(json.dumps([name, given, time.time(), os.getpid(), os.getppid()]) + "\n")
    time.sleep(0.1)
    return name


def charge(amount: int) -> int:
    """This is not idempotent, on purpose: a second commit would show in the balance."""
    client = _client(os.getpid())
    with transaction(client) as session:
        change = {"$inc": {"cents": amount}}
        client.get_default_database().wallets.update_one({}, change, session=session)
    time.sleep(0.05)
    return amount


app.task(step, name="step")
app.task(charge, name="charge")
