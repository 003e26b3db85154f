from standardwebhooks import Webhook

from outbox.local.ports import free_port
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, Server


def test_a_reader_consumes_a_pull_endpoint_and_listens_to_it(guide, settings, receiver, drain, db):
    def wait_until_done(count):
        wait_for(lambda: drain() and db.outbox_events.count_documents({"status": "DONE"}) == count)

    server = Server(settings.changed(api_token=ADMIN_TOKEN))
    try:
        reader = guide("pull", replace={"8000": server.client(None).port, "9000": receiver.port})
        reader.run("add-pull")
        consumer = reader.start("consume.py")
        wait_until_done(1)
        assert consumer.log == 'order.paid {"order": 1}\n'
        consumer.kill()
        receiver.respond = lambda request: 200 if receiver.requests[1:] else 500
        listener = reader.start("outbox listen", until="whsec_")
        wait_until_done(2)
        reader.finish()
        listener.kill()
    finally:
        server.stop()
    webhook = Webhook(listener.log.partition("with: ")[2].split()[0])
    bodies = [webhook.verify(one.body, dict(one.headers)) for one in receiver.requests]
    assert bodies == [{"order": 2}] * 2


def test_a_reader_receives_a_batch(guide, drain):
    reader = guide("batches", replace={"9000": free_port()})
    reader.run("endpoint add")
    lake = reader.start("flask", until="Running on")
    reader.run("outbox publish")
    assert len(drain().succeeded) == 1
    assert 'page.viewed {"path": "/"}' in lake.log
    reader.finish()
