"""A production poller that lives through a history, with its commands run on the test's actors."""

from collections import deque
from concurrent.futures import Executor
from functools import partial

from outbox.dispatch.dispatcher import Dispatcher
from tests.invariants.rig import CAPACITY


class Poller(Executor):
    """While one actor is held in a command, another goes on with the rest, as threads would."""

    def __init__(self, rig, partition, node=0):
        self.node, self.publisher = node, rig.broker
        self.has_lease, self.is_dead = True, False
        self._commands = deque()
        self.dispatcher = Dispatcher(
            rig.store,
            rig.settings,
            self,
            lambda: CAPACITY,
            partition,
            lease_lost=lambda: not self.has_lease,
            threads=self,
        )

    def submit(self, fn, /, *args):
        self._commands.append(partial(fn, *args))

    def publish(self, claims):
        return self.publisher.publish(claims)

    def work(self):
        while not self.is_dead:
            self.dispatcher.step()
            if not self._commands:
                return
            self._commands.popleft()()
