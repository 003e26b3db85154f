"""A node's candidacy in a strategic election. It decides who asks; the lease decides who runs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from outbox.errors import ConfigurationError
from outbox.leader.backend import MAX_CANDIDATES, Candidate, CandidateRegistry
from outbox.leader.lease import RENEW_AFTER_SHARE
from outbox.leader.options import ElectionOptions
from outbox.leader.outcomes import BackendError, backend_call
from outbox.threads import start_thread

log = logging.getLogger("outbox.leader")


class Candidacy:
    def __init__(self, options: ElectionOptions) -> None:
        if options.policy is None:
            raise ConfigurationError(
                f"{options.name!r} has no candidates: give the election a policy"
            )
        self._options = options
        self._policy = options.policy
        self._registry = cast(CandidateRegistry, options.backend)

    def is_chosen(self) -> bool:
        """Register, and say whether the policy puts this node among the leaders."""
        chosen = self._policy(self.register())[: self._options.slots]
        return any(each.node == self._options.node for each in chosen)

    def register(self, succeeded: bool | None = None) -> list[Candidate]:
        name, node = self._options.name, self._options.node
        with backend_call(f"register for {name!r}"):
            candidates = self._registry.register(
                name, node=node, candidate_time=self._options.candidate_time, succeeded=succeeded
            )
        if len(candidates) >= MAX_CANDIDATES and all(each.node != node for each in candidates):
            raise BackendError(
                f"{name!r} already has {MAX_CANDIDATES} candidates: use fewer node labels"
            )
        return candidates

    def try_register(self, succeeded: bool | None = None) -> None:
        try:
            self.register(succeeded)
        except BackendError as error:
            log.debug("%s", error)

    def candidates(self) -> list[Candidate]:
        with backend_call(f"list the candidates for {self._options.name!r}"):
            return self._registry.candidates(self._options.name)

    def keep_registered(self, stop: threading.Event) -> threading.Thread:
        def refresh() -> None:
            while not stop.wait(self._options.candidate_time * RENEW_AFTER_SHARE):
                self.try_register()

        return start_thread("outbox-candidacy", refresh)

    @contextmanager
    def registered(self) -> Iterator[None]:
        self.register()
        stop = threading.Event()
        thread = self.keep_registered(stop)
        try:
            yield
        finally:
            stop.set()
            thread.join()  # A refresh in flight would undo the withdrawal.
            self.try_withdraw()

    def try_withdraw(self) -> None:
        try:
            with backend_call(f"withdraw from {self._options.name!r}"):
                self._registry.withdraw(self._options.name, node=self._options.node)
        except BackendError as error:
            log.warning("%s; the candidacy will expire by itself", error)
