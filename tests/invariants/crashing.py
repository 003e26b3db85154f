"""Named in OUTBOX_HANDLERS, it makes its worker kill itself at the boundary in CRASH_AT."""

import os
import signal

from outbox.broker.publisher import KombuPublisher
from outbox.store.deliveries import Deliveries
from outbox.store.events import Events
from outbox.store.runs import Runs
from outbox.store.stale import Stale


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
    "claim": lambda: _after(Events, "claim", lambda result: result[0]),
    "fan-out": lambda: _after(Deliveries, "insert"),
    "publish": lambda: _after(KombuPublisher, "publish"),
    "start": lambda: _after(Runs, "start", bool),
    "post": lambda: _before(Runs, "record_attempts"),
    "republish": lambda: _before(Stale, "mark"),
}[os.environ["CRASH_AT"]]()
