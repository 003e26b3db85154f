import itertools
import urllib.request
from signal import SIGTERM

from outbox import Outbox
from outbox.local.ports import free_port, is_listening
from tests.migration.released import source_of
from tests.support.stack import READY
from tests.support.waiting import wait_for

OLD_PROGRAM = """
from outbox import Admin
admin = Admin.connect()
admin.endpoints.add("hook", "{url}", keys=["#"])
admin.events.publish("order.paid", event_id="old")
print(admin.tokens.create("shop", scopes=["publish"]).token)
"""


def test_no_publish_fails_while_the_last_release_is_upgraded(guide, stack, db, receiver, tmp_path):
    old = {"PYTHONPATH": source_of("0.2", tmp_path / "old")}
    old_worker, old_beat = stack.worker(**old), stack.beat(**old)
    program = stack.run("python", "-c", OLD_PROGRAM.format(url=receiver.url()), **old)
    assert program.wait() == 0
    page, port, ids = guide("upgrade"), free_port(), ["old"]
    numbers = itertools.count()

    def publish():
        """A program that has just started publishes, and so does a client of the HTTP API."""
        ids.append(Outbox(db).publish("order.paid", event_id=f"library-{next(numbers)}"))
        ids.append(f"http-{next(numbers)}")
        body = f'{{"routingKey": "order.paid", "eventId": "{ids[-1]}"}}'.encode()
        token = program.log.split()[-1]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        url = f"http://127.0.0.1:{port}/api/v1/events"
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).close()

    server = stack.run("outbox", "serve", "--port", port, OUTBOX_API_TOKEN="t" * 32)
    server.wait_until(lambda: is_listening(port), "listen")
    publish()
    receiver.wait_for(3)  # The old worker delivers what the new release has published.

    init = page.start("outbox init", until=f":{old_worker.pid}")
    worker = page.start("worker", until="another process is migrating")
    publish()
    assert init.running
    assert READY not in worker.log
    for process in (old_worker, old_beat):
        process.signal(SIGTERM)
    publish()
    assert (old_worker.wait(), init.wait()) == (0, 0)
    page.start("beat")
    worker.wait_for_log(READY)
    publish()

    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == len(ids))
    assert sorted(request.webhook_id for request in receiver.requests) == sorted(ids)
    wait_for(lambda: db.outbox_pulses.count_documents({"worker": {"$regex": "^celery"}}) == 3)
    page.run("outbox doctor")
    page.finish()
    late = stack.worker(**old)
    assert late.wait() != 0
    assert "format version 2" in late.log
