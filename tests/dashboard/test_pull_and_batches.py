import json
import os
import subprocess

from tests.dashboard.test_portal import OPERATORS_WORDS, enter
from tests.dashboard.visitor import Visitor
from tests.manage.helpers import only


def test_a_customer_makes_a_pull_endpoint_and_runs_the_code_that_is_shown(site, acme, drain):
    form = enter(site, acme).follow("Add an endpoint").follow("Fetch the events instead")
    assert "at least one" in form.press("Add the endpoint", 400).text.lower()
    added = form.press("Add the endpoint", keys="order.paid")
    acme.events.publish("order.paid", {}, event_id="one")
    drain()
    page = added.follow("Go to the endpoint")
    assert not OPERATORS_WORDS.search(form.text + added.text + page.text)
    receive, ack = added.html.select_one("#code").text.split("\n\n")
    env = {"PATH": os.environ["PATH"], "PULL_SECRET": added.texts("#secret")[0]}
    (message,) = json.loads(subprocess.check_output(["sh", "-c", receive], env=env))["messages"]
    subprocess.check_output(["sh", "-c", ack], env=env | {"RECEIPT": message["receipt"]})
    assert acme.events.get("one").status == "DONE"
    page.follow("Edit").press("Save", description="Behind our firewall")
    assert only(acme.endpoints.list()).description == "Behind our firewall"


def test_a_token_controls_a_pull_endpoint_that_another_exchange_feeds(site, acme):
    acme.exchanges.add("internal")
    acme.endpoints.add_pull("app", keys="#", source="internal", portal=True)
    enter(site, acme).follow("app").follow("Edit").press("Save", description="Ours")
    tenant = Visitor(site).sign_in(acme.tokens.create().token)
    tenant.open("/ui/endpoints/acme/app").press("Pause")
    shown = acme.endpoints.get("app")
    assert (shown.description, shown.state) == ("Ours", "paused")


def test_staff_add_edit_and_rotate_a_pull_endpoint(operator, admin):
    form = operator.open("/ui/endpoints/new").follow("Fetch the events instead")
    added = form.press("Add the endpoint", name="app", keys="#")
    assert added.texts("#secret") == [admin.endpoints.secret("app")]
    page = added.follow("Go to the endpoint").follow("Edit").press("Save", timeout="2m")
    assert admin.endpoints.get("app").timeout == "2m"
    assert page.press("Rotate secret").texts("#secret") != added.texts("#secret")


def test_a_customer_turns_batches_on_and_off(site, acme, receiver):
    form = enter(site, acme).follow("Add an endpoint")
    added = form.press("Add the endpoint", name="a", url=receiver.url(), keys="#")
    page = added.follow("Go to the endpoint")
    assert only(acme.endpoints.list()).batch is None
    page = page.follow("Edit").press("Save", **{"batch.size": "100"})
    assert only(acme.endpoints.list()).batch["size"] == 100
    page.follow("Edit").press("Save", **{"batch.size": ""})
    assert only(acme.endpoints.list()).batch is None
