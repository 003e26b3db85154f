"""Runs a piece of the product until its nth database call, and holds it there.

It can then go on however late, meet an error, or die. A write to many documents is not atomic,
so it can also be held when half done.
"""

import threading
from types import SimpleNamespace
from typing import Literal, NamedTuple

from pymongo.collection import Collection
from pymongo.errors import AutoReconnect

from outbox.store.events import states as events

_READS = ("find", "aggregate", "distinct")
_WRITES = (
    *("insert_many", "update_one", "update_many", "bulk_write", "delete_many"),
    *("find_one_and_update", "update_and_read"),
)
_PATIENCE = 120


class Stop(NamedTuple):
    call: int  # counted from 0
    where: Literal["before", "halfway", "after"] = "before"
    among: tuple[str, ...] = _READS + _WRITES  # the calls that count


def at_write(call, where="before"):
    return Stop(call, where, _WRITES)


class Killed(BaseException):
    """No `except Exception` in the product sees this."""


class Actor(threading.Thread):
    """Only one runs at a time: whoever starts or resumes it waits until it stops or ends."""

    def __init__(self, work, stop=None):
        super().__init__(daemon=True)
        self.result = self.error = None
        self.paused = False
        self._work, self._planned = work, stop
        self._calls = 0
        self._fate = None
        self._may_run, self._came_to_rest = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self._wait()

    def resume(self, fate: Literal["go on", "error", "die"] = "go on"):
        self._fate = fate
        self._may_run.release()
        self._wait()

    def run(self):
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error
        self._came_to_rest.release()

    def call(self, method, collection, *args, **kwargs):
        stop, name = self._planned, method.__name__
        if stop is None or name not in stop.among:
            return method(collection, *args, **kwargs)
        self._calls += 1
        if self._calls <= stop.call:
            return method(collection, *args, **kwargs)
        self._planned = None
        if stop.where == "after" and name in _WRITES:
            result = method(collection, *args, **kwargs)
            self._pause()
            return result
        if stop.where == "halfway" and (halves := _halves(name, args[0])):
            first = method(collection, halves[0], *args[1:], **kwargs)
            self._pause()
            if name == "insert_many":  # a duplicate in the second half would get the wrong index
                raise AutoReconnect("injected")
            return _sum(name, first, method(collection, halves[1], *args[1:], **kwargs))
        self._pause()
        return method(collection, *args, **kwargs)

    def _pause(self):
        self.paused = True
        self._came_to_rest.release()
        self._may_run.acquire()
        self.paused = False
        if self._fate == "die":
            raise Killed
        if self._fate == "error":
            raise AutoReconnect("injected")

    def _wait(self):
        assert self._came_to_rest.acquire(timeout=_PATIENCE), "the actor hangs"
        if self.error and not isinstance(self.error, Killed | AutoReconnect):
            raise self.error


def intercept(monkeypatch):
    def wrap(method):
        def wrapper(collection, *args, **kwargs):
            actor = threading.current_thread()
            if isinstance(actor, Actor) and not collection.name.endswith("pulses"):
                return actor.call(method, collection, *args, **kwargs)
            return method(collection, *args, **kwargs)

        return wrapper

    for name in _READS + _WRITES:
        for owner in (events,) if name == "update_and_read" else (Collection,):
            monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))


def _halves(name, subject):
    if name == "insert_many" and len(subject) > 1:
        return subject[: len(subject) // 2], None
    if name in ("update_many", "delete_many"):
        ids = subject.get("_id", {}).get("$in", ())
        if len(ids) > 1:
            # Every other one, since the server promises no order either.
            return [subject | {"_id": {"$in": some}} for some in (ids[1::2], ids[::2])]
    return None


def _sum(name, *results):
    count = "deleted_count" if name == "delete_many" else "matched_count"
    return SimpleNamespace(**{count: sum(getattr(result, count) for result in results)})
