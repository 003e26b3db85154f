"""One call's way through an election: trying for the lease, acting under it, and releasing it."""

import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from outbox.leader.backend import Grant
from outbox.leader.candidacy import Candidacy
from outbox.leader.lease import (
    CURRENT,
    MAX_SLEEP_SECONDS,
    RENEW_AFTER_SHARE,
    RETRY_AFTER_SHARE,
    Lease,
    monotonic,
)
from outbox.leader.metrics import TALLY
from outbox.leader.options import ElectionOptions
from outbox.leader.outcomes import BackendError, Elected, LeaseLost, T, backend_call
from outbox.threads import start_thread

log = logging.getLogger("outbox.leader")


class Term:
    """Use `leading`. The asyncio form calls `step`, `acting` and `close` itself."""

    def __init__(self, options: ElectionOptions) -> None:
        self._options = options
        self._report = options.report
        self._candidacy = Candidacy(options) if options.policy else None
        # Every try uses the same owner, so that a grant whose answer was lost is found again.
        self._owner = uuid.uuid4().hex
        self._give_up_at = monotonic() + options.wait_time
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._loss_noted = threading.Lock()
        self._candidacy_thread: threading.Thread | None = None
        self._succeeded = self._resigned = False
        self.started = False
        self.lease: Lease | None = None
        self._report("attempt")

    @contextmanager
    def leading(self) -> Iterator[Lease | None]:
        """Wait for the decision, and lead during the block. Yield None if another node leads."""
        try:
            while pause := self.step():
                time.sleep(pause)
            if self.lease is None:
                yield None
                return
            with self.acting(self.lease):
                yield self.lease
        finally:
            self.close()

    def step(self) -> float:
        """Try once. Return the seconds to wait before the next try, or 0 once it is decided."""
        try:
            self._acquire()
        except Exception as error:
            if isinstance(error, BackendError) and (pause := self._pause()):
                return pause
            log.debug("the election for %r failed: %s", self._options.name, error)
            self._report("failed")
            raise
        if self.lease:
            return 0
        if not (pause := self._pause()):
            log.debug("skipped %r: another node leads", self._options.name)
            self._report("skipped")
        return pause

    @contextmanager
    def acting(self, lease: Lease) -> Iterator[None]:
        """Run the action in this block, where `current_lease()` returns its lease."""
        self._announce(self._grant)
        began, outer = monotonic(), CURRENT.get()
        try:
            lease.check()  # The process, or its event loop, may have stalled since the grant.
            self.started = True
            CURRENT.set(lease)
            TALLY.leases.add(lease)
            yield
            self._succeeded = True
        except Exception:
            self._report("failed")
            raise
        finally:
            TALLY.leases.discard(lease)
            # `reset` would fail here: a web framework may leave the block in another context.
            CURRENT.set(outer)
            if lease.lost and not self._resigned:
                self._note_loss(lease)
            # Renewal stops now, so the lease runs out even if the release never gets its turn.
            self._step_down(lease)
            if self.started:
                self._report("body_duration", monotonic() - began)

    def resign(self) -> None:
        """Tell the action to stop. The slot stays taken until `close`, or until it expires."""
        if lease := self.lease:
            self._resigned = not lease.lost
            self._step_down(lease)

    def close(self) -> None:
        """Give the slot back. A failure here never replaces the action's own result."""
        # A child that the action forked may be unwinding. The lease is its parent's.
        if self.lease is None or os.getpid() != self._pid:
            return
        self._step_down(self.lease)
        if self._candidacy and self.started:
            # The outcome is stored before the release, so that it counts for the next winner.
            self._candidacy.try_register(self._succeeded)
        if self._release() is False and self.started:
            self._note_loss(self.lease, "the backend no longer had it under this owner")
        if self._candidacy_thread:
            self._candidacy_thread.join()  # A refresh in flight would undo a later withdrawal.

    def result(self, value: T) -> Elected[T]:
        holder, lost = self._grant.holder, self._loss_noted.locked()
        return Elected(value, slot=holder.slot, fencing_number=holder.fencing_number, lost=lost)

    def _acquire(self) -> None:
        options = self._options
        if self._candidacy and not self._candidacy.is_chosen():
            return
        asked_at = monotonic()
        with backend_call(f"acquire the lease {options.name!r}"):
            grant = options.backend.acquire(
                options.name,
                slots=options.slots,
                owner=self._owner,
                node=options.node,
                lease_time=options.lease_time,
            )
        if grant is None:
            return
        self._grant = grant
        if monotonic() - asked_at > options.lease_time * RENEW_AFTER_SHARE:
            asked_at = self._confirm()
        self.lease = self._lease_from(asked_at)
        if options.renew:
            start_thread("outbox-lease", self._renew, self.lease, asked_at)
        if self._candidacy:
            self._candidacy_thread = self._candidacy.keep_registered(self._closed)

    def _confirm(self) -> float:
        """Renew a grant that was slow, as on a new connection. Return when that was asked for."""
        options, asked_at = self._options, monotonic()
        try:
            with backend_call(f"confirm the lease {options.name!r}"):
                renewed = options.backend.renew(self._grant.holder, lease_time=options.lease_time)
            if renewed and not self._lease_from(asked_at).lost:
                return asked_at
            raise BackendError(
                f"the lease {options.name!r} ran out before the backend had answered: "
                "raise lease_time"
            )
        except Exception:
            self._release()
            self._owner = uuid.uuid4().hex
            raise

    def _lease_from(self, asked_at: float) -> Lease:
        backend, lease_time = self._options.backend, self._options.lease_time
        return Lease(backend, self._grant.holder, lease_time=lease_time, asked_at=asked_at)

    def _renew(self, lease: Lease, asked_at: float) -> None:
        """Renew until the lease ends. An error is retried for as long as the lease lasts."""
        lease_time = self._options.lease_time
        due = asked_at + lease_time * RENEW_AFTER_SHARE
        while not lease._sleep(due - monotonic()):
            due = monotonic() + lease_time * RENEW_AFTER_SHARE
            try:
                lease.extend()
            except LeaseLost:
                break
            except BackendError as error:
                log.debug("%s", error)
                due = monotonic() + min(lease_time * RETRY_AFTER_SHARE, MAX_SLEEP_SECONDS)
        if not self._closed.is_set():
            self._note_loss(lease)

    def _release(self) -> bool | None:
        """Return whether the slot was still ours, or None if the backend did not say."""
        min_hold = self._options.min_hold if self.started else 0.0
        try:
            # A renewal may still be in flight. The backend refuses it once this has landed.
            with backend_call(f"release the lease {self._options.name!r}"):
                return bool(self._options.backend.release(self._grant.holder, min_hold=min_hold))
        except BackendError as error:
            is_news = self.started and not self._loss_noted.locked()
            level = logging.WARNING if is_news else logging.DEBUG
            log.log(level, "%s; it will expire by itself", error)
            return None

    def _pause(self) -> float:
        left = max(0.0, self._give_up_at - monotonic())
        return min(left, self._options.retry_interval * random.uniform(0.5, 1))

    def _step_down(self, lease: Lease) -> None:
        self._closed.set()
        lease._end("it was released")

    def _note_loss(self, lease: Lease, reason: str | None = None) -> None:
        if self._loss_noted.acquire(blocking=False):
            log.warning("%s", lease._loss(reason))
            self._report("lost")

    def _announce(self, grant: Grant) -> None:
        holder, previous = grant.holder, grant.previous
        granted = (holder.name, holder.slot, holder.fencing_number)
        log.info("elected for %r: slot %d, fencing number %d", *granted)
        self._report("elected")
        if previous and previous.node != holder.node:
            self._report("ownership_change")
        if previous and not previous.released:
            gap = holder.acquired_at - previous.renewed_at
            self._report("takeover_latency", gap.total_seconds())
