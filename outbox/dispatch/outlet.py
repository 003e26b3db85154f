"""Publishing the tasks for claims, and giving back the claims whose publish failed."""

import logging
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

from pymongo.errors import PyMongoError

from outbox.dispatch.result import ClaimOutcome, OutcomeNotStored, Publisher
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.delivery import Claim
from outbox.store import Store
from outbox.store.clock import Clock

log = logging.getLogger(__name__)

_REPUBLISH_WAIT = (0.5, 10.0)


class Outlet:
    """The routing thread and the claiming thread share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self.outage = Outage(log, "publish to the broker")
        self.failing_since: float | None = None  # On the monotonic clock.

    def publish(
        self, publisher: Publisher, clock: Clock, claims: Sequence[Claim]
    ) -> list[ClaimOutcome]:
        if not claims:
            return []
        with self._lock:
            began = time.monotonic()
            errors = publisher.publish(claims)
            failed = [claim for claim in claims if claim.delivery_id in errors]
            self.failing_since = (self.failing_since or began) if failed else None
            if failed:
                self.outage.failed(errors[failed[0].delivery_id])
            else:
                self.outage.ended()
        if failed:
            self._store.stats.count("publish_failures", len(failed))
            wait = timedelta(seconds=backoff(self.outage.failures, *_REPUBLISH_WAIT))
            try:
                self._store.deliveries.release_if_unstarted(failed, clock.now() + wait)
            except PyMongoError as error:
                event_ids = [claim.event_id for claim in failed]
                raise OutcomeNotStored(event_ids, errors[failed[0].delivery_id], error) from error
        return [ClaimOutcome(claim, errors.get(claim.delivery_id)) for claim in claims]
