"""The README's walk, with its own commands, and the links of every page."""

import json
import os
import re

import pytest

from outbox.local.ports import free_port
from tests.support.stack import READY, ROOT, Stack
from tests.support.waiting import wait_for

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The README's short examples take these names for granted.
SHOP = """
import os
from celery import Celery
from pymongo import MongoClient
from outbox import Admin, Outbox, handler
from outbox.celery import install

app = Celery("shop", broker=os.environ["OUTBOX_BROKER_URL"])
client = MongoClient(os.environ["OUTBOX_MONGO_URL"], connect=False)
db = client.get_default_database()
tenant = os.environ.get("TENANT", "default")
outbox, admin = Outbox(db, tenant=tenant), Admin.connect().for_tenant(tenant)
order = {"_id": tenant}

@app.task
def send_invoice(number):
    db.sent.insert_one({"invoice": number})
"""


def test_the_walk_leads_to_a_verified_event_in_one_shell(tmp_path):
    walk = (ROOT / "README.md").read_text().partition("## Your first event")[2]
    # The tests' environment is installed and active already: tests/local installs the package.
    walk = re.sub(r"(?m)^.*\.venv/bin/activate.*\n", "", walk).replace("9000", str(free_port()))
    walk = walk.replace(
        "outbox dev", f"outbox dev --port {free_port()} --flower-port {free_port()}"
    )
    start, publish, stop = re.findall(r"```sh\n(.*?)```", walk, re.DOTALL)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    os.mkfifo(tmp_path / "keyboard")
    with Stack(tmp_path, {"PYTHONPATH": None}) as stack:
        shell = stack.run("bash", "-e", "keyboard")
        with (tmp_path / "keyboard").open("w", buffering=1) as keyboard:
            keyboard.write(start)
            shell.wait_for_log("The outbox is running")
            keyboard.write(publish)
            shell.wait_for_log("""verified evt_1 b'{"_id":42,"total":"19.90"}'""")
            keyboard.write(f"{stop}wait $dev\n")
        assert shell.wait() == 0, shell.log
        assert "order.paid" in shell.log.partition("verified evt_1")[2]


def test_the_three_ways_in_for_two_tenants(stack, db, receiver):
    page = (ROOT / "README.md").read_text()
    publish, webhook, task, handler = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    install, enqueue = task.split("\n\n")
    (stack.folder / "shop.py").write_text("\n".join([SHOP, install, handler]))
    worker = stack.run("celery", "-A", "shop", "worker", "--concurrency", "1")
    worker.wait_for_log(READY)

    tenants = ["acme", "default"]
    for tenant in tenants:
        db.invoices.delete_many({})  # The example's invoice always has the id 7.
        add = webhook.replace("https://shop.example/hook", receiver.url(f"/{tenant}"))
        script = "\n".join(["from shop import *", add, publish, enqueue])
        assert stack.run("python", "-c", script, TENANT=tenant).wait() == 0

    wait_for(lambda: db.outbox_events.distinct("status", {"routingKey": "order.paid"}) == ["DONE"])
    assert sorted(row["order"] for row in db.ledger.find()) == tenants
    assert sorted((one.path, json.loads(one.body)["_id"]) for one in receiver.requests) == [
        (f"/{tenant}", tenant) for tenant in tenants
    ]
    wait_for(lambda: db.sent.count_documents({"invoice": 7}) == 2)


def test_the_table_names_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"\((docs/[^)#]*)", table)) == pages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
