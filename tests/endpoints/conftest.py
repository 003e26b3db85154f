import asyncio
import uuid
from datetime import UTC, datetime
from ipaddress import ip_network

import pytest
import uvloop

from outbox.endpoints.kinds import Target
from outbox.endpoints.webhook.sender import WebhookSender
from outbox.endpoints.webhook.spec import webhook_target
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.event import Event
from outbox.security import SecretBox
from outbox.settings import Settings

KEY = "a key for the senders' tests and nothing else"
LOOPBACK = (ip_network("127.0.0.0/8"),)


class Rig:
    """Runs one sender on its own loop, for tests that are not async."""

    def __init__(self, runner, sender_class, settings):
        self.run = runner.run
        self.box = SecretBox.from_settings(settings)

        async def make():
            return sender_class(settings, self.box)

        self.sender = self.run(make())

    def endpoint(self, target, kind=Kind.WEBHOOK, **options):
        if not isinstance(target, Target):
            target = webhook_target(target, allow_networks=LOOPBACK, **options)
        id = uuid.uuid4().hex[:24]
        return Endpoint(id, "default", "shop", kind, target.shown, self.box.seal(id, target.secret))

    def sending(self, endpoint, now=None, **fields):
        event = Event(**{"event_id": "evt_1", "routing_key": "order.paid", "body": b"{}"} | fields)
        return self.sender.send(endpoint, event, now or datetime.now(UTC))

    def send(self, endpoint, now=None, **fields):
        endpoint = endpoint if isinstance(endpoint, Endpoint) else self.endpoint(endpoint)
        return self.run(self.sending(endpoint, now, **fields))

    def send_at_once(self, endpoint, count):
        async def burst():
            return await asyncio.gather(*(self.sending(endpoint) for _ in range(count)))

        return self.run(burst())


@pytest.fixture
def make_rig():
    rigs = []
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:

        def make(sender_class=WebhookSender, **overrides):
            settings = Settings(**{"secret_key": KEY, "allow_networks": LOOPBACK} | overrides)
            rigs.append(Rig(runner, sender_class, settings))
            return rigs[-1]

        yield make
        for rig in rigs:
            runner.run(rig.sender.close())


@pytest.fixture
def rig(make_rig):
    return make_rig()
