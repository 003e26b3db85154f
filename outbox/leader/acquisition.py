"""One call's attempts to get the lease, shared by the blocking and the asyncio forms."""

import logging
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from outbox.leader.backend import LeaseBackend
from outbox.leader.candidacy import Candidacy
from outbox.leader.leadership import Leadership
from outbox.leader.lease import monotonic
from outbox.leader.metrics import Reporter
from outbox.leader.options import ElectionOptions
from outbox.leader.outcomes import BackendError, backend_call

log = logging.getLogger("outbox.leader")


class Acquisition:
    """The caller calls `step` until it returns None, reads `leadership`, and must `close`."""

    def __init__(
        self,
        backend: LeaseBackend,
        options: ElectionOptions,
        report: Reporter,
        candidacy: Candidacy | None,
    ) -> None:
        self._backend = backend
        self._options = options
        self._report = report
        self._candidacy = candidacy
        # Every try uses the same owner, so that a grant whose answer was lost is found again.
        self._owner = uuid.uuid4().hex
        self._give_up_at = monotonic() + options.wait_time
        self.leadership: Leadership | None = None
        report("attempt")

    @contextmanager
    def leading(self) -> Iterator[Leadership | None]:
        """Wait for the decision, and lead during the block. Yield None if another node leads."""
        try:
            while (pause := self.step()) is not None:
                time.sleep(pause)
            if self.leadership is None:
                yield None
                return
            with self.leadership.acting():
                yield self.leadership
        finally:
            self.close()

    def step(self) -> float | None:
        """Try once. Return the seconds to wait before the next try, or None once it is decided."""
        try:
            self._try()
        except Exception as error:
            if isinstance(error, BackendError) and (pause := self._pause()):
                return pause
            log.debug("the election for %r failed: %s", self._options.name, error)
            self._report("failed")
            raise
        if self.leadership:
            return None
        if pause := self._pause():
            return pause
        log.debug("skipped %r: another node leads", self._options.name)
        self._report("skipped")
        return None

    def close(self) -> None:
        if self.leadership:
            self.leadership.close()

    def _try(self) -> None:
        options = self._options
        if self._candidacy and not self._candidacy.is_chosen():
            return
        asked_at = monotonic()
        with backend_call(f"acquire the lease {options.name!r}"):
            grant = self._backend.acquire(
                options.name,
                slots=options.slots,
                owner=self._owner,
                node=options.node,
                lease_time=options.lease_time,
            )
        if grant is None:
            return
        self.leadership = Leadership(
            self._backend, options, self._report, self._candidacy, grant, asked_at
        )
        try:
            self.leadership.open()
        except Exception:
            self.close()
            self.leadership = None
            self._owner = uuid.uuid4().hex
            raise

    def _pause(self) -> float:
        left = max(0.0, self._give_up_at - monotonic())
        return min(left, self._options.retry_interval * random.uniform(0.5, 1))
