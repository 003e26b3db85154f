import logging
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN


def test_a_secret_is_shown_by_the_post_that_made_it_and_nowhere_else(
    operator, admin, receiver, drain, caplog
):
    caplog.set_level(logging.DEBUG, "outbox")
    form = operator.open("/ui/endpoints/new")
    added = form.press("Add the endpoint", name="billing", url=receiver.url(), keys="a.*\r\nb\r\n")
    page = added.follow("Go to the endpoint")
    rotated = page.press("Rotate secret")
    old, new = added.texts("#secret") + rotated.texts("#secret")
    reloaded = page.press("Rotate secret", 409)
    assert admin.endpoints.secret("billing") == new != old
    assert [binding.key for binding in admin.bindings.list()] == ["a.*", "b"]

    test = rotated.press("Send a test event")
    drain()
    (request,) = receiver.requests
    for secret in (old, new):
        Webhook(secret).verify(request.body, dict(request.headers))
    assert operator.open(test.path).texts("#heading .badge") == ["Delivered"]
    later = [reloaded, test, operator.open(page.path), page.follow("Edit")]
    elsewhere = [one.response.text for one in later] + [caplog.text]
    elsewhere += [f"{one.path} {one.response.headers}" for one in (added, rotated)]
    assert not [text for text in elsewhere if old[6:] in text or new[6:] in text]


def test_a_rotation_says_how_long_the_old_secret_works(operator, admin, receiver):
    admin.endpoints.add("billing", receiver.url())
    for overlap, words in (("1h", "for another 1h"), ("0", "has stopped"), ("0s", "has stopped")):
        page = operator.open("/ui/endpoints/default/billing")
        assert words in page.press("Rotate secret", overlap=overlap).text


def test_a_refused_form_names_the_cause_and_keeps_what_was_typed(operator, admin, receiver):
    admin.endpoints.add("taken", receiver.url())
    typed = {"name": "billing", "url": receiver.url(), "keys": "order.*", "rate_limit": "2.5"}
    form = operator.open("/ui/endpoints/new")
    for change, cause in (
        ({"name": "taken"}, "exists already"),
        ({"name": "a b"}, "not a valid name"),
        ({"owner": "a b"}, "not a valid name"),
        ({"url": "ftp://127.0.0.1/"}, "http"),
        ({"max_concurrency": "many"}, "must be a whole number"),
        ({"rate_limit": "nan"}, "rate limit must be"),
        ({"headers": "A: 1\nno colon"}, "Header 2 has no colon"),
        ({"headers": "X-Key=hush:1"}, "Header 1 has no colon"),
        ({"source": "absent"}, "no exchange 'absent'"),
        ({"secret": "hush"}, "whsec_"),
    ):
        page = form.press("Add the endpoint", 400, **typed | change)
        assert cause in page.texts("[role=alert]")[0]
        withheld = change.keys() & {"url", "headers", "secret"}
        kept = {name: text for name, text in (typed | change).items() if name not in withheld}
        assert kept.items() <= page.form("Add the endpoint")[1].items()
    assert [endpoint.name for endpoint in admin.endpoints.list()] == ["taken"]


def test_editing_keeps_the_credentials_that_it_masks(operator, admin, receiver, drain):
    url, headers = receiver.url("/hook?key=hush"), {"Authorization": "Bearer hush"}
    admin.endpoints.add("billing", url, keys="old", headers=headers, rate_limit=5)
    page = operator.open("/ui/endpoints").follow("billing")
    form = page.follow("Edit")
    assert "hush" not in page.response.text + form.response.text
    form.press("Save", max_concurrency="7", rate_limit="", block_on_failure="on")
    page.press("Remove")
    page.press("Bind", key="new")
    saved = admin.endpoints.get("billing")
    assert (saved.max_concurrency, saved.rate_limit, saved.block_on_failure) == (7, None, True)

    for key in ("old", "new"):
        admin.events.publish(key, event_id=key)
    paused = page.press("Pause")
    assert drain().succeeded == ()
    assert "1 held" in operator.open("/ui/endpoints").text
    paused.press("Resume")
    assert drain().succeeded == ("new",)
    (request,) = receiver.requests
    assert (request.target, request.headers["authorization"]) == ("/hook?key=hush", "Bearer hush")


