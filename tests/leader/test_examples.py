import signal
from pathlib import Path

from celery import Celery

from outbox.leader import MongoLeases
from tests.support.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_nightly_job_runs_once_for_three_ticks(spawn, db, mongo_url, redis_url):
    db.orders.insert_many([{"cents": 150}, {"cents": 250}])
    command = "-m celery -A nightly_job worker -l INFO -c 2 --without-mingle --without-gossip"
    env = {"OUTBOX_MONGO_URL": mongo_url, "OUTBOX_BROKER_URL": redis_url}
    worker = spawn(*command.split(), env=env, cwd=EXAMPLES)
    with Celery(broker=redis_url, set_as_current=False) as beat:
        for _ in range(3):
            beat.send_task("report_sales")
    log = worker.output.read_text
    wait_for(lambda: log().count("succeeded in") == 3, message=log)
    assert [report["cents"] for report in db.reports.find()] == [400]


def test_the_migration_gate_migrates_once_and_lets_all_through(spawn, db, mongo_url):
    db.orders.insert_one({"customer": 1})
    env = {"OUTBOX_MONGO_URL": mongo_url}
    nodes = [spawn(EXAMPLES / "migration_gate.py", env=env) for _ in range(3)]
    assert [node.wait() for node in nodes] == [0, 0, 0]
    said = sorted(line for node in nodes for line in node.output.read_text().splitlines())
    assert said == ["applied add_currency", "applied index_customers", *["ready to serve"] * 3]
    assert db.orders.find_one()["currency"] == "EUR"


def test_a_standby_takes_the_partition_of_a_worker_that_stops(spawn, db, mongo_url):
    def settled(balance):
        return db.accounts.count_documents({"balance": balance, "pending": 0}) == 9

    db.accounts.insert_many({"_id": n, "balance": 0, "pending": 5} for n in range(9))
    env = {"OUTBOX_MONGO_URL": mongo_url}
    workers = [spawn(EXAMPLES / "partitioned_worker.py", env=env) for _ in range(4)]
    wait_for(lambda: settled(5))
    said = {worker.output.read_text(): worker for worker in workers}
    assert sorted(said) == ["", *(f"working on partition {n}\n" for n in range(3))]

    leaving = said["working on partition 1\n"]
    leaving.send_signal(signal.SIGINT)
    assert leaving.wait(60) == 0
    assert not any(h.node.endswith(f":{leaving.pid}") for h in MongoLeases(db).snapshot())
    db.accounts.update_many({}, {"$set": {"pending": 2}})
    wait_for(lambda: settled(7))
    assert said[""].output.read_text() == "working on partition 1\n"
