import base64
from collections import Counter

from standardwebhooks import Webhook

from tests.support.waiting import wait_for

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of test secret!").decode()
EVENTS = 1000


def test_raw_inserts_arrive_exactly_once_and_signed(celery_setup, stack, db, settings, receiver):
    beats = [stack.beat(), stack.beat()]
    add = ("outbox", "endpoint", "add", "shop", receiver.url("/hook"))
    assert stack.run(*add, "--key", "order.*", "--secret", SECRET).wait() == 0
    assert celery_setup.ready()
    assert len(celery_setup.worker_cluster) == 2

    payloads = {f"evt_{n}": f'{{"order": {n}, "total": 19.90}}' for n in range(EVENTS)}
    db.outbox_events.insert_many(
        {"eventId": event_id, "routingKey": "order.paid", "payload": payload, "status": "PENDING"}
        for event_id, payload in payloads.items()
    )
    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == EVENTS, timeout=120)

    assert any(settings.lease_name("poll") in node.logs() for node in celery_setup.worker_cluster)
    assert all(beat.running for beat in beats)
    # A warm stop lets any second send that was under way arrive before we count.
    assert [worker.stop() for worker in stack.workers] == [0, 0]
    assert Counter(request.webhook_id for request in receiver.requests) == Counter(list(payloads))
    for request in receiver.requests:
        assert request.body == payloads[request.webhook_id].encode()
        Webhook(SECRET).verify(request.body, dict(request.headers))
