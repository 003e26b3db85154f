import json

import pytest
from pymongo.errors import AutoReconnect

from outbox.cli.event_file import read_events
from outbox.cli.files import read_text
from outbox.manage.events import Events

PAYLOAD = '{"z":1.10, "n":12345678901234567890123,"e":1e400,"t":"Größe 😀\u2028"}'
FIRST = f'{{"eventId": "a", "routingKey": "order.paid", "payload": {PAYLOAD}}}'
SECOND = '{"payload": "as it is", "routingKey": "k", "eventId": 7, "headers": null}'
LINES = f"{FIRST}\n{SECOND}\n"
SAVED = {
    "byte-order mark": LINES.encode("utf-8-sig"),
    "CRLF and blank lines": ("\n" + LINES.replace("\n", "\n \n")).replace("\n", "\r\n").encode(),
    "UTF-16": LINES.encode("utf-16"),
    "UTF-16 without a mark": LINES.encode("utf-16-be"),
    "joined files": FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    "a list": f"[\n  {FIRST},\n  {SECOND}\n]".encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, how):
    (tmp_path / "f").write_bytes(SAVED[how])
    events = [event for _, event in read_events(read_text(str(tmp_path / "f")), "f")]
    assert [(one.event_id, one.payload) for one in events] == [("a", PAYLOAD), (7, "as it is")]


def test_payloads_are_stored_digit_for_digit_and_once(outbox, db):
    assert outbox.json("publish", "--file", "-", input=LINES) == {"published": 2, "duplicates": 0}
    assert outbox.json("publish", "--file", "-", input=LINES) == {"published": 0, "duplicates": 2}
    assert [event["payload"] for event in db.outbox_events.find()] == [PAYLOAD, "as it is"]


def test_one_payload_from_a_file(outbox, tmp_path):
    path = tmp_path / "body"
    path.write_text(PAYLOAD + "\r\n", "utf-16", newline="")
    outbox("publish", "k", f"@{path}", "--id", "json")
    outbox("publish", "k", f"@{path}", "--id", "bytes", "--content-type", "text/plain")
    assert outbox("show", "json", "--payload").stdout_bytes == PAYLOAD.encode()
    assert outbox("show", "bytes", "--payload").stdout_bytes == path.read_bytes()


def test_a_bad_line_is_named_and_nothing_is_stored(outbox, db):
    bad_lines = {
        '{"routingKey": "k", "payload": {"a": }}': "not JSON at column 38",
        '{"routingKey": "k", "payload": [NaN]}': "NaN is not JSON",
        '{"routingKey": "k", "payload": ' + "[" * 100_000: "nested too deeply",
        '{"routing_key": "k"}': "did you mean routingKey?",
        '{"total": 5}': "put your data in payload",
        '{"payload": 1}': "routingKey is missing",
        '{"routingKey": "k", "routingKey": "j"}': "given twice",
        '{"routingKey": "k", "notBefore": "01/02/2030"}': "notBefore is not a time",
        '{"routingKey": "k", "exchange": "absent"}': "no exchange 'absent'",
        '{"routingKey": "k", "tenant": "bank"}': "--tenant",
        '{"routingKey": "k", "payload": "' + "x" * 101 + '"}': "OUTBOX_MAX_PAYLOAD",
        '{"routingKey": "k"': "found the end",
        '[{"routingKey": "k"},]': "no comma before ']'",
        "routingKey,payload": "expected an event",
    }
    good = '{"routingKey": "k"}\n' * 1001 + "\n"
    for line, cause in bad_lines.items():
        env = {"OUTBOX_MAX_PAYLOAD": "100"}
        error = outbox("publish", "--file", "-", input=good + line, env=env, code=2).stderr
        assert "standard input, line 1003: " in error
        assert cause in error
    assert "holds no event" in outbox("publish", "--file", "-", input="[]", code=2).stderr
    assert db.outbox_events.count_documents({}) == 0


def test_an_outage_half_way_says_how_far_it_came(outbox, db, monkeypatch):
    lines = "\n".join(json.dumps({"routingKey": "k", "eventId": n}) for n in range(1005))
    publish_many = Events.publish_many

    def only_full_batches(events, batch):
        if len(batch) < 1000:
            raise AutoReconnect("gone")
        return publish_many(events, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Events, "publish_many", only_full_batches)
        error = outbox("publish", "--file", "-", input=lines, code=3).stderr
    assert "The first 1,000 events are stored, and some of the next 5, from line 1001" in error
    assert outbox.json("publish", "--file", "-", input=lines) == {
        "published": 5,
        "duplicates": 1000,
    }
