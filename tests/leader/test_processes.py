"""Real processes, real signals. All of them read the same monotonic clock."""

import itertools
import json
import random
import signal
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from outbox.leader import Elected, Election, MongoLeases, term
from outbox.leader.lease import monotonic
from tests.leader.contender import connect
from tests.leader.fixtures import SLOW_NAMES, SLOW_SERVERS, slow
from tests.leader.servers import pause
from tests.support.waiting import wait_for

CONTENDER = Path(__file__).with_name("contender.py")


# Each process imports its client library anew, which is what makes SQLite and etcd slow here.
EVERY_SERVER = ["mongo", "redis", *map(slow, ("sqlite", "etcd")), *SLOW_SERVERS]
ALWAYS_RUN = {("mongo", 3), ("redis", 1)}


@pytest.fixture(params=EVERY_SERVER)
def served(request):
    if request.param == "mongo":
        return request.getfixturevalue("mongo_url"), MongoLeases(
            request.getfixturevalue("db"), timeout=60
        )
    if request.param == "redis":
        url = request.getfixturevalue("redis_url")
    else:
        url = request.getfixturevalue(f"{request.param}_server").url
    return url, connect(url, timeout=60)


@dataclass
class Reign:
    slot: int
    fence: int
    asked: float
    start: float
    end: float
    lost: bool


def reigns_of(process):
    """A reign lasts until its holder left, or else for as long as it would have trusted it."""
    text = process.output.read_text()
    lines = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
    for fence, group in itertools.groupby(lines, lambda line: line["fence"]):
        group = list(group)
        if valid := [line for line in group if line["what"] == "valid"]:
            first, last = valid[0], group[-1]
            end = min(valid[-1]["until"], last["at"] if last is not valid[-1] else float("inf"))
            lost = last["what"] == "lost"
            yield Reign(first["slot"], fence, first["asked"], first["at"], end, lost)


@pytest.mark.parametrize(
    ("served", "slots"),
    [
        pytest.param(*case, marks=() if case in ALWAYS_RUN else pytest.mark.compat)
        for case in itertools.product(("mongo", "redis", "sqlite", "etcd", *SLOW_NAMES), (1, 3))
    ],
    indirect=["served"],
)
def test_eight_processes_killed_and_paused_never_exceed_the_slots(served, spawn, name, slots):
    url, backend = served
    dice = random.Random(slots)
    everyone = {}

    def start():
        process = spawn(CONTENDER, url, name, slots, "400ms", 0.6)
        everyone[str(process.pid)] = process

    def a_holder():
        holders = [h for h in backend.snapshot(name) if everyone[h.node].poll() is None]
        return holders and dice.choice(holders)

    def is_replaced(holder):
        reigns = (reign for process in everyone.values() for reign in reigns_of(process))
        return any(r.slot == holder.slot and r.fence > holder.fencing_number for r in reigns)

    for _ in range(8):
        start()
    wait_for(lambda: all("ready" in process.output.read_text() for process in everyone.values()))
    faults = ["kill", "pause", "blink"] * 3
    dice.shuffle(faults)
    for fault in faults:
        holder = wait_for(a_holder)
        victim = everyone[holder.node]
        if fault == "kill":
            victim.kill()
            victim.wait()
            start()
        else:
            pause(victim, url)
        if fault == "blink":
            time.sleep(dice.uniform(0.1, 0.4))  # About as long as the lease: it may go either way.
        else:
            wait_for(lambda holder=holder: is_replaced(holder))
        victim.send_signal(signal.SIGCONT)
    for process in everyone.values():
        process.kill()
        process.wait()
        assert "Traceback" not in process.output.read_text()

    reigns = [reign for process in everyone.values() for reign in reigns_of(process)]
    assert len({reign.fence for reign in reigns}) == len(reigns) >= 6
    for reign in reigns:
        together = [other.slot for other in reigns if other.start <= reign.start < other.end]
        assert len(together) == len(set(together)) <= slots
        assert all(other.fence < reign.fence for other in reigns if other.start < reign.asked)
    for slot in range(slots):
        in_turn = sorted((r for r in reigns if r.slot == slot), key=lambda r: r.start)
        assert [r.fence for r in in_turn] == sorted(r.fence for r in in_turn)


# etcd and Kubernetes count in whole seconds, so their own tests say when a slot is free.
@pytest.mark.parametrize(
    "served", ["mongo", "redis", slow("sqlite"), slow("postgres")], indirect=True
)
def test_the_first_retry_after_the_lease_time_takes_over(served, spawn, name, monkeypatch):
    url, backend = served
    holder = spawn(CONTENDER, url, name, 1, "1s", 10_000)
    refusals, grants, pauses = [], [], []
    acquire = backend.acquire

    def recorded(*args, **options):
        asked_at = datetime.now(UTC)
        grant = acquire(*args, **options)
        grants.append(grant) if grant else refusals.append(asked_at)
        return grant

    class Time:
        def sleep(seconds):
            pauses.append(seconds)
            time.sleep(seconds)

    monkeypatch.setattr(backend, "acquire", recorded)
    monkeypatch.setattr(term, "time", Time)
    wait_for(lambda: any(h.renewed_at > h.acquired_at for h in backend.snapshot(name)))
    holder.kill()
    holder.wait()

    assert Election(backend, name, wait_time=60, retry_interval=0.1).run(lambda: 1) == Elected(1)

    # Stated without a stopwatch, so that a slow machine cannot fail it.
    [grant] = grants
    assert grant.previous.expires_at - grant.previous.renewed_at == timedelta(seconds=1)
    assert all(
        asked_at < grant.previous.expires_at + timedelta(seconds=0.002) for asked_at in refusals
    )
    assert len(pauses) == len(refusals)
    assert all(seconds <= 0.1 for seconds in pauses)


def test_a_paused_holder_wakes_up_lost_and_leaves_its_successor_alone(served, spawn, name):
    url, backend = served
    holder = spawn(CONTENDER, url, name, 1, "500ms", 10_000)

    def paused_in_office():
        holder.send_signal(signal.SIGCONT)
        wait_for(lambda: backend.snapshot(name) and list(reigns_of(holder)))
        pause(holder, url)
        return [r for r in reigns_of(holder) if not r.lost]

    [before] = wait_for(paused_in_office)

    def woken():
        return [r for r in reigns_of(holder) if r.fence == before.fence and r.lost]

    with Election(backend, name, lease_time=600, wait_time=60, retry_interval=0.05).hold() as lease:
        took_over_at = monotonic()
        holder.send_signal(signal.SIGCONT)
        [after] = wait_for(woken)
        assert after.end < took_over_at
        wait_for(lambda: "is lost" in holder.output.read_text())
        assert [h.fencing_number for h in backend.snapshot(name)] == [lease.fencing_number]
        assert lease.fencing_number > before.fence
