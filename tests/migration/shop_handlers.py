"""The handlers of the sample databases. The old release runs them first, and then this one."""

import os

from pymongo import MongoClient

from outbox import Reject, handler


def note(name, value):
    with MongoClient(os.environ["OUTBOX_MONGO_URL"]) as client:
        client.get_default_database().effects.insert_one({"by": name, "value": value})


@handler("mailer", keys="mailer")
def mail(event):
    if "RECORDING" in os.environ and event.event_id != "mailer-done":
        raise Reject("no address") if event.event_id == "mailer-rejected" else OSError("down")
    note("mailer", event.json()["id"])


@handler("ledger", keys="ledger", tenant="*", transactional=True)
def book(event, session):
    if "RECORDING" in os.environ:
        raise OSError("down")
    effects = session.client.get_default_database().effects
    effects.insert_one({"by": "ledger", "value": event.json()["id"]}, session=session)
