"""One call's tries for the lease. The blocking and asyncio forms differ only in how they wait."""

import logging
import random
import uuid

from outbox.leader.backend import LeaseBackend
from outbox.leader.candidacy import Candidacy
from outbox.leader.errors import BackendError, asking_backend
from outbox.leader.lease import monotonic
from outbox.leader.metrics import Reporter
from outbox.leader.rules import Rules
from outbox.leader.term import Term

log = logging.getLogger("outbox.leader")


class Contest:
    """Call `step` until it returns None, then read `term`. Always `close`."""

    def __init__(
        self, backend: LeaseBackend, rules: Rules, report: Reporter, candidacy: Candidacy | None
    ) -> None:
        self._backend = backend
        self._rules = rules
        self._report = report
        self._candidacy = candidacy
        # The same for every try, so that a grant whose answer was lost is found again.
        self._owner = uuid.uuid4().hex
        self._give_up_at = monotonic() + rules.wait_time
        self.term: Term | None = None
        report("attempt")

    def step(self) -> float | None:
        """Try once. Return the seconds to wait before the next try, or None once it is decided."""
        try:
            self._try()
        except Exception as error:
            if isinstance(error, BackendError) and (pause := self._pause()):
                return pause
            log.debug("the election for %r failed: %s", self._rules.name, error)
            self._report("failed")
            raise
        if self.term:
            return None
        if pause := self._pause():
            return pause
        log.debug("skipped %r: another node leads", self._rules.name)
        self._report("skipped")
        return None

    def close(self) -> None:
        if self.term:
            self.term.close()

    def _try(self) -> None:
        rules = self._rules
        if self._candidacy and not self._candidacy.is_chosen():
            return
        asked_at = monotonic()
        with asking_backend(f"acquire the lease {rules.name!r}"):
            grant = self._backend.acquire(
                rules.name,
                slots=rules.slots,
                owner=self._owner,
                node=rules.node,
                lease_time=rules.lease_time,
            )
        if grant is None:
            return
        self.term = Term(self._backend, rules, self._report, self._candidacy, grant, asked_at)
        try:
            self.term.open()
        except Exception:
            self.close()
            self.term = None
            self._owner = uuid.uuid4().hex
            raise

    def _pause(self) -> float:
        left = max(0.0, self._give_up_at - monotonic())
        return min(left, self._rules.retry_interval * random.uniform(0.5, 1))
