"""The two example projects, each on its own worker, with no setting of the outbox's for them."""

import shutil

import pytest
import requests

from outbox.local.ports import free_port, is_listening
from tests.support.stack import READY, ROOT
from tests.support.waiting import wait_for

WORKER = ("worker", "--concurrency", "1", "--max-tasks-per-child", "1")
PAYMENTS = [1990, 10, 300, 7]


@pytest.fixture
def example(stack):
    def copy(name):
        shutil.copytree(ROOT / "examples" / name, stack.folder, dirs_exist_ok=True)
        stack.env["MONGO_URL"] = stack.env.pop("OUTBOX_MONGO_URL")
        stack.env["REDIS_URL"] = stack.env.pop("OUTBOX_BROKER_URL")

    return copy


def wait_for_a_retry(db, accounts):
    wait_for(lambda: db.outbox_deliveries.find_one({"failures": {"$gte": 1}}))
    assert accounts.count_documents({}) == 0


def assert_exact(db, orders, accounts, worker):
    committed = 1 + len(PAYMENTS)
    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == 2 * committed)
    wait_for(lambda: orders.count_documents({"receipt_sent": True}) == committed)
    assert worker.stop() == 0
    assert orders.count_documents({}) == committed
    assert db.outbox_events.count_documents({}) == 2 * committed
    assert list(accounts.find()) == [{"_id": "ada", "cents": sum(PAYMENTS) - 500}]


def test_the_django_shop(db, stack, example):
    example("django_shop")
    worker = stack.run("celery", "-A", "shop", *WORKER)
    worker.wait_for_log(READY)  # MongoDB aborts a transaction that races to make a collection.
    assert stack.run("python", "manage.py", "pay", "ada", -500).wait() == 0
    wait_for_a_retry(db, db.shop_account)
    paying = stack.run("python", "manage.py", "pay", "ada", *PAYMENTS, 2_000_000)
    assert paying.wait() == 1
    assert "over the limit" in paying.log
    assert_exact(db, db.shop_order, db.shop_account, worker)


def test_the_fastapi_and_beanie_shop(db, stack, example):
    example("fastapi_shop")
    worker = stack.run("celery", "-A", "tasks", *WORKER)
    port = free_port()
    api = stack.run("uvicorn", "api:app", "--host", "127.0.0.1", "--port", port)
    api.wait_until(lambda: is_listening(port), "listen")
    worker.wait_for_log(READY)
    http = requests.Session()
    http.trust_env = False

    def pay(cents):
        payment = {"customer": "ada", "cents": cents}
        return http.post(f"http://127.0.0.1:{port}/orders", json=payment).status_code

    assert pay(-500) == 201
    wait_for_a_retry(db, db.Account)
    assert [pay(cents) for cents in (2_000_000, *PAYMENTS)] == [402, 201, 201, 201, 201]
    assert_exact(db, db.Order, db.Account, worker)
