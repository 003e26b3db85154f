"""One recovery pass: republish what can be sent, then reset the rest with what budget is left."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType

from outbox.errors import InvalidInput
from outbox.recovery.protocols import Message, Publisher, RecoveryStore, StaleClaim

# How many claims share one write.
_CHUNK = 500


@dataclass(frozen=True, slots=True, kw_only=True)
class RecoveryResult:
    republished: int = 0
    reset: int = 0
    # Loaded, but not sent: they have no destination, or have used their attempts.
    skipped: int = 0
    # Made FAILED at the end of the pass: the skipped ones, and any such that phase 2 met.
    abandoned: int = 0
    # The error that each of these entries met, by id. They stay stale for a later pass.
    errors: Mapping[str, Exception] = field(default_factory=dict)
    # What ended the pass early. The counts say what it had recovered by then.
    error: Exception | None = None

    @property
    def recovered(self) -> int:
        return self.republished + self.reset

    @property
    def failed(self) -> int:
        return len(self.errors)

    def counts(self) -> dict[str, int]:
        names = ("republished", "reset", "skipped", "failed", "abandoned")
        return {name: getattr(self, name) for name in names}


def recover(
    store: RecoveryStore,
    publisher: Publisher | None = None,
    *,
    batch_limit: int = 0,
    refill: bool = True,
    should_stop: Callable[[], bool] = lambda: False,
) -> RecoveryResult:
    """Recover up to `batch_limit` stale claims, or all with 0. Errors are in the result."""
    if batch_limit < 0:
        raise InvalidInput(f"batch_limit is {batch_limit}: give a positive limit, or 0 for none")
    work = _Pass(store, should_stop)
    error = None
    try:
        if publisher is not None:
            work.republish(publisher, batch_limit)
        budget = batch_limit - work.republished
        # A budget of 0 that phase 1 left must not be read as "no limit".
        if batch_limit == 0 or budget > 0:
            work.reset_the_rest(max(budget, 0), refill)
    except Exception as fatal:
        error = fatal
    abandoned = work.abandon()
    return RecoveryResult(
        republished=work.republished,
        reset=work.reset,
        skipped=work.skipped,
        abandoned=abandoned,
        errors=MappingProxyType(work.errors),
        error=error,
    )


class _Pass:
    def __init__(self, store: RecoveryStore, should_stop: Callable[[], bool]) -> None:
        self._store = store
        self._should_stop = should_stop
        self._excluded: set[str] = set()
        self._hopeless: list[StaleClaim] = []
        self.errors: dict[str, Exception] = {}
        self.republished = self.reset = self.skipped = 0

    def republish(self, publisher: Publisher, limit: int) -> None:
        sendable = []
        for claim in self._store.load(limit):
            self._excluded.add(claim.id)  # whatever happens to it here, phase 2 leaves it alone
            if claim.destination is None or claim.hopeless:
                self._hopeless.append(claim)
                self.skipped += 1
            else:
                sendable.append(claim)
        for chunk in self._chunks(sendable):
            self._republish(publisher, chunk)

    def _republish(self, publisher: Publisher, claims: Sequence[StaleClaim]) -> None:
        store = self._store
        token = store.new_token()
        reserved = self._each(claims, lambda some: store.reserve(some, token))
        if not reserved:
            return
        try:
            unsent = publisher.publish([Message(c.event_id, c.id, token) for c in reserved])
        except Exception as error:
            unsent = dict.fromkeys((claim.id for claim in reserved), error)
        self.errors.update(unsent)
        sent = [claim for claim in reserved if claim.id not in unsent]
        if marked := self._each(sent, lambda some: store.mark(some, token)):
            with suppress(Exception):  # the next start writes over what is left
                store.clear(marked, token)
            self.republished += len(marked)

    def reset_the_rest(self, budget: int, refill: bool) -> None:
        listed = self._store.list_stale(budget, self._excluded if refill else ())
        others = [claim for claim in listed if claim.id not in self._excluded]
        self._hopeless += [claim for claim in others if claim.hopeless]
        claims = [claim for claim in others if not claim.hopeless]
        for chunk in self._chunks(claims):
            try:
                self.reset += self._store.reset(chunk)
            except Exception:
                if not self._excluded:
                    raise
                self._reset_one_by_one(chunk)

    def _reset_one_by_one(self, claims: Sequence[StaleClaim]) -> None:
        for claim in claims:
            if self._should_stop():
                return
            try:
                self.reset += self._store.reset([claim])
            except Exception as error:
                self.errors[claim.id] = error

    def abandon(self) -> int:
        chunks = self._chunks(self._hopeless)
        return sum(len(self._each(chunk, self._store.fail)) for chunk in chunks)

    def _each(
        self,
        claims: Sequence[StaleClaim],
        write: Callable[[Sequence[StaleClaim]], Collection[str]],
    ) -> list[StaleClaim]:
        """The claims that `write` took. One entry's error must not fail those beside it."""
        try:
            taken = write(claims) if claims else ()
        except Exception as error:
            if len(claims) == 1:
                self.errors[claims[0].id] = error
                return []
            alone = (self._each([claim], write) for claim in claims if not self._should_stop())
            return [claim for one in alone for claim in one]
        return [claim for claim in claims if claim.id in taken]

    def _chunks(self, claims: Sequence[StaleClaim]) -> Iterator[Sequence[StaleClaim]]:
        for start in range(0, len(claims), _CHUNK):
            if self._should_stop():
                return
            yield claims[start : start + _CHUNK]
