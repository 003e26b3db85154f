"""Leader election on leases. It works without the rest of the outbox.

The design note is at the top of `lease.py`. `backend.py` says what a store must do.
"""

from outbox.leader.backend import Candidate, CandidateRegistry, Grant, Holder, LeaseBackend
from outbox.leader.backends.etcd import EtcdLeases
from outbox.leader.backends.kubernetes import KubernetesLeases
from outbox.leader.backends.memory import MemoryLeases
from outbox.leader.backends.mongo import MongoLeases
from outbox.leader.backends.redis import RedisLeases
from outbox.leader.backends.sql import SqlLeases
from outbox.leader.campaign import Campaign
from outbox.leader.election import Election
from outbox.leader.lease import Lease, current_lease
from outbox.leader.metrics import ElectionEvent, PrometheusCollector, Totals, election_totals
from outbox.leader.outcomes import BackendError, Elected, Failed, LeaseLost, Skipped
from outbox.leader.policies import FirstRegistered, Policy, RandomChoice, Scored

__all__ = [
    "BackendError",
    "Campaign",
    "Candidate",
    "CandidateRegistry",
    "Elected",
    "Election",
    "ElectionEvent",
    "EtcdLeases",
    "Failed",
    "FirstRegistered",
    "Grant",
    "Holder",
    "KubernetesLeases",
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
    "SqlLeases",
    "Totals",
    "current_lease",
    "election_totals",
]
