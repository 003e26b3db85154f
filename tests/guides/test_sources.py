import requests
from stripe import WebhookSignature

from outbox.local.ports import free_port, is_listening
from tests.support.stack import READY
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN


def test_a_reader_books_a_payment_from_stripe_once(guide, stack, db):
    server, view = free_port(), free_port()
    stack.env["OUTBOX_API_TOKEN"] = ADMIN_TOKEN
    # The test has its own servers, so it needs only these two processes of `outbox dev`.
    replace = {"outbox dev": "celery -A tasks worker & outbox serve", "8000": server, "5001": view}
    reader = guide("sources", replace=replace)
    reader.start("outbox dev", until="serving on").wait_for_log(READY)
    stack.beat()
    reader.run("source add")
    assert reader.run("send.py").count("'duplicate': True") == 1
    wait_for(lambda: db.outbox_events.find_one({"status": "DONE"}))
    assert list(db.balances.find()) == [{"_id": "cus_1", "cents": 4900}]
    assert "tracker" in reader.run("outbox apply")

    reader.start("flask").wait_until(lambda: is_listening(view), "listen")
    body = '{"id": "evt_1"}'
    headers = {
        "Stripe-Signature": WebhookSignature.generate_signature_header(body, "whsec_example")
    }
    url = f"http://127.0.0.1:{view}/hooks/stripe"
    assert requests.post(url, body, headers=headers, timeout=60).json()["duplicate"]
    assert requests.post(url, body, timeout=60).status_code == 400
    reader.finish()
