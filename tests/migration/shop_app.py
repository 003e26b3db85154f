"""The Celery app of the sample database of 0.2."""

import os

from celery import Celery

from outbox.celery import install
from tests.migration.shop_handlers import note

broker = os.environ["OUTBOX_BROKER_URL"]
app = Celery("shop", broker=broker, backend=broker)
install(app)


@app.task(name="shop.run")
def run(*args, label):
    note("task", label)
    return label
