import json
import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from standardwebhooks import Webhook

from outbox.cli import output
from outbox.leader import Election
from outbox.local.ports import free_port
from outbox.store.monitoring.workers import WorkerRow
from tests.support.waiting import wait_for

SECRET = "whsec_" + "QUJD" * 8
NASTY = "[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b1m\u202e"


def test_from_a_failing_receiver_to_a_replayed_event(outbox, stack, receiver):
    stack.env["OUTBOX_MAX_ATTEMPTS"] = "2"
    stack.worker(), stack.beat()
    tail = stack.run("outbox", "tail", "--json")
    receiver.respond = lambda request: (500, {}, f"no table {NASTY}")
    outbox("endpoint", "add", "shop", receiver.url(), "--key", "order.*", "--secret", SECRET)
    tail.wait_for_log("Following events")

    def becomes(event_id, status):
        def followed():
            lines = [json.loads(line) for line in tail.log.split("\n")[:-1] if line[:1] == "{"]
            return [line["status"] for line in lines if line["eventId"] == event_id][-1:]

        wait_for(lambda: outbox.json("show", event_id)["status"] == status, interval=0.2)
        return lambda: wait_for(lambda: followed() == [status])

    outbox("publish", "order.paid", '{"total": 19.90}', "--id", "e1")
    outbox("publish", "order.paid", "--id", "e2")
    outbox("publish", "refund.made", "{}", "--id", "e3")
    for event_id, status in {"e1": "FAILED", "e2": "FAILED", "e3": "UNROUTED"}.items():
        becomes(event_id, status)()

    shown = outbox("show", "e1", env={"FORCE_COLOR": "1"}).stdout
    assert "To shop" in shown
    assert "no table [bold]x[/nope] :smile:" in shown
    assert not any(escape in shown for escape in ("\x1b[2J", "\x1b]", "\x9b", "\u202e"))
    [delivery] = outbox.json("show", "e1")["deliveries"]
    assert [attempt["statusCode"] for attempt in delivery["history"]] == [500, 500]
    failed = outbox.json("events", "--status", "failed", "--since", "1h")["items"]
    assert {event["eventId"] for event in failed} == {"e1", "e2"}
    assert outbox.json("status")["deliveries"]["failed"] == {"value": 2, "accuracy": "exact"}
    assert "500" in outbox("endpoint", "test", "shop", "--wait", "2m", code=1).stdout

    receiver.respond = lambda request: 200
    assert outbox.json("endpoint", "test", "shop", "--wait", "2m")["attempt"]["statusCode"] == 200
    assert outbox("replay", "e1").stdout == "Replayed 1 delivery.\n"
    becomes("e1", "DONE")
    request = [one for one in receiver.requests if one.webhook_id == "e1"][-1]
    Webhook(SECRET).verify(request.body, dict(request.headers))
    assert request.body == b'{"total": 19.90}'
    assert outbox.json("replay", "--status", "FAILED", "--endpoint", "shop")["replayed"] >= 1
    becomes("e2", "DONE")

    outbox("endpoint", "pause", "shop")
    # This comes first, since for 1.5 poll intervals the poller may still claim for the endpoint.
    assert "is held" in outbox("endpoint", "test", "shop", "--wait", "0.3", code=1).stderr
    outbox("exchange", "bind", "events", "--key", "refund.*", "--endpoint", "shop")
    rerouted = outbox("replay", "--status", "UNROUTED", "--key", "refund.made")
    assert rerouted.stdout == "Replayed 1 event.\n"
    becomes("e3", "ROUTED")
    assert "held" in outbox("show", "e3").stdout
    assert outbox.json("cancel", "e3") == {"cancelled": 1, "missed": 0}
    assert "no waiting delivery" in outbox("cancel", "e3", code=1).stderr
    outbox("endpoint", "resume", "shop")
    assert "was cancelled" in outbox("replay", "e3", "--endpoint", "shop", code=1).stderr
    assert outbox.json("replay", "--status", "FAILED")["replayed"] == 0
    assert outbox.json("replay", "--status", "FAILED", "--include-cancelled")["replayed"] == 1
    becomes("e3", "DONE")

    wait_for(lambda: sum(point["succeeded"] for point in outbox.json("status")["series"]) >= 4)
    tail.signal(signal.SIGINT)
    assert tail.wait() == 0


