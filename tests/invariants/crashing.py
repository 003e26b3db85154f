"""Named in OUTBOX_HANDLERS, it makes its worker kill itself at the boundary in CRASH_AT."""

import os
import signal

from outbox.celery.transport.publisher import KombuPublisher
from outbox.delivery import engine
from outbox.store.deliveries.states import DeliveryStates
from outbox.store.events.claiming import EventClaimer


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


def _before(owner, name):
    assert hasattr(owner, name)
    setattr(owner, name, _die)


def _after(owner, name, did_something=lambda args, result: True):
    method = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = method(*args, **kwargs)
        return _die() if did_something(args, result) else result

    setattr(owner, name, wrapper)


{
    "claim": lambda: _after(EventClaimer, "claim"),
    "fan-out": lambda: _after(DeliveryStates, "insert_if_new", lambda args, _: args[1]),
    # A worker whose heartbeat is late returns its messages, even if it has none.
    "publish": lambda: _after(KombuPublisher, "publish", lambda args, errors: args[1]),
    "start": lambda: _after(DeliveryStates, "start_if_claimed", lambda args, started: started),
    # The writes of `record` overlap, so a death in one of them would race with the others.
    "post": lambda: _before(engine, "record"),
    "republish": lambda: _before(DeliveryStates, "refresh_if_reserved"),
}[os.environ["CRASH_AT"]]()
