"""The plain build that every ratio is measured against: what one would write in an afternoon.

Beat polls each second and drains all that is pending, with one claim and one task for each event.
Four prefork processes POST with `requests`, and write once to start and once to finish.
"""

import functools
import os
import uuid
from datetime import UTC, datetime

import requests
from bson import ObjectId
from celery import Celery
from pymongo import MongoClient
from standardwebhooks import Webhook

app = Celery("baseline", broker=os.environ["OUTBOX_BROKER_URL"])
app.conf.update(
    worker_concurrency=4,
    worker_send_task_events=True,
    task_ignore_result=True,
    beat_scheduler="celery.beat:Scheduler",
    beat_schedule={"poll": {"task": "poll", "schedule": 1.0}},
)


@functools.cache
def events():
    return MongoClient(os.environ["OUTBOX_MONGO_URL"], w="majority").get_database().outbox_events


@functools.cache
def http():
    return requests.Session()


@app.task(name="poll")
def poll():
    while True:
        token = uuid.uuid4().hex
        claim = {"$set": {"status": "CLAIMED", "token": token}}
        event = events().find_one_and_update({"status": "PENDING"}, claim, {"_id": 1})
        if event is None:
            return
        deliver.apply_async([str(event["_id"]), token], add_to_parent=False)


@app.task(name="deliver")
def deliver(document_id, token):
    mine = {"_id": ObjectId(document_id), "token": token}
    now = datetime.now(UTC)
    event = events().find_one_and_update(mine | {"startedAt": None}, {"$set": {"startedAt": now}})
    if event is None:
        return
    signature = Webhook(os.environ["BENCH_SECRET"]).sign(event["eventId"], now, event["payload"])
    headers = {
        "content-type": "application/json",
        "webhook-id": event["eventId"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": signature,
    }
    url = f"{os.environ['BENCH_RECEIVER']}/0/default/{event['routingKey']}"
    http().post(url, event["payload"].encode(), headers=headers, timeout=15).raise_for_status()
    events().update_one(mine, {"$set": {"status": "DONE"}})