def test_endpoints_of_every_kind(outbox, receiver, redis_url):
    url = receiver.url("/hook?token=hunter2")
    options = ["--header", "Authorization: hunter2", "--rate-limit", 2.5, "--max-concurrency", 3]
    added = outbox.json("endpoint", "add", "shop", url, "--key", "a.*", "--key", "b", *options)
    outbox("endpoint", "add-celery", "jobs", redis_url, "app.run", "--key", "#", "--queue", "q")
    outbox("endpoint", "add-kombu", "bus", redis_url, "orders", "--key", "#", "--tenant", "bank")
    assert (added["rateLimit"], added["maxConcurrency"]) == (2.5, 3)
    assert "exists already" in outbox("endpoint", "add", "shop", url, "--key", "#", code=1).stderr

    listed = outbox.json("endpoint", "list")["items"]
    assert [one["kind"] for one in listed] == ["kombu", "celery", "webhook"]
    assert outbox("endpoint", "list", "--search", "absent").stdout == "No endpoint matches.\n"
    assert "bus" not in outbox("endpoint", "list", "--tenant", "default").stdout
    assert "'a.*' from events, 'b' from events" in outbox("endpoint", "show", "shop").stdout
    for argv in (["list"], ["show", "shop"], ["list", "--json"], ["show", "shop", "--json"]):
        printed = outbox("endpoint", *argv).stdout
        assert "hunter2" not in printed
        assert added["secret"] not in printed

    updated = outbox.json("endpoint", "update", "shop", "--no-rate-limit", "--no-headers")
    assert (updated["rateLimit"], updated["maxConcurrency"]) == (None, 3)
    assert updated["target"]["headers"] == {}
    rotated = outbox.json("endpoint", "rotate", "shop", "--overlap", "1h")["secret"]
    assert outbox.json("endpoint", "secret", "shop")["secret"] == rotated != added["secret"]
    assert "no longer works" in outbox("endpoint", "rotate", "shop", "--overlap", "0s").stdout
    outbox("endpoint", "delete", "shop")
    outbox("endpoint", "show", "shop", code=4)


def test_a_flag_for_one_part_adds_to_an_empty_table(outbox, receiver):
    flags = ("--key", "#", "--batch", "", "--batch-size", 7)
    assert outbox.json("endpoint", "add", "shop", receiver.url(), *flags)["batch"]["size"] == 7


def test_exchanges_and_bindings(outbox):
    route = ["events", "--key", "order.#", "--exchange", "orders"]
    outbox("exchange", "add", "orders", "--type", "fanout")
    outbox("exchange", "bind", *route)
    assert "fanout" in outbox("exchange", "list").stdout
    assert "exchange orders" in outbox("exchange", "bindings", "events").stdout
    outbox("exchange", "unbind", *route)
    outbox("exchange", "unbind", *route, code=4)
    outbox("exchange", "delete", "orders")
    assert all(one["builtIn"] for one in outbox.json("exchange", "list")["items"])


def test_a_token_is_printed_alone_and_once(outbox):
    token = outbox("token", "create", "--tenant", "bank", "--name", "portal").stdout.strip()
    [listed] = outbox.json("token", "list")["items"]
    assert token.startswith(f"obx_{listed['id']}_")
    assert token not in outbox("token", "list").stdout
    outbox("token", "revoke", listed["id"])
    assert outbox.json("token", "list") == {"items": []}


def test_events_are_paged_and_kept_apart_by_tenant(outbox):
    for number in range(3):
        outbox("publish", "k", "--id", f"e{number}", "--tenant", "bank")
    assert outbox.json("publish", "k", "--id", "e0") == {"eventId": "e0", "duplicate": False}
    assert outbox.json("publish", "k", "--id", "e0")["duplicate"] is True
    first = outbox.json("events", "--tenant", "bank", "-n", 2)
    rest = outbox.json("events", "--tenant", "bank", "--cursor", first["nextCursor"])
    assert [one["eventId"] for one in first["items"] + rest["items"]] == ["e2", "e1", "e0"]
    assert "several tenants" in outbox("show", "e0", code=1).stderr
    assert "Not routed yet" in outbox("show", "e0", "--tenant", "bank").stdout
    assert "3 to route" in outbox("status", "--tenant", "bank").stdout


