import shutil

import pytest

from tests.support.stack import ROOT
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="Node and npm are not on PATH")
def test_a_generated_client_compiles_strictly_publishes_and_drains(api, stack, start, db):
    for name in ("package.json", "client.ts"):
        shutil.copy(ROOT / "examples/typescript" / name, stack.folder)
    script = "npm install --no-audit --no-fund && npm run generate && npm start"
    client = stack.run("sh", "-c", script, OUTBOX=api.url, TOKEN=ADMIN_TOKEN)
    wait_for(lambda: db.outbox_events.find_one() or not client.running, 180)
    start()
    assert client.wait(180) == 0, client.log
    states = ("placed", "paid", "shipped")
    assert client.log.splitlines()[-3:] == [f'order.{one} {{"state":"{one}"}}' for one in states]
    assert db.outbox_deliveries.count_documents({"status": "DONE"}) == 3
