"""A process that competes for ever, and prints when it believed that it led."""

import json
import os
import random
import sys
import time

from pymongo import MongoClient

from outbox.leader import (
    Election,
    EtcdLeases,
    KubernetesLeases,
    MongoLeases,
    RedisLeases,
    SqlLeases,
    current_lease,
)
from outbox.leader.lease import monotonic


def connect(url, timeout=5):
    if url.startswith("redis"):
        return RedisLeases(url, timeout=timeout)
    if url.startswith("http"):
        return EtcdLeases(url, timeout=timeout)
    if url.startswith("kubernetes:"):
        return KubernetesLeases("default", kubeconfig=url.partition(":")[2], timeout=timeout)
    if url.startswith("mongodb"):
        return MongoLeases(MongoClient(url).get_default_database(), timeout=timeout)
    return SqlLeases(url, timeout=timeout)


def say(lease, what, **times):
    line = {"what": what, "slot": lease.slot, "fence": lease.fencing_number, **times}
    os.write(1, json.dumps(line).encode() + b"\n")


def lead(asked_at, longest):
    lease = current_lease()
    leave_at = monotonic() + random.uniform(longest / 20, longest)
    while (now := monotonic()) < leave_at and (remaining := lease.remaining):
        say(lease, "valid", asked=asked_at, at=now, until=now + remaining)
        time.sleep(0.02)
    say(lease, "lost" if lease.lost else "left", at=monotonic())


def main(url, name, slots, lease_time, longest):
    election = Election(
        connect(url), name, slots=int(slots), lease_time=lease_time, node=str(os.getpid())
    )
    parent = os.getppid()
    os.write(1, b"ready\n")
    while os.getppid() == parent:
        asked_at = monotonic()
        election.run(lambda asked_at=asked_at: lead(asked_at, float(longest)))
        time.sleep(random.uniform(0.02, 0.1))


if __name__ == "__main__":
    main(*sys.argv[1:])