def test_each_kind_of_ill_health_is_named_and_explained(operator, admin, db, receiver):
    soon = datetime.now(UTC) + timedelta(hours=1)
    states = {
        "Disabled": ({"state": "disabled", "disabledReason": "it is gone"}, "because it is gone"),
        "Down": ({"failures": 20, "probeAt": soon}, "one probe at a time"),
        "Backing off": ({"holdUntil": soon}, "Retry-After"),
        "Failing": ({"failures": 2, "lastError": "HTTP 502"}, "2 attempts in a row"),
    }
    for number, (label, (fields, words)) in enumerate(states.items()):
        endpoint = admin.endpoints.add(f"hook-{number}", receiver.url())
        db.outbox_endpoints.update_one({"_id": endpoint.id}, {"$set": fields})
        page = operator.open("/").follow(endpoint.name)
        assert page.texts(".heading .badge") == [label]
        assert words in page.text
        assert ("Resume" in page.buttons) == (label != "Failing")


def test_only_the_administrator_is_told_what_the_server_lacks(serve, admin, receiver):
    url = serve(secret_key=None).url
    for token, is_told in ((ADMIN_TOKEN, True), (admin.tokens.create().token, False)):
        form = Visitor(url).sign_in(token).open("/ui/endpoints/new")
        page = form.press("Add the endpoint", 503, name="billing", url=receiver.url())
        assert ("OUTBOX_SECRET_KEY" in page.text) == is_told


def test_the_bind_form_splits_patterns_and_keeps_what_it_refuses(operator, admin, receiver):
    admin.endpoints.add("billing", receiver.url())
    page = operator.open("/ui/endpoints/default/billing")
    for typed, messages in (
        ({"key": "order*", "source": "events"}, {"key": "did you mean 'order.*'"}),
        ({"key": "  ", "source": "absent"}, {"key": "at least one", "source": "no exchange"}),
        ({"key": "a " + "b" * 999, "source": "a b"}, {"key": "at most", "source": "valid name"}),
    ):
        refused = page.press("Bind", 400, **typed)
        assert [one["name"] for one in refused.html.select("[aria-invalid]")] == list(messages)
        for field, message in messages.items():
            assert message in refused.texts(f"#{field}-error")[0]
        assert typed.items() <= refused.form("Bind")[1].items()
    assert admin.bindings.list().items == ()
    refused.press("Bind", key="a.b, c.* d.#", source="events")
    assert [binding.key for binding in admin.bindings.list()] == ["a.b", "c.*", "d.#"]


def test_delete_in_a_tab_that_is_out_of_date_is_a_conflict(operator, admin, receiver):
    admin.endpoints.add("billing", receiver.url())
    page = operator.open("/ui/endpoints/default/billing")
    admin.endpoints.update("billing", rate_limit=5)
    page.press("Delete", 409).follow("Back to the page").press("Delete")
    assert admin.endpoints.list().items == ()


def test_the_code_that_is_shown_verifies_a_request(operator, admin, receiver, drain, monkeypatch):
    form = operator.open("/ui/endpoints/new")
    for signing in ("ed25519", "hmac"):
        values = {"name": signing, "url": receiver.url(), "keys": signing, "signing": signing}
        added = form.press("Add the endpoint", **values)
        rotated = added.follow("Go to the endpoint").press("Rotate secret", overlap="0")
        monkeypatch.setenv("WEBHOOK_SECRET", rotated.texts("#secret")[0])
        admin.events.publish(signing, b"\0binary" if signing == "ed25519" else {})
        drain()
        code, request = rotated.html.select_one("#code").text, receiver.requests[-1]
        exec(code, {"body": request.body, "headers": dict(request.headers)})
        with pytest.raises(WebhookVerificationError):
            exec(code, {"body": b"forged", "headers": dict(request.headers)})
    assert admin.endpoints.get("ed25519").id in operator.find("ed25519").follow("ed25519").text
