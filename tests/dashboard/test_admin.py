"""What the administrator does often, without the command line."""

import pytest

from outbox.errors import NotFound
from tests.dashboard.visitor import Visitor


@pytest.fixture
def fail(admin, receiver, drain):
    admin.endpoints.add("billing", receiver.url(), keys="order.*")
    receiver.respond = lambda request: (422, {}, "unknown card 4242")

    def fail(*names, key="order.paid"):
        for name in names:
            admin.events.publish(key, {"card": "4242"}, event_id=name)
        drain()

    return fail


def test_an_erased_event_offers_only_what_works(operator, fail):
    fail("failed")
    fail("unrouted", key="other")
    for name, left in (("failed", ["Discard"]), ("unrouted", [])):
        erased = operator.find(name).press("Erase the payload")
        assert "The payload is erased." in erased.text
        assert "4242" not in erased.text
        assert erased.buttons == left
    for listing in ("events", "deliveries"):
        assert operator.open(f"/ui/{listing}").buttons == []


def test_dead_letters_are_discarded_but_none_that_failed_after_the_question(
    operator, admin, receiver, fail, drain
):
    fail("a", "b", "c", "late")
    fail("other", key="order.other")
    assert "Discarded: 1." in operator.find("a").press("Discard").text
    with pytest.raises(NotFound):
        admin.events.get("a")

    admin.events.replay("late")
    listing = operator.open("/ui/events", status="FAILED", routing_key="order.paid")
    question = listing.follow("Discard all that match…")
    assert question.texts("dd")[0] == "2 failed events"
    drain()
    assert "Discarded: 2." in question.press("Discard them").text
    assert "Nothing was changed." in question.press("Discard them").text
    assert {one.event_id for one in admin.events.list(status="FAILED")} == {"late", "other"}


def test_a_token_is_made_used_revoked_and_named_in_the_audit_log(operator, site, acme, receiver):
    for name in ("hook", "other"):
        acme.endpoints.add(name, receiver.url())
    form = operator.open("/ui/tokens", tenant="acme")
    refused = form.press("Create the token", 400, name="deploy bot", expires_in="soon")
    assert refused.html.select_one("#name")["value"] == "deploy bot"
    made = refused.press("Create the token", expires_in="90d", scopes=["read", "manage"])
    (token,) = made.texts("#secret")
    assert operator.open(made.path).texts("#secret") == [token]
    assert token not in str(operator.http.cookies) + made.path
    (stored,) = acme.tokens.list()
    assert (stored.scopes, bool(stored.expires_at)) == (("read", "manage"), True)

    holder = Visitor(site).sign_in(token)
    holder.open("/ui/endpoints/acme/hook").press("Pause")
    assert token not in made.press("Revoke").text
    assert holder.open("/").path == "/ui/sign-in"

    log = operator.open("/ui/audit-log", action="token.revoked")
    assert "name: deploy bot" in log.text
    for actor in ("deploy bot", stored.id):
        (row,) = operator.open("/ui/audit-log", actor=actor).texts("tbody tr")
        assert row.startswith("endpoint.paused hook deploy bot")
    changes = operator.open("/ui/endpoints/acme/hook").follow("Who changed it")
    assert changes.texts("tbody td:first-child") == ["endpoint.paused", "endpoint.created"]


def test_a_portal_link_is_made_for_one_tenant_and_listed_apart(operator, site, acme):
    assert operator.open("/ui/portal-links").buttons == []
    made = operator.open("/ui/portal-links", tenant="acme").press("Create the link", read_only="on")
    (url,) = made.texts("#secret")
    assert url.startswith(f"{site}/portal?token=")
    link = acme.tokens.verify(url.partition("=")[2])
    assert (link.portal, link.scopes, link.id in made.text) == (True, ("read",), True)
    assert link.id not in made.follow("Tokens").text


def test_limits_are_set_and_an_empty_field_follows_the_default(operator, admin):
    operator.open("/ui/limits").press("Save the limits", max_endpoints="7")
    form = operator.open("/ui/limits", tenant="acme")
    assert form.html.select_one("#max_endpoints")["placeholder"] == "7"
    refused = form.press("Save the limits", 400, max_concurrency="1.5", test_rate="nan")
    assert len(refused.texts(".error")) == 2
    saved = form.press("Save the limits", publish_rate="2.5")
    assert admin.tenants.own_limits("acme") == {"publish_rate": 2.5}
    assert "You changed nothing" in saved.press("Save the limits").text
    saved.press("Save the limits", publish_rate="")
    assert admin.tenants.own_limits("acme") == {}


def test_event_types_are_added_edited_and_deleted(operator, admin):
    form = operator.open("/ui/event-types")
    fields = {"key": "order.paid", "example": '{"total": 5}', "schema": '{"type": "object"}'}
    assert "does not fit" in form.press("Save the type", 400, **fields | {"example": "1"}).text
    listing = form.press("Save the type", **fields)
    refused = form.press("Save the type", 400, key="order.paid", example="{", schema="{")
    assert len(refused.texts(".error")) == 3
    listing.follow("order.paid").press("Save the type", description="A buyer paid.")
    stored = admin.event_types.get("order.paid")
    assert (stored.description, stored.example) == ("A buyer paid.", {"total": 5})
    assert "There is no event type yet" in listing.press("Delete").text


def test_a_mistyped_tenant_is_questioned(operator, acme, admin, receiver):
    acme.endpoints.add("hook", receiver.url())
    admin.for_tenant("producer").events.publish("order.paid")
    assert operator.open("/ui/tokens", tenant="acmee").follow("acme").path.endswith("=acme")
    assert "Did you mean acme?" in operator.open("/ui/events", tenant="acmee").text
    assert "check its name" in operator.open("/ui/events", tenant="zzz").text
    assert operator.open("/ui/events", tenant="producer").texts(".notice.warn:not([hidden])") == []


def test_a_refused_source_keeps_what_was_typed_but_not_its_secret(operator):
    typed = {"name": "not a name", "provider": "stripe", "secret": "whsec_typed"}
    page = operator.open("/ui/sources").press("Add the source", 400, **typed)
    assert "not a name" in page.texts("[role=alert]")[0]
    assert page.form("Add the source")[1]["name"] == "not a name"
    assert "whsec_typed" not in page.response.text
