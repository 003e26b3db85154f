"""How much one routing pass takes on. This module does no I/O, and reads no clock.

A quiet tenant's event waits for the pass under way, and then for its own. A full batch is cheapest
for each event, but on a slow or busy machine it takes a second. So while quiet tenants publish
beside a backlog, the batch follows the time that the passes take.
"""

import math

PASS_SECONDS = 0.25
# Passes stay short for this long after a quiet tenant's last event.
QUIET_TENANT_FOR = 10.0
# Far from MongoDB even an empty pass is slow, and a smaller batch would only cost throughput.
_LEAST_SHARE = 0.25


class PassSize:
    def __init__(self) -> None:
        self._share = 1.0
        self._short_until = -math.inf

    def of(self, batch: int, began: float) -> int:
        """The part of a full batch that a pass takes, given when it began."""
        return math.ceil(batch * self._share_at(began))

    def note_pass(self, began: float, ended: float, *, had_quiet_tenant: bool) -> None:
        """Learn from a pass in which a backlog had its turn."""
        # One pass at most doubles the batch, since it may have been quick by chance.
        fitting = self._share_at(began) * PASS_SECONDS / max(ended - began, PASS_SECONDS / 2)
        self._share = min(max(fitting, _LEAST_SHARE), 1.0)
        if had_quiet_tenant:
            self._short_until = ended + QUIET_TENANT_FOR

    def _share_at(self, began: float) -> float:
        return self._share if began < self._short_until else 1.0
