"""A leader that loads this module takes a second to call its successor, as over a slow network."""

import time

from outbox.dispatch.poller import Poller

_call_successor = Poller.call_successor


def call_slowly(self):
    time.sleep(1)
    _call_successor(self)


Poller.call_successor = call_slowly
