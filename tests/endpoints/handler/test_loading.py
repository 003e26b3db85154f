"""A handler runs wherever the worker's own imports declare it, as a task does."""

import pytest

from tests.support.waiting import wait_for

APP = """
import os
from celery import Celery
from outbox.celery import install

app = Celery("shop", broker=os.environ["OUTBOX_BROKER_URL"])
install(app)
"""
MAIN = """
import os
from shop import app
from outbox import handler

@handler("ledger", keys="paid", transactional=True)
def book(event, session):
    if event.attempt == 1 and {crashes}:
        os._exit(1)  # The next call is made in a child process, which must load this too.
    session.client.get_default_database().ledger.insert_one({{}}, session=session)

if __name__ == "__main__":
    app.worker_main(["worker", "--pool=solo"])
"""
AS_MODULE = ("celery", "-A", "main", "worker", "--pool=solo")


@pytest.mark.parametrize(
    ("command", "crashes"),
    [
        (AS_MODULE, False),
        pytest.param(AS_MODULE, True, marks=pytest.mark.compat),
        pytest.param(("python", "main.py"), True, marks=pytest.mark.compat),
    ],
)
def test_a_handler_in_the_module_that_starts_the_worker(db, outbox, stack, command, crashes):
    (stack.folder / "shop.py").write_text(APP)
    (stack.folder / "main.py").write_text(MAIN.format(crashes=crashes))
    outbox.publish("paid")
    stack.run(*command, OUTBOX_CLAIM_TIMEOUT=6, OUTBOX_REQUEST_TIMEOUT=5)
    wait_for(db.ledger.find_one, timeout=90)
