from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from outbox.local.demo.receiver import Receiver


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        ([("evt_01", "{}", "{}")], None),
        ([], "evt_01 arrived 0 times, not 1"),
        ([("evt_01", "{}", "{}")] * 2, "evt_01 arrived 2 times, not 1"),
        ([("evt_01", "[]", "[]")], "evt_01 arrived with another body"),
        ([("evt_01", "{}", "[]")], "evt_01 arrived with a bad signature"),
        ([("evt_01", "{}", "{}"), ("x", "{}", "{}")], "'x' arrived but was never committed"),
    ],
)
def test_the_demo_notices_what_is_wrong(sent, problem):
    now = datetime.now(UTC)
    with Receiver() as receiver:
        for event_id, body, signed_body in sent:
            headers = {
                "webhook-id": event_id,
                "webhook-timestamp": str(int(now.timestamp())),
                "webhook-signature": Webhook(receiver.secret).sign(event_id, now, signed_body),
            }
            receiver.take(headers, body.encode())
        assert receiver.problems({"evt_01": "{}"}) == ([problem] if problem else [])
