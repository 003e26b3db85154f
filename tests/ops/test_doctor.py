"""Doctor and /healthz, on real processes that are started and stopped in turn."""

import json
import signal
from contextlib import closing

import pytest
import redis
from celery import Celery
from pymongo import MongoClient

from outbox import Outbox
from outbox.celery.transport.publisher import KombuPublisher
from outbox.local.ports import free_port
from outbox.local.servers import Redis
from outbox.ops.doctor.database import check_server
from outbox.ops.health import check_health
from outbox.settings import Settings
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, Server

ORDER = ["mongodb", "schema", "broker", "lease", "workers", "beat", "poll", "recovery"]


@pytest.fixture
def doctor(outbox):
    def run(**env):
        result = outbox("doctor", "--json", code=None, env=env)
        findings = json.loads(result.stdout)["findings"]
        assert all(one["fix"] for one in findings if one["level"] in ("warning", "problem"))
        assert result.exit_code == bool(problems(findings))
        return findings

    return run


def problems(findings):
    return {one["cause"] for one in findings if one["level"] == "problem"}


def about(findings, cause):
    [found] = (one for one in findings if one["cause"] == cause)
    return f"{found['message']} {found['fix']}"


def test_it_follows_a_deployment_as_its_processes_come_and_go(
    doctor, outbox, outbox_env, stack, settings, redis_server
):
    outbox_env["OUTBOX_LEASE_TIME"] = stack.env["OUTBOX_LEASE_TIME"] = "2"
    server = Server(settings.changed(lease_time=2, api_token=ADMIN_TOKEN))
    client = server.client(None)

    def expect(*causes, **env):
        seen = []

        def matches():
            seen[:] = doctor(**env)
            return problems(seen) == set(causes)

        wait_for(matches, 90, lambda: f"{causes} in {seen}", interval=0.3)
        return seen

    def expect_health(status, **checks):
        def matches():
            answer = client.get("/healthz")
            return (
                answer.status_code == status and checks.items() <= answer.json()["checks"].items()
            )

        wait_for(matches, interval=0.3)

    try:
        outbox("init")
        assert problems(doctor()) == {"no_worker", "no_beat"}

        beat = stack.beat()
        assert "celery -A outbox worker" in about(expect("no_worker"), "no_worker")
        expect_health(503, mongodb=True, broker=True, poll=False)

        worker = stack.worker()
        findings = expect()
        assert [one["check"] for one in findings][: len(ORDER)] == ORDER
        assert "default:outbox:poll" in findings[ORDER.index("lease")]["message"]
        expect_health(200)

        theirs = outbox_env["OUTBOX_BROKER_URL"]
        other = f"{redis_server.url}/{(int(theirs.rpartition('/')[2]) + 100) % 256}"
        assert theirs in about(expect("wrong_broker", OUTBOX_BROKER_URL=other), "wrong_broker")
        expect("broker_unreachable", OUTBOX_BROKER_URL=f"redis://127.0.0.1:{free_port()}/0")

        beat.kill()
        assert "celery -A outbox beat" in about(expect("no_beat"), "no_beat")
        expect_health(503, beat=False)

        worker.signal(signal.SIGTERM)
        expect("no_worker", "no_beat")
    finally:
        server.stop()


def test_a_standalone_mongod(doctor, outbox, outbox_env, standalone_mongo_server, tmp_path):
    outbox_env["OUTBOX_MONGO_URL"] = f"{standalone_mongo_server.url}/doctor"
    assert "--replSet" in about(doctor(), "standalone_mongodb")
    (tmp_path / "a.toml").write_text("[exchanges.a]")
    assert "standalone" in outbox("apply", tmp_path / "a.toml", code=2).stderr
    with MongoClient(standalone_mongo_server.url) as client:
        assert "doctor" not in client.list_database_names()


