import os

from bson import ObjectId
from celery import Celery
from models import MONGO_URL, Account, connect
from pymongo import MongoClient

from outbox import Retry, handler
from outbox.celery import install

app = Celery("shop", broker=os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0"))
install(app, mongo_url=MONGO_URL)


@app.task
def send_receipt(order_id):
    """An ordinary task. It may run twice, so its effect is safe to repeat."""
    with MongoClient(MONGO_URL) as client:
        orders = client.get_default_database()["Order"]
        orders.update_one({"_id": ObjectId(order_id)}, {"$set": {"receipt_sent": True}})


@handler("ledger", keys=["order.paid"], transactional=True, client=connect)
async def book(event, session):
    order = event.json()
    account = await Account.get(order["customer"]) or Account(id=order["customer"])
    account.cents += order["cents"]
    await account.save()
    if account.cents < 0:  # raising rolls the save back, so the retry does not book twice
        raise Retry("the refund is ahead of its payment", after="1s")
