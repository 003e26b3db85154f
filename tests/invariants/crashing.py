"""Named in OUTBOX_HANDLERS, it makes its worker kill itself at the boundary in CRASH_AT."""

import os
import signal

from outbox.celery.transport.publisher import KombuPublisher
from outbox.store.deliveries.attempts import Attempts
from outbox.store.deliveries.states import DeliveryStates
from outbox.store.events.claiming import EventClaimer


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


def _before(owner, name):
    assert hasattr(owner, name)
    setattr(owner, name, _die)


def _after(owner, name, did_something=lambda result: True):
    method = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = method(*args, **kwargs)
        return _die() if did_something(result) else result

    setattr(owner, name, wrapper)


{
    "claim": lambda: _after(EventClaimer, "claim"),
    "fan-out": lambda: _after(DeliveryStates, "insert_if_new"),
    "publish": lambda: _after(KombuPublisher, "publish"),
    "start": lambda: _after(DeliveryStates, "start_if_claimed", bool),
    "post": lambda: _before(Attempts, "record"),
    "republish": lambda: _before(DeliveryStates, "refresh_if_reserved"),
}[os.environ["CRASH_AT"]]()
