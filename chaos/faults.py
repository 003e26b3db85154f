"""The faults. Each strikes, holds for a while, and puts right what it broke."""

import base64
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from signal import SIGCONT, SIGSTOP, SIGTERM
from typing import NamedTuple

import redis
from pymongo.errors import PyMongoError

from chaos.cluster import TIMING, Cluster, Node, Stuck, pid_of, wait_for
from chaos.evidence import Strike, seconds
from chaos.producers import Producers
from chaos.workload import CRASH_CODE
from outbox.local.process import Process

WRONG_BY = 600
# Past the lease; past the request deadline too; past the claim as well.
HOLDS = (TIMING["lease_time"] + 0.5, TIMING["request_timeout"] + 1, TIMING["claim_timeout"] + 2)


@dataclass
class Scene:
    cluster: Cluster
    producers: Producers
    leader: Node
    follower: Node
    hold: float
    strike: Strike

    def begin(self) -> None:
        self.strike.began = time.time()

    def wait_out(self, hold: float) -> None:
        time.sleep(max(0, self.strike.began + hold - time.time()))


def _kill(scene: Scene, processes: list[Process]) -> None:
    scene.strike.victim = processes[0].pid
    for process in processes:
        process.kill()


def _terminate(scene: Scene, processes: list[Process]) -> None:
    for process in processes:
        process.signal(SIGTERM)


def _pause(scene: Scene, processes: list[Process]) -> None:
    scene.strike.victim = processes[0].pid
    for process in processes:
        process.signal(SIGSTOP, group=True)


def signal_processes(send: Callable[[Scene, list[Process]], None], whom: str, scene: Scene) -> None:
    cluster = scene.cluster
    processes = {
        "leader": [scene.leader.worker],
        "worker": [scene.follower.worker],
        "beat": [node.beat for node in cluster.nodes],  # any one alone would not be missed
    }[whom]
    with ExitStack() as stack:
        for process in processes:
            stack.enter_context(cluster.taking(process))
        if whom != "beat":
            _wait_until_busy(scene, processes[0])
        scene.begin()
        send(scene, processes)
        if whom == "leader" and scene.strike.alone:
            _time_takeover(scene, processes[0].pid)
        if send is _pause or whom == "beat":
            scene.wait_out(scene.hold)
        for process in processes:
            if send is _pause:
                process.signal(SIGCONT, group=True)
                continue
            if send is _terminate and (code := process.wait()) not in (0, CRASH_CODE):
                cluster.unexpected_exits.append(str(process.failure(f"met SIGTERM with {code}")))
            process.spawn()


def _wait_until_busy(scene: Scene, worker: Process) -> None:
    """For a while only: another fault may have stopped all delivery."""
    sending = {
        "claimExpiresAt": {"$gt": datetime.now(UTC)},
        "worker": {"$regex": f":{worker.pid}$"},
    }
    deliveries = scene.cluster.db.outbox_deliveries
    with suppress(Stuck):
        wait_for(lambda: deliveries.find_one(sending), "work", 10 if scene.strike.alone else 1)


def _time_takeover(scene: Scene, old: int) -> None:
    def first_poll() -> float | None:
        pulse = scene.cluster.db.outbox_pulses.find_one({"_id": "default:poll"})
        return seconds(pulse["at"]) if pulse and pid_of(pulse["worker"]) != old else None

    scene.strike.takeover = wait_for(first_poll, "another node to poll") - scene.strike.began


@contextmanager
def _redis(scene: Scene) -> Iterator[redis.Redis]:
    with redis.Redis.from_url(scene.cluster.redis.url) as client:
        yield client


def kill_redis(scene: Scene) -> None:
    scene.cluster.redis.kill()
    scene.wait_out(scene.hold)
    scene.cluster.redis.start()


def freeze_redis(scene: Scene) -> None:
    scene.cluster.redis.signal(SIGSTOP)
    scene.wait_out(scene.hold)
    scene.cluster.redis.signal(SIGCONT)


def flush_redis(scene: Scene) -> None:
    """Again and again, until a flush has caught delivery messages in the queue."""
    queue = scene.cluster.settings.queue_name("deliver")
    deadline = time.monotonic() + scene.hold
    with _redis(scene) as client:
        while not scene.strike.lost_messages and time.monotonic() < deadline:
            time.sleep(0.002)
            scene.begin()
            both = client.pipeline()
            both.lrange(queue, 0, -1)
            both.flushall()
            messages, _ = both.execute()
            bodies = (base64.b64decode(json.loads(message)["body"]) for message in messages)
            scene.strike.lost_messages = [json.loads(body)[0][1] for body in bodies]


