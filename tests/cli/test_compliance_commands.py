"""The commands for event types, the audit log, tenants, erasure and export."""

import json
import stat

import pytest
from pymongo.errors import AutoReconnect

from outbox import Admin
from outbox.manage.tenants import Tenants
from outbox.testing import drain

SCHEMA = {"type": "object", "required": ["größe"]}


@pytest.fixture
def delivered(outbox, db, settings, receiver):
    """Two tenants, each with an endpoint that has received an event of its own."""
    receiver.respond = lambda request: (200, {}, request.body)
    for tenant in ("bank", "shop"):
        outbox("endpoint", "add", "hook", receiver.url(), "--key", "#", "--tenant", tenant)
        outbox("publish", "k", f'"card of {tenant}"', "--id", "e", "--tenant", tenant)
    assert len(drain(db, **settings.given).succeeded) == 2


def everything(db):
    return str([list(db[name].find()) for name in db.list_collection_names()])


def test_event_types(outbox, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, ensure_ascii=False, indent=1), "utf-16", newline="\r\n")
    put = ("event-type", "put", "order.paid", "--description", "Paid", "--schema", f"@{path}")
    assert "does not fit" in outbox(*put, "--example", "{}", code=2).stderr
    assert "--example, line 1: this is not JSON" in outbox(*put, "--example", "{", code=2).stderr
    assert outbox.json("event-type", "list") == {"items": []}

    saved = outbox.json(*put, "--example", '{"größe": 1}')
    assert (saved["example"], saved["schema"]) == ({"größe": 1}, SCHEMA)
    assert outbox.json("event-type", "show", "order.paid") == saved
    assert '"größe": 1' in outbox("event-type", "show", "order.paid").stdout
    assert outbox("event-type", "list").stdout.split()[-3:] == ["order.paid", "yes", "Paid"]
    outbox("event-type", "delete", "order.paid")
    outbox("event-type", "show", "order.paid", code=4)


def test_the_audit_log_names_the_command_line_and_pages(outbox):
    for name in ("one", "two", "three"):
        outbox("exchange", "add", name, "--tenant", "bank")
    first = outbox.json("audit-log", "-n", 2)
    rest = outbox.json("audit-log", "--cursor", first["nextCursor"])
    entries = [(one["subject"], one["interface"]) for one in first["items"] + rest["items"]]
    assert entries == [("three", "cli"), ("two", "cli"), ("one", "cli")]
    assert "three" in outbox("audit-log", "--action", first["items"][0]["action"]).stdout
    for nothing in (("--tenant", "shop"), ("--until", "1h"), ("--action", "other")):
        assert outbox("audit-log", *nothing).stdout == "No entry matches.\n"


def test_a_tenants_limits_fall_back_on_the_defaults(outbox):
    assert outbox("tenant", "limits", "bank").stdout.count("no limit") == 1
    outbox("tenant", "set-limits", "*", "--max-concurrency", 20, "--publish-rate", 5)
    outbox("tenant", "set-limits", "bank", "--publish-rate", 0.5, "--max-endpoints", 7)
    assert (
        "from 1 to" in outbox("tenant", "set-limits", "bank", "--max-concurrency", 0, code=2).stderr
    )
    found = outbox.json("tenant", "limits", "bank")
    assert (found["maxConcurrency"], found["publishRate"], found["maxEndpoints"]) == (20, 0.5, 7)


def test_an_export_is_whole_private_and_overwrites_nothing(outbox, delivered, tmp_path):
    path = tmp_path / "bank.jsonl"
    assert "Exported" in outbox("tenant", "export", "bank", "-o", path).stderr
    text = path.read_text()
    *records, end = map(json.loads, text.splitlines())
    assert end["type"] == "end"
    assert sum(end["data"].values()) == len(records)
    assert {"endpoint", "event", "delivery", "attempt"} <= end["data"].keys()
    assert "card of bank" in text
    assert "shop" not in text
    assert "whsec_" not in text
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "File exists" in outbox("tenant", "export", "shop", "-o", path, code=2).stderr
    assert path.read_text() == text
    assert "card of shop" in outbox("tenant", "export", "shop").stdout


