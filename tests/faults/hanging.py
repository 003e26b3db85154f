"""For OUTBOX_HANDLERS: a transactional handler whose first attempt never ends."""

import os
import time

from pymongo import MongoClient

from outbox import handler


@handler("books", keys="#", transactional=True)
def book(event, session):
    db = session.client.get_default_database()
    db.accounts.update_one({"_id": "main"}, {"$inc": {"balance": 1}}, session=session)
    if event.attempt == 1:
        with MongoClient(os.environ["OUTBOX_MONGO_URL"]) as outside_the_transaction:
            outside_the_transaction[db.name].marks.insert_one({})
        time.sleep(600)
