"""Leader election on leases. It works without the rest of the outbox.

Design
------
A name has slots, and a backend grants each slot to one owner until a time on the backend's own
clock. An owner is unique to one acquisition. Each grant also takes the name's next fencing
number. Renewal and release match both, so a holder that comes back late changes nothing.

Two clocks decide who leads, and they are never compared. The backend's says when another node
may take the slot. The holder's monotonic clock says when it must stop: it counts from before the
request was sent, and ends a tenth early. So the holder gives up before the backend lets anyone
else in, even if it was paused or cannot reach the backend. A loss is final.

No lease can stop a process that is paused between its check and its write. The fencing number
is for that: the resource refuses a number below the highest it has seen.

A policy only decides who asks. The lease alone decides who runs.

`backend` is the contract, `lease` the holder's view, `term` one time in office, and `contest`
one try for it. `election` and `asynchronous` are thin forms over those.
"""

from outbox.leader.backend import Candidate, CandidateRegistry, Grant, Holder, LeaseBackend
from outbox.leader.backends.memory import MemoryLeases
from outbox.leader.backends.mongo import MongoLeases
from outbox.leader.backends.redis import RedisLeases
from outbox.leader.election import Election
from outbox.leader.errors import BackendError, LeaseLost
from outbox.leader.lease import Lease, current_lease
from outbox.leader.metrics import Happening, Totals, election_totals
from outbox.leader.policies import FirstRegistered, Policy, RandomChoice, Scored
from outbox.leader.prometheus import PrometheusCollector
from outbox.leader.results import Elected, Failed, Skipped

__all__ = [
    "BackendError",
    "Candidate",
    "CandidateRegistry",
    "Elected",
    "Election",
    "Failed",
    "FirstRegistered",
    "Grant",
    "Happening",
    "Holder",
    "Lease",
    "LeaseBackend",
    "LeaseLost",
    "MemoryLeases",
    "MongoLeases",
    "Policy",
    "PrometheusCollector",
    "RandomChoice",
    "RedisLeases",
    "Scored",
    "Skipped",
    "Totals",
    "current_lease",
    "election_totals",
]