def fill_redis(scene: Scene) -> None:
    with _redis(scene) as client:
        client.config_set("maxmemory", 1)
        scene.wait_out(scene.hold)
        client.config_set("maxmemory", 0)


def demote_redis(scene: Scene) -> None:
    with _redis(scene) as client, socket.socket() as silent_primary:
        silent_primary.bind(("127.0.0.1", 0))
        client.replicaof(*silent_primary.getsockname())
        scene.wait_out(scene.hold)
        client.replicaof("NO", "ONE")


def step_down_primary(scene: Scene) -> None:
    mongo = scene.cluster.mongo
    primary = wait_for(mongo.primary, "a primary")
    scene.begin()
    with suppress(PyMongoError):
        primary.command("replSetStepDown", 5, secondaryCatchUpPeriodSecs=3, force=True)
    if primary.is_primary():
        raise Stuck("the primary did not step down")


def kill_primary(scene: Scene) -> None:
    primary = wait_for(scene.cluster.mongo.primary, "a primary")
    scene.begin()
    primary.kill()
    scene.wait_out(scene.hold)
    primary.start()


def kill_mongo(scene: Scene) -> None:
    scene.cluster.mongo.kill()
    scene.wait_out(max(HOLDS))
    for member in scene.cluster.mongo.members:
        member.spawn()
    for member in scene.cluster.mongo.members:
        member.wait_until(member.is_ready, "get ready")


def freeze_mongo(scene: Scene) -> None:
    for member in scene.cluster.mongo.members:
        member.signal(SIGSTOP)
    scene.wait_out(max(HOLDS))
    for member in scene.cluster.mongo.members:
        member.signal(SIGCONT)


def hit_mongo(fault: Callable[[Scene], None], scene: Scene) -> None:
    """It is over once a majority takes writes again."""
    scene.strike.hits_every_worker = True
    fault(scene)
    probes = scene.cluster.db.probes
    wait_for(lambda: probes.insert_one({}), "MongoDB to take writes")


def shift_clock(offset: float, scene: Scene) -> None:
    """The leader's clock jumps, and later jumps back."""
    scene.leader.set_clock(offset)
    scene.wait_out(scene.hold)
    scene.leader.set_clock(0)


def crash_in_handler(scene: Scene) -> None:
    """Over once the event has failed for good. Its first crash takes a worker with it."""
    notes, events = scene.cluster.crash_notes, scene.cluster.db.outbox_events
    before = len(notes.read_text().splitlines())
    [event_id] = scene.producers.publish("poison", 1)
    crashes = wait_for(lambda: notes.read_text().splitlines()[before:], "the handler to crash")
    pid, at = crashes[0].split()
    scene.strike.victim = int(pid)
    scene.strike.began = time.time() - (time.monotonic() - float(at))
    failed = {"eventId": event_id, "status": "FAILED"}
    wait_for(lambda: events.find_one(failed), "the crashing handler's event to fail", 180)


class Fault(NamedTuple):
    target: str  # faults that strike together have different targets
    run: Callable[[Scene], None]


FAULTS = {
    **{
        f"{verb}-{whom}": Fault(whom, partial(signal_processes, send, whom))
        for whom in ("worker", "leader", "beat")
        for verb, send in (("kill", _kill), ("term", _terminate), ("pause", _pause))
    },
    "kill-redis": Fault("redis", kill_redis),
    "freeze-redis": Fault("redis", freeze_redis),
    "flush-redis": Fault("redis", flush_redis),
    "fill-redis": Fault("redis", fill_redis),
    "demote-redis": Fault("redis", demote_redis),
    "step-down-primary": Fault("mongo", partial(hit_mongo, step_down_primary)),
    "kill-primary": Fault("mongo", partial(hit_mongo, kill_primary)),
    "kill-mongo": Fault("mongo", partial(hit_mongo, kill_mongo)),
    "freeze-mongo": Fault("mongo", partial(hit_mongo, freeze_mongo)),
    "clock-ahead": Fault("clock", partial(shift_clock, WRONG_BY)),
    "clock-behind": Fault("clock", partial(shift_clock, -WRONG_BY)),
    "crash-handler": Fault("handler", crash_in_handler),
}