def test_a_missing_index_is_named_and_init_mends_it(doctor, outbox, store, seed, db):
    seed.deliveries("e", "ready")
    db.outbox_deliveries.drop_index("waiting")
    assert "waiting on outbox_deliveries" in about(doctor(), "missing_index")
    assert "outbox init" in outbox("status", code=2).stderr
    assert outbox.json("init")["indexesCreated"] == 1
    assert "missing_index" not in problems(doctor())


def test_the_stored_format(doctor, db):
    assert "outbox init" in about(doctor(), "not_initialised")
    assert db.list_collection_names() == []
    db.outbox_meta.insert_one({"_id": "format", "version": 99})
    assert problems(doctor()) == {"newer_format"}


def test_without_mongodb_it_still_checks_the_broker_and_shows_no_password(doctor):
    url = f"mongodb://me:hunter2@127.0.0.1:{free_port()}/x"
    findings = doctor(OUTBOX_MONGO_URL=url, OUTBOX_MONGO_TIMEOUT="0.1")
    assert problems(findings) == {"mongodb_unreachable"}
    assert [one["level"] for one in findings[:4]] == ["problem", "skipped", "ok", "skipped"]
    assert "hunter2" not in str(findings)


def test_two_environments_on_one_set_of_collections(doctor, heartbeat):
    heartbeat("staging")
    assert "workers of staging are alive" in about(doctor(), "no_worker")
    heartbeat()
    assert "staging" in about(doctor(), "shared_collections")


@pytest.mark.parametrize(("host", "level"), [("localhost", "ok"), ("redis", "warning")])
def test_another_name_for_the_broker_is_no_problem(doctor, heartbeat, redis_url, host, level):
    heartbeat(broker=redis_url.replace("127.0.0.1", host))
    assert doctor()[ORDER.index("broker")]["level"] == level


def test_workers_that_leave_the_ticks_in_the_broker(doctor, heartbeat, settings, db):
    heartbeat()
    assert problems(doctor()) == {"no_leader"}
    db.outbox_pulses.drop()
    with closing(KombuPublisher(settings)) as publisher:
        publisher.tick()
    assert problems(doctor()) == {"ticks_not_taken"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [(["--maxmemory", "1"], "maxmemory"), (["--cluster-enabled", "yes"], "cluster mode")],
)
def test_a_broker_that_refuses_is_blamed_and_beat_is_not(
    doctor, heartbeat, store, settings, db, tmp_path, args, cause
):
    with Redis(tmp_path, args=[*args, "--cluster-port", str(free_port())]) as broker:
        url = f"{broker.url}/0"
        heartbeat(broker=url)
        db.outbox_pulses.drop()
        findings = doctor(OUTBOX_BROKER_URL=url)
        assert not check_health(store, settings.changed(broker_url=url)).broker
    assert problems(findings) == {"broker_refuses"}
    assert cause in about(findings, "broker_refuses")
    assert url in about(findings, "broker_refuses")
    assert findings[ORDER.index("beat")]["level"] == "skipped"


def test_a_redis_that_is_too_old(doctor, heartbeat, monkeypatch):
    monkeypatch.setattr(redis.Redis, "info", lambda self: {"redis_version": "6.0.16"})
    heartbeat()
    assert "6.2 or newer" in about(doctor(), "broker_refuses")


def test_one_broker_of_a_failover_list_is_down(doctor, heartbeat, redis_url):
    down = f"127.0.0.1:{free_port()}"
    heartbeat()
    findings = doctor(OUTBOX_BROKER_URL=f"redis://:hunter2@{down}/0;{redis_url}")
    assert down in about(findings, "broker_partly_down")
    assert problems(findings) == {"no_leader"}
    assert "hunter2" not in str(findings)
    with redis.Redis.from_url(redis_url) as client:
        assert client.keys("*check*") == []


