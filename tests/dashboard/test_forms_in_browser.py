"""Reload, Back, an ended session, a phone and a keyboard, in headless Chromium."""

from datetime import UTC, datetime

from playwright.sync_api import expect

from tests.dashboard.test_browser import CUT_OFF, sign_in
from tests.web.server import ADMIN_TOKEN


def link_of(site, tenant):
    return tenant.tokens.create_portal_link(base_url=site).url


def test_reload_and_back_repeat_nothing_and_show_no_error_page(page, site, acme, receiver):
    page.goto(link_of(site, acme))
    page.get_by_role("link", name="Add an endpoint").click()
    page.get_by_label("URL").fill(receiver.url())
    page.get_by_role("button", name="Add the endpoint").click()
    expect(page.get_by_role("alert")).to_have_text("Tick at least one event type.")
    page.get_by_role("checkbox", name="order.paid").check()
    page.get_by_role("button", name="Add the endpoint").click()
    secret, address = page.locator("#secret").inner_text(), page.url
    page.reload()
    expect(page.locator("#secret")).to_have_text(secret)
    page.get_by_role("link", name="Go to the endpoint").click()
    page.go_back()
    expect(page.locator("#secret")).to_have_text(secret)
    page.go_back()
    expect(page.get_by_role("heading", name="Add an endpoint")).to_be_visible()
    assert len(acme.endpoints.list().items) == 1

    page.context.clear_cookies(name="outbox_portal_reveal")
    page.goto(address)
    expect(page.get_by_role("button", name="Reveal")).to_be_visible()
    assert secret not in page.content()


def test_what_was_typed_outlives_the_session(page, site, acme, db, receiver):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    page.goto(link_of(site, acme))
    page.goto(f"{site}/portal/acme/endpoints/shop/edit")
    page.get_by_role("checkbox", name="order.paid").uncheck()
    page.get_by_role("checkbox", name="refund.issued").check()
    db.outbox_tokens.update_many({}, {"$set": {"expiresAt": datetime(2020, 1, 1, tzinfo=UTC)}})
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("What you typed comes back")).to_be_visible()
    acme.endpoints.update("shop", description="From another tab")
    page.goto(link_of(site, acme))
    page.goto(f"{site}/portal/acme/endpoints/shop/edit")
    expect(page.get_by_text("It is not saved yet")).to_be_visible()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("The changes are saved")).to_be_visible()
    assert [one.key for one in acme.bindings.list()] == ["refund.issued"]

    transform = "\n{{ payload }}"
    acme.endpoints.update("shop", transform=transform)
    sign_in(page, site)
    page.goto(f"{site}/ui/endpoints/acme/shop/edit")
    page.get_by_label("Transform", exact=True).press_sequentially("{% comment %}{% endcomment %}")
    typed = page.get_by_label("Transform", exact=True).input_value()
    page.get_by_text("Headers and method").click()
    page.get_by_label("Headers", exact=True).fill("Authorization: Bearer hush")
    pasted = "-----BEGIN PRIVATE KEY-----hush"
    page.locator("[name='tls.client_cert']").evaluate("(field, text) => field.value = text", pasted)
    page.context.clear_cookies(name="outbox_session")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("API token").fill(ADMIN_TOKEN)
    assert "hush" not in page.evaluate("JSON.stringify(sessionStorage)")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_label("Transform", exact=True)).to_have_value(typed)
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("The changes are saved")).to_be_visible()
    saved = acme.endpoints.get("shop")
    assert (saved.transform, saved.description) == (typed, "From another tab")
    assert transform in typed
    assert page.evaluate("sessionStorage.length") == 0


def test_a_customer_needs_only_a_phones_width_and_a_keyboard(page, site, acme, receiver, drain):
    def tab_to(role, name):
        target = page.get_by_role(role, name=name, exact=role != "checkbox").first
        expect(target).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url
        assert page.evaluate(CUT_OFF) == [], page.url
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("one => one.matches(':focus-visible')"):
                return page.keyboard
        raise AssertionError(f"the keyboard does not reach {name}")

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(link_of(site, acme))
    assert not page.locator(".bar nav").evaluate("one => one.scrollWidth > one.clientWidth")
    tab_to("link", "Guide").press("Enter")
    expect(page.get_by_role("heading", name="Receiving events")).to_be_visible()
    tab_to("link", "Endpoints").press("Enter")
    tab_to("link", "Add an endpoint").press("Enter")
    tab_to("textbox", "URL").insert_text(receiver.url("/" + "a/" * 100))
    tab_to("checkbox", "order.paid").press("Space")
    page.keyboard.press("Enter")
    expect(page.locator("#secret")).to_be_visible()
    receiver.respond = lambda request: 400
    acme.events.publish("order.paid", event_id="e" * 200)
    drain(retries=5)
    tab_to("link", "Go to the endpoint").press("Enter")
    tab_to("button", "Send all now…").press("Enter")
    tab_to("button", "Send all now").press("Enter")
    expect(page.get_by_text("Queued to be sent again: 1.")).to_be_visible()


def test_the_owner_chooses_the_theme_and_not_the_visitors_system(page, serve, acme):
    page.emulate_media(color_scheme="dark")
    light, dark = "rgb(246, 247, 249)", "rgb(14, 16, 22)"
    for settings, background in (({}, light), ({"portal_theme": "system"}, dark)):
        page.goto(link_of(serve(**settings).url, acme))
        expect(page.locator("body")).to_have_css("background-color", background)
