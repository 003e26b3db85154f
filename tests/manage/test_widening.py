"""A token gains nothing by changing a webhook that the owner set up."""

import pytest

from outbox import Forbidden, InvalidInput
from tests.endpoints.webhook.test_credentials import pki  # noqa: F401
from tests.manage.helpers import URL

ELSEWHERE = "http://127.0.0.1:10/never-called"
OAUTH2 = {"token_url": URL, "client_id": "shop", "client_secret": "hush"}


@pytest.fixture
def portal(admin):
    admin.event_types.put("order.paid")
    link = admin.tokens.create_portal_link(base_url=URL)
    return admin.acting_for(admin.tokens.verify(link.token), "portal")


@pytest.mark.parametrize("headers", [None, {"Authorization": "***"}, {"authorization": "A ***"}])
def test_a_portal_cannot_send_a_stored_header_to_another_server(admin, portal, headers):
    admin.endpoints.add("a", URL, headers={"Authorization": "Bearer hush", "X-Shop": "berlin"})
    with pytest.raises(InvalidInput, match=r"another server.*the header [Aa]uthorization again"):
        portal.endpoints.update("a", url=ELSEWHERE, headers=headers)
    portal.endpoints.update("a", url=f"{URL}/new", headers=headers)
    portal.endpoints.update("a", url=ELSEWHERE, headers={"Authorization": "Bearer theirs"})
    admin.restricted().endpoints.update("a", url=URL, headers=headers)


@pytest.mark.parametrize("name", ["oauth2", "tls"])
def test_no_token_can_take_a_stored_login_to_another_server(admin, portal, pki, name):  # noqa: F811
    option = {name: {"oauth2": OAUTH2, "tls": pki[1]}[name]}
    shown = {name: getattr(admin.endpoints.add("a", URL, **option), name)}
    for caller in (portal, admin.restricted()):
        for kept in ({}, shown):
            with pytest.raises(InvalidInput, match="another server"):
                caller.endpoints.update("a", url=ELSEWHERE, **kept)
    portal.endpoints.update("a", url=ELSEWHERE, **option)
    admin.endpoints.update("a", url=URL)
    portal.endpoints.update("a", url=ELSEWHERE, **{name: None})


def test_a_token_in_the_path_cannot_be_moved_to_where_it_shows(admin, portal):
    assert admin.endpoints.add("a", f"{URL}/key/opensesame").destination == f"{URL}/key/***"
    with pytest.raises(InvalidInput, match="whole URL"):
        portal.endpoints.update("a", url=f"{URL}/shown/***")
    assert portal.endpoints.update("a", url=f"{URL}/v2/key/***").destination.endswith("/key/***")


@pytest.mark.parametrize(
    ("source", "key"), [("events", "#"), ("events", "internal"), ("outbox.system", "order.paid")]
)
def test_a_portal_gets_no_more_internal_events_by_backfill_or_filter(admin, portal, source, key):
    public = {"public": True}
    admin.endpoints.add("a", URL, keys="order.paid", filter=public)
    admin.bindings.add(source, key, endpoint="a")
    widenings = (
        lambda: portal.endpoints.backfill("a"),
        lambda: portal.endpoints.update("a", filter={"total": 1}),
        lambda: portal.endpoints.update("a", filter=None),
    )
    for widen in widenings:
        with pytest.raises(Forbidden, match="uncatalogued"):
            widen()
    portal.endpoints.update("a", filter=public, description="The filter stays.")
    admin.restricted().endpoints.backfill("a")
    admin.bindings.remove(source, key, endpoint="a")
    for widen in widenings:
        widen()


def test_a_test_event_does_not_name_an_endpoint_for_every_tenant(admin):
    endpoints = admin.for_tenant("*").endpoints
    endpoints.add("audit-feed", URL)
    event = admin.restricted().events.get(endpoints.send_test("audit-feed").event_id)
    assert "audit-feed" not in str(event.as_json())