def test_an_export_that_fails_leaves_no_file(outbox, tmp_path, monkeypatch):
    def cut_off(tenants, name):
        yield {"type": "event", "data": {}}
        raise AutoReconnect("gone")

    monkeypatch.setattr(Tenants, "export", cut_off)
    outbox("tenant", "export", "bank", "-o", tmp_path / "bank.jsonl", code=3)
    assert not (tmp_path / "bank.jsonl").exists()


def test_erasure_needs_consent_and_leaves_no_trace(outbox, delivered, db):
    payload, tenant = ("erase-payload", "e", "--tenant", "shop"), ("tenant", "erase", "bank")
    for command in (payload, tenant):
        assert "--yes" in outbox(*command, code=2).stderr
    assert "card of bank" in everything(db)
    assert "card of shop" in everything(db)

    outbox(*payload, "--yes")
    assert "card of shop" not in everything(db)
    assert "Payload erased" in outbox("show", "e", "--tenant", "shop").stdout
    assert "erased" in outbox("show", "e", "--tenant", "shop", "--payload", code=1).stderr
    outbox("discard", "e", "--tenant", "shop", code=1)
    assert outbox.json("publish", "k", "--id", "e", "--tenant", "shop")["duplicate"]

    assert outbox.json(*tenant, "--yes") == {"events": 1, "deliveries": 1, "endpoints": 1}
    assert "card of bank" not in everything(db)
    assert outbox.json("tenant", "list") == {"items": [{"name": "shop"}]}


def test_doctor_names_an_erasure_that_was_interrupted(outbox, delivered, store, settings):
    def causes():
        return {one["cause"]: one for one in outbox.json("doctor", code=None)["findings"]}

    def interrupt(total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Admin.from_store(store, settings).tenants.erase("bank", progress=interrupt)
    assert "bank" in causes()["erasure_unfinished"]["message"]
    outbox("tenant", "erase", "bank", "--yes")
    assert "erasure_unfinished" not in causes()


def test_a_mended_event_gets_the_id_of_the_malformed_one(outbox, db, settings, receiver):
    outbox("endpoint", "add", "hook", receiver.url(), "--key", "#")
    db.outbox_events.insert_one({"eventId": "e", "routingKey": "k", "notBefore": "soon"})
    outbox("discard", "e", code=1)
    drain(db, **settings.given)
    assert "outbox discard" in outbox("replay", "e", code=1).stderr
    assert "outbox discard" in outbox("publish", "k", "1", "--id", "e").stderr

    outbox("discard", "e")
    receiver.respond = lambda request: 500
    assert not outbox.json("publish", "k", "1", "--id", "e")["duplicate"]
    drain(db, **settings.given | {"max_attempts": 1})
    assert [(request.webhook_id, request.body) for request in receiver.requests] == [("e", b"1")]
    assert db.outbox_events.find_one({"eventId": "e"})["status"] == "FAILED"
    assert "outbox discard" not in outbox("publish", "k", "1", "--id", "e").stderr


def test_discarding_in_bulk_needs_a_yes(outbox, db, settings):
    db.outbox_events.insert_many([{"routingKey": key, "notBefore": "soon"} for key in "aab"])
    drain(db, **settings.given)
    outbox("discard", code=2)
    outbox("discard", "e", "--key", "a", code=2)
    assert "--yes" in outbox("discard", "--status", "FAILED", code=2).stderr
    done = outbox.json("discard", "--status", "FAILED", "--key", "a", "--yes")
    assert done == {"discarded": 2, "skipped": 0}
    assert db.outbox_events.distinct("routingKey", {"status": "FAILED"}) == ["b"]