def test_a_producers_text_is_neither_markup_nor_an_escape(outbox, db):
    document = {"eventId": "e", "routingKey": NASTY + "\nforged", "payload": NASTY}
    db.outbox_events.insert_one(document)
    for argv in (["events"], ["show", "e"]):
        printed = outbox(*argv).stdout
        assert r"[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b1m\u202e\nforged" in printed
        assert printed.replace("\n", "").isprintable()
    assert outbox.json("show", "e")["payload"] == NASTY
    assert outbox("show", "e", "--payload").stdout_bytes == NASTY.encode()


@pytest.mark.parametrize(
    ("argv", "code", "said"),
    [
        ("show nothing", 4, "no event 'nothing'"),
        ("show", 2, "eventId"),
        ("replay", 2, "either EVENT_ID"),
        ("replay e --since 1h", 2, "either EVENT_ID"),
        ("replay --status FAILED --key k", 2, "--key goes with"),
        ("events --since yesterday", 2, "15m, 2h"),
        ("publish k {total:1}", 2, "--content-type"),
        ("publish k --file f", 2, "--file alone"),
        ("publish --file absent.json", 2, "cannot read absent.json"),
        ("publish k --header nocolon", 2, "Name: value"),
        ("endpoint update shop", 2, "at least one"),
        ("status --tenant a/b", 2, "not a valid name"),
    ],
)
def test_a_mistake_has_its_message_and_exit_code(outbox, argv, code, said):
    result = outbox(*argv.split(), code=code)
    assert said in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("argv", ["init", "status", "events", "tail", "publish k", "token list"])
def test_mongodb_away_is_one_line(outbox, argv):
    url = f"mongodb://me:hunter2@127.0.0.1:{free_port()}/x"
    result = outbox(
        *argv.split(), code=3, env={"OUTBOX_MONGO_URL": url, "OUTBOX_MONGO_TIMEOUT": "0.1"}
    )
    [line] = result.stderr.splitlines()
    assert "OUTBOX_MONGO_URL" in line
    assert "hunter2" not in line


def test_a_locale_without_utf_8(outbox, stack):
    outbox("publish", "réglée")
    listing = stack.run("outbox", "events", PYTHONIOENCODING="ascii")
    assert listing.wait() == 0
    assert r"r\xe9gl\xe9e" in listing.log


def test_help_loads_nothing_heavy():
    show_help = "outbox.cli.cli(['--help'], standalone_mode=False)"
    code = f"import sys, outbox.cli; {show_help}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pymongo", "pydantic", "rich", "celery", "kombu", "fastapi"}.isdisjoint(loaded)


def test_a_healthy_status_loads_neither_celery_nor_the_web_server(store, settings, outbox_env):
    later = store.clock.now() + timedelta(hours=1)
    store.workers.heartbeat(WorkerRow(name="w", slots=1, seen_at=store.clock.now()), later)
    store.workers.note_pulse("tick", "w", later)
    code = "import sys, outbox.cli; outbox.cli.cli(['status'], standalone_mode=False); "
    command = [sys.executable, "-c", code + "print(*sys.modules)"]
    with Election(store.leases, settings.lease_name("poll"), node="w").hold():
        words = subprocess.check_output(command, text=True, env=os.environ | outbox_env).split()
    assert {"Backlog", "pymongo"} <= set(words)
    assert {"rich", "celery", "kombu", "fastapi"}.isdisjoint(words)


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_lines_are_coloured_on_a_terminal_unless_that_is_off(capsys, monkeypatch, no_colour):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_colour)
    output.say(output.Styled("Leader ", "bold"), output.state("FAILED"), " \x1b[2J")
    painted = "\x1b[1mLeader \x1b[0m\x1b[31mFAILED\x1b[0m"
    assert capsys.readouterr().out == f"{'Leader FAILED' if no_colour else painted} \\x1b[2J\n"
