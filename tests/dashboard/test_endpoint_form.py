"""The form that adds and changes a webhook."""

import pytest

from outbox import InvalidInput
from tests.dashboard.visitor import Visitor
from tests.support.dispatching import SECRET

ADD = "Add the endpoint"


def test_each_mistake_is_beside_its_field_and_only_secrets_are_lost(operator, admin, receiver):
    typed = {"name": "a b", "url": receiver.url(), "keys": "order*", "secret": SECRET}
    typed |= {"headers": "no colon", "rate_limit": "0", "filter": "{", "oauth2.scope": "x"}
    page = operator.open("/ui/endpoints/new").press(ADD, 400, **typed)
    wrong = [field["name"] for field in page.html.select("[aria-invalid=true]")]
    assert wrong == ["name", "keys", "rate_limit", "headers", "filter", "oauth2.token_url"]
    assert len(page.texts(".field .error")) == len(wrong)
    assert not page.html.select("details:not([open]) [aria-invalid]")
    withheld = {"secret": "<type again>", "headers": "<type again>"}
    assert (typed | withheld).items() <= page.form(ADD)[1].items()
    mended = dict.fromkeys(typed, "") | {"name": "a", "url": receiver.url(), "keys": "a.b, c.d e"}
    page.press(ADD, **mended)
    assert [binding.key for binding in admin.bindings.list()] == ["a.b", "c.d", "e"]


def test_a_form_comes_back_without_secrets_and_is_not_saved_without_them(operator, admin, receiver):
    secrets = {
        "url": receiver.url("/x9hush8Wv7?key=hush").replace("//", "//me:hush@"),
        "headers": "X-Custom: hush\nhush",
        "secret": "whsec_hush",
        "oauth2.token_url": "ftp://me:hush@127.0.0.1/",
        "oauth2.client_secret": "hush",
        "tls.client_cert": "-----BEGIN PRIVATE KEY-----\nhush",
        "tls.client_key": "hush",
        "legacy_signature.secret": "hush",
    }
    form = operator.open("/ui/endpoints/new")
    refused = form.press(ADD, 400, name="a", keys="#", **secrets)
    preview = form.html.select_one("[formaction]")["formaction"]
    previewed = operator.post(preview, form.form(ADD)[1] | secrets | {"sample": "{}"})
    for page in (refused, previewed, refused.press(ADD, 400)):
        assert "hush" not in page.response.text
        assert "URL, Headers, Your own secret, Token URL" in page.texts("#withheld")[0]
        fields = page.form(ADD)[1]
        assert {name for name in fields if "<type again>" in fields[name]} == {*secrets}

    good = {"url": receiver.url("/?key=hush"), "headers": "X-Key: hush", "secret": SECRET}
    good |= {"legacy_signature.header": "X-Sig", "legacy_signature.secret": "hush"}
    page = form.press(ADD, 400, name="a b", keys="#", **good).press(ADD, 400, name="a")
    wrong = [field["name"] for field in page.html.select("[aria-invalid=true]")]
    assert wrong == ["url", "headers", "secret", "legacy_signature.secret"]
    assert admin.endpoints.list().items == ()
    assert page.press(ADD, **good).texts("#secret") == [SECRET]


def test_a_new_secret_that_was_refused_does_not_turn_into_the_old(operator, admin, receiver):
    admin.endpoints.add("a", receiver.url("/?key=old"), headers={"X-Key": "old", "X-Team": "pay"})
    form, headers = operator.open("/ui/endpoints/default/a/edit"), "X-Key: hush\nX-Team: pay"
    typed = {"url": receiver.url("/new?key=***"), "headers": headers}
    page = form.press("Save", 400, rate_limit="0", **typed)
    shown = typed | {"headers": "X-Key: <type again>\nX-Team: pay"}
    assert shown.items() <= page.form("Save")[1].items()
    page.press("Save", 400, rate_limit="").press("Save", headers=headers)
    assert admin.endpoints.get("a").revision == 2


def test_a_save_keeps_what_another_tab_changed_and_what_was_typed(operator, admin, add_endpoint):
    add_endpoint("a", keys=["one"])
    stale = operator.open("/ui/endpoints/default/a/edit")
    admin.bindings.add("events", "two", endpoint="a")
    admin.endpoints.update("a", rate_limit=5)
    admin.endpoints.pause("a")
    stale.press("Save", description="late")
    assert (admin.endpoints.get("a").rate_limit, admin.endpoints.get("a").description) == (
        5,
        "late",
    )

    clash = stale.press("Save", 409, keys="three", timeout="9s")
    assert "is now “one, two”" in clash.texts("#keys-error")[0]
    shown = {"keys": "three", "timeout": "9s", "rate_limit": "5", "description": "late"}
    assert shown.items() <= clash.form("Save")[1].items()
    assert admin.endpoints.get("a").timeout is None
    clash.press("Save")
    assert admin.endpoints.get("a").timeout == "9s"
    assert [binding.key for binding in admin.bindings.list()] == ["three"]


def test_the_audit_log_gets_only_what_changed(operator, admin, receiver):
    login = {"header": "X-Sig", "secret": "hush"}
    options = {"transform": "\n{{ payload }}", "filter": {"a": 1}, "legacy_signature": login}
    admin.endpoints.add("a", receiver.url("/?key=hush"), keys="one", rate_limit=5, **options)
    form = operator.open("/ui/endpoints/default/a/edit")
    assert "changed nothing" in form.press("Save").text
    admin.endpoints.update("a", url=receiver.url("/?key=***"), keys="one", **options)
    assert admin.endpoints.get("a").revision == 1
    form.press("Save", rate_limit="7", keys="two", url=receiver.url("/?key=other"))
    admin.endpoints.update("a", legacy_signature=login | {"secret": "other"})
    assert [one.details for one in admin.audit_log.list(action="endpoint.updated")] == [
        {"fields": ["legacy_signature"]},
        {
            "fields": ["url", "rate_limit", "keys"],
            "rate_limit": {"old": 5, "new": 7},
            "keys": {"old": ["one"], "new": ["two"]},
        },
    ]
    assert "rate_limit: 5 → 7" in operator.open("/ui/audit-log").text


