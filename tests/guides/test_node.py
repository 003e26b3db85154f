import re
import shutil

import pytest
import requests

from outbox.local.ports import free_port
from tests.support.stack import ROOT
from tests.support.waiting import wait_for

PAGE = (ROOT / "docs/guides/node.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.skipif(not shutil.which("npm"), reason="Node and npm are not on PATH")
def test_mongoose_publishes_and_node_verifies(guide, db):
    port = free_port()
    dev = f"outbox dev --port {free_port()} --flower-port {free_port()}"
    page = guide("node", replace={"9000": port, "outbox dev": dev})
    page.run("npm install", npm_config_audit="false", npm_config_fund="false")
    page.start("outbox dev", until="The outbox is running")
    receiver = page.start("receiver.js", until="listening")
    assert "aborted: order 2" in page.run("producer.js")
    page.finish()

    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == 2)
    assert receiver.log.partition("listening\n")[2] == blocks("text")[0]
    first, second = db.outbox_events.find(sort=[("_id", 1)])
    assert first["seq"].time > 0
    assert first["seq"] < second["seq"]
    assert db.orders.distinct("_id") == [1]
    assert requests.post(f"http://127.0.0.1:{port}/hook", "{}").status_code == 401


def test_the_page_quotes_the_example():
    source = "".join(file.read_text() for file in (ROOT / "examples/node").glob("*.js"))
    for excerpt in blocks("js"):
        assert " ".join(excerpt.split()) in " ".join(source.split())
