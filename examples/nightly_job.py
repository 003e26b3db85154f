"""A Celery task that runs once a night, however many nodes run a beat.

export OUTBOX_MONGO_URL=mongodb://127.0.0.1:27017/shop OUTBOX_BROKER_URL=redis://127.0.0.1:6379
cd examples && celery -A nightly_job worker --beat
"""

import os
from datetime import UTC, datetime

from celery import Celery
from celery.schedules import crontab
from pymongo import MongoClient

from outbox.leader import Election, MongoLeases, current_lease

app = Celery("nightly_job", broker=os.environ["OUTBOX_BROKER_URL"])
app.conf.beat_schedule = {"report": {"task": "report_sales", "schedule": crontab(0, 2)}}

# The worker forks after this import, so each child must connect for itself.
db = MongoClient(os.environ["OUTBOX_MONGO_URL"], connect=False).get_default_database("shop")

# The job may be over before the last beat's message arrives. The minimum hold turns that one away.
nightly = Election(MongoLeases(db), "sales-report", environment="prod", min_hold="1h")


@app.task(name="report_sales")
@nightly.guard
def report_sales() -> int:
    total = 0
    for order in db.orders.find():
        current_lease().check()
        total += order["cents"]
    db.reports.insert_one({"cents": total, "at": datetime.now(UTC)})
    return total