def test_the_audit_log_shows_a_change_of_batches(operator, admin, receiver):
    admin.endpoints.add("a", receiver.url())
    admin.endpoints.update("a", batch={"size": 7})
    assert 'batch: none → {"size": 7, ' in operator.open("/ui/audit-log").text


def test_the_form_has_the_keys_of_each_exchange(operator, admin, receiver):
    admin.exchanges.add("orders")
    admin.endpoints.add("a", receiver.url(), keys=["a b", "c"], source="orders")
    form = operator.open("/ui/endpoints/default/a/edit")
    assert "Routing keys from the exchange orders" in form.text
    assert form.form("Save")[1]["keys.orders"] == "a b\nc"
    admin.bindings.add("events", "e", endpoint="a")
    both = form.press("Save", **{"keys.orders": "a b\r\nd"}).follow("Edit")
    both.press("Save", keys="f").follow("Edit").press("Save", **{"keys.orders": "a b"})
    bound = [(one.source, one.key) for one in admin.bindings.list()]
    assert bound == [("events", "f"), ("orders", "a b")]


def test_a_refusal_of_one_exchanges_keys_saves_nothing(site, acme, receiver):
    acme.exchanges.add("orders")
    acme.endpoints.add("a", receiver.url(), keys="one")
    acme.bindings.add("orders", "two", endpoint="a")
    form = Visitor(site).sign_in(acme.tokens.create().token).open("/ui/endpoints/acme/a/edit")
    too_many_wildcards = {"keys.orders": "*.*.*.*.*"}
    page = form.press("Save", 400, keys="new", description="new", **too_many_wildcards)
    assert [one.key for one in acme.bindings.list()] == ["one", "two"]
    assert acme.endpoints.get("a").description is None
    assert "the keys of one exchange" in page.text


def test_blank_lists_are_refused_and_a_new_tenant_is_questioned(operator, admin, receiver):
    admin.for_tenant("acme").endpoints.add("first", receiver.url())
    form, good = operator.open("/ui/endpoints/new"), {"name": "a", "url": receiver.url()}
    page = form.press(ADD, 400, **good, owner="acem", keys=" ", retry_schedule=",")
    wrong = [field["name"] for field in page.html.select("[aria-invalid=true]")]
    assert wrong == ["owner", "keys", "retry_schedule"]
    assert "unlike 'acme'" in page.texts("#owner-error")[0]
    page.press(ADD, keys="#", retry_schedule="none")
    assert admin.for_tenant("acem").endpoints.get("a").retry_schedule == []
    form.press(ADD, **good, owner="acme")
    with pytest.raises(InvalidInput, match="only white space"):
        admin.for_tenant("acme").bindings.add("events", " ", endpoint="a")


def test_masked_parts_keep_their_values_when_others_change(operator, admin, receiver, drain):
    url, headers = receiver.url("/old/x9Yz8Wv7Ut6?key=hush&v=2"), {"Authorization": "Bearer hush"}
    admin.endpoints.add("a", url, keys="#", headers=headers)
    form = operator.open("/ui/endpoints/default/a/edit")
    assert form.form("Save")[1]["url"] == receiver.url("/old/***?key=***&v=***")
    form.press(
        "Save", url=receiver.url("/new/***?key=***&v=3"), headers="Authorization: Bearer ***"
    )
    admin.events.publish("k")
    drain()
    (request,) = receiver.requests
    assert request.target == "/new/x9Yz8Wv7Ut6?key=hush&v=3"
    assert request.headers["authorization"] == "Bearer hush"


def test_a_preview_shows_the_result_as_text_and_saves_nothing(operator, admin):
    form = operator.open("/ui/endpoints/new")
    action, fields = form.html.select_one("[formaction]")["formaction"], form.form(ADD)[1]
    fields |= {"transform": "<b>{{ payload.n }}</b>", "sample": '{"n": 1.10}'}
    assert operator.post(action, fields, 200).texts("#preview pre") == ["<b>1.10</b>"]
    missing = operator.post(action, fields | {"sample": "absent"}, 400)
    assert "no event 'absent'" in missing.texts("#sample-error")[0]
    assert admin.endpoints.list().items == ()


def test_a_preview_names_the_real_reason_why_nothing_is_sent(operator, admin, receiver):
    admin.endpoints.add("a", receiver.url(), keys="order.*", filter={"n": 1})
    admin.events.publish("refund.issued", {"n": 1}, event_id="refund")
    admin.events.publish("order.paid", b"{n: 1", event_id="broken")
    form = operator.open("/ui/endpoints/default/a/edit")
    action, fields = form.html.select_one("[formaction]")["formaction"], form.form("Save")[1]
    for typed, status, words in (
        ({"sample": "refund"}, 200, "no binding leads its key 'refund.issued'"),
        ({"sample": "refund", "keys": "refund.*"}, 200, "This event would be sent"),
        ({"sample": "broken"}, 200, "its body is not valid JSON"),
        ({"sample": '{"n": 2}'}, 200, "the filter passes it over"),
        ({"sample": "{n: 1}"}, 400, "The sample is not valid JSON"),
    ):
        assert words in operator.post(action, fields | typed, status).text
    assert admin.endpoints.preview("a", event_id="refund").is_bound is False
    assert admin.endpoints.preview("a", payload={"n": 1}, routing_key="order.paid").is_bound