def test_enqueued_tasks_need_a_worker_that_has_them_and_their_queue(doctor, heartbeat, db, drain):
    with Celery(set_as_current=False) as app:
        Outbox(db).enqueue(app.signature("shop.bill", queue="slow"))
    drain()
    for tasks, queues in (({"other"}, {"slow"}), ({"shop.bill"}, {"celery"})):
        heartbeat(), heartbeat(name="app", tasks=frozenset(tasks), queues=frozenset(queues))
        assert "shop.bill (1)" in about(doctor(), "tasks_without_app")
    heartbeat(name="app", tasks=frozenset({"shop.bill"}), queues=frozenset({"slow"}))
    assert problems(doctor()) == {"no_leader"}


def test_a_wrong_password_is_no_outage(doctor, mongo_url):
    findings = doctor(OUTBOX_MONGO_URL=mongo_url.replace("://", "://me:wrong@"))
    assert problems(findings) == {"mongodb_refuses"}


@pytest.mark.parametrize(
    ("hello", "cause"),
    [
        ({"maxWireVersion": 13}, "old_mongodb"),
        ({"setName": "rs", "hosts": ["a", "b"], "arbiters": ["c"]}, "arbiter"),
        ({"msg": "isdbgrid"}, None),
    ],
)
def test_other_kinds_of_server(hello, cause):
    assert check_server({"maxWireVersion": 25} | hello, Settings()).cause == cause


def test_a_handler_that_no_worker_has(doctor, heartbeat, seed):
    seed.endpoint("ledger", kind="handler")
    seed.endpoint("mailer", kind="handler")
    heartbeat(handlers=["default:mailer"])
    assert "the handler ledger, so" in about(doctor(), "handler_without_worker")


def test_a_changed_secret_key_until_it_is_resealed(doctor, outbox, outbox_env, receiver):
    secret = outbox.json("endpoint", "add", "shop", receiver.url(), "--key", "#")["secret"]
    old, outbox_env["OUTBOX_SECRET_KEY"] = outbox_env["OUTBOX_SECRET_KEY"], "n" * 32
    assert "shop" in about(doctor(), "sealed_under_another_key")
    assert "reseal" in about(doctor(OUTBOX_OLD_SECRET_KEYS=old), "sealed_under_old_key")
    resealed = outbox.json("endpoint", "reseal", env={"OUTBOX_OLD_SECRET_KEYS": old})
    assert resealed == {"resealed": 1}
    assert [one["level"] for one in doctor() if one["check"] == "endpoints"] == ["ok"]
    assert outbox("endpoint", "secret", "shop").stdout == secret + "\n"


def test_settings_that_contradict_each_other(doctor):
    refused = doctor(OUTBOX_CLAIM_TIMEOUT="5", OUTBOX_REQUEST_TIMEOUT="10")
    assert "OUTBOX_CLAIM_TIMEOUT (5s)" in about(refused, "invalid_settings")
    assert doctor(OUTBOX_LEASE_TIME="30", OUTBOX_API_TOKEN="t" * 32)[-1]["level"] == "ok"
    assert "guess" in about(doctor(OUTBOX_API_TOKEN="short"), "weak_token")
    doubtful = doctor(OUTBOX_LEASE_TIME="30", OUTBOX_SHUTDOWN_TIMEOUT="1")
    assert "raise OUTBOX_SHUTDOWN_TIMEOUT" in about(doubtful, "contradiction")


def test_a_stuck_key_is_named_however_many_others_have_events_waiting(doctor, outbox, seed, db):
    endpoint = seed.endpoint("a")
    lines = [f"{endpoint}:default:key-{number:04}" for number in range(5001)]
    row = {"endpoint": endpoint, "tenant": "default", "status": "PENDING"}
    db.outbox_deliveries.insert_many(row | {"_id": line, "waitingIn": line} for line in lines)
    db.outbox_deliveries.insert_many(
        row | {"_id": f"head-{line}", "headOf": line, "status": "FAILED"}
        for line in (lines[0], lines[-1])
    )
    for said in (about(doctor(), "key_blocked"), outbox("status").stdout):
        assert "'key-0000' at a, 'key-5000' at a" in said
