import signal
from datetime import UTC, datetime
from pathlib import Path

import requests
from celery import Celery

from outbox.leader import MongoLeases
from outbox.local.ports import free_port, is_listening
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


def test_of_two_fastapi_replicas_one_leads_after_a_pause_and_after_a_kill(spawn, db, mongo_url):
    def get(port, path):
        return requests.get(f"http://127.0.0.1:{port}{path}", timeout=60)

    def leads(port):
        return get(port, "/health").json()["leader"]

    def expires_a_cart():
        db.carts.insert_one({"expiresAt": datetime(2020, 1, 1, tzinfo=UTC)})
        return wait_for(lambda: db.carts.count_documents({}) == 0)

    env = {"OUTBOX_MONGO_URL": mongo_url, "LEASE_TIME": "3s"}
    command = ["-m", "uvicorn", "fastapi_leader:app", "--host", "127.0.0.1", "--port"]
    ports = free_port(), free_port()
    replicas = {port: spawn(*command, port, env=env, cwd=EXAMPLES) for port in ports}
    wait_for(lambda: all(map(is_listening, ports)))
    [first] = wait_for(lambda: [port for port in ports if leads(port)][:1])
    [second] = set(ports) - {first}

    replicas[first].send_signal(signal.SIGSTOP)
    wait_for(lambda: leads(second))
    assert expires_a_cart()
    replicas[first].send_signal(signal.SIGCONT)
    assert not leads(first)
    assert 'outbox_leader_leading{name="expire-carts"} 0.0' in get(first, "/metrics").text
    assert 'outbox_leader_leading{name="expire-carts"} 1.0' in get(second, "/metrics").text

    replicas[second].kill()
    wait_for(lambda: leads(first))
    assert expires_a_cart()
    replicas[first].terminate()
    replicas[first].wait(60)
    assert db.outbox_leases.find_one()["slots"]["0"]["released"]
