"""A user's own Celery app. Its task writes down what it was given."""

import json
import os
from pathlib import Path

from celery import Celery

app = Celery("shop", broker=os.environ["SHOP_BROKER"])
app.conf.worker_enable_remote_control = False


@app.task(name="shop.book", bind=True)
def book(self, event):
    with Path(os.environ["SHOP_LEDGER"]).open("a") as ledger:
        print(json.dumps({"task_id": self.request.id, **event}), file=ledger)
