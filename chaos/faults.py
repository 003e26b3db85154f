"""The faults. Each strikes, holds for a while, and puts right what it broke."""

import base64
import json
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from signal import SIGCONT, SIGSTOP, SIGTERM
from typing import Literal, NamedTuple

import redis
from pymongo.errors import PyMongoError

from chaos.builds import Build
from chaos.cluster import Cluster, Node, Stuck, pid_of, wait_for
from chaos.evidence import Strike
from chaos.options import RESEND, TAKEOVER, TIMING
from chaos.producers import Producers
from outbox.local.nodes import WORKER_READY
from outbox.local.process import Process
from outbox.model.format import FORMAT_VERSION
from outbox.store.collections import Collections
from outbox.store.schema import Schema

WRONG_BY = 600
# A fault holds past the lease, or past the request deadline too, or past the claim as well.
HOLDS = (TIMING["lease_time"] + 0.5, TIMING["request_timeout"] + 1, RESEND)
# A node that fails to step aside for this long makes a bystander wait past every bound.
_LONG_HOLD = TAKEOVER + RESEND + 2

Role = Literal["leader", "worker"]
Verb = Literal["kill", "term", "pause"]


@dataclass
class Scene:
    cluster: Cluster
    producers: Producers
    # The "leader" polls a partition. The "worker" is another node, which may poll one too.
    nodes: dict[Role, Node]
    hold: float
    strike: Strike

    def begin(self) -> None:
        self.strike.began = time.time()

    def wait_out(self, hold: float) -> None:
        time.sleep(max(0, self.strike.began + hold - time.time()))


def signal_worker(verb: Verb, role: Role, scene: Scene) -> None:
    cluster, worker, strike = scene.cluster, scene.nodes[role].worker, scene.strike
    with cluster.taking(worker):
        _wait_until_busy(scene, worker)
        pid = worker.pid
        slots = {h.slot for h in cluster.leases() if pid_of(h.node) == pid} if strike.alone else ()
        scene.begin()
        _send(verb, worker)
        strike.victim = None if verb == "term" else pid
        if verb != "pause":
            _restart(verb, cluster, worker)
            strike.loses_until = time.time()
        if slots:
            strike.takeover = _time_of_takeover(cluster, set(slots), pid) - strike.began
        if verb == "pause":
            scene.wait_out(scene.hold)
            worker.signal(SIGCONT, group=True)
            strike.loses_until = time.time()


def signal_beats(verb: Verb, scene: Scene) -> None:
    """Strike every beat, since any one alone would not be missed."""
    cluster, beats = scene.cluster, [node.beat for node in scene.cluster.nodes]
    with ExitStack() as stack:
        for beat in beats:
            stack.enter_context(cluster.taking(beat))
        scene.begin()
        for beat in beats:
            _send(verb, beat)
        scene.wait_out(scene.hold)
        for beat in beats:
            _restart(verb, cluster, beat)
        for beat in beats:
            cluster.wait_until_up(beat)
    scene.strike.stops = "ticks"


def _send(verb: Verb, process: Process) -> None:
    if verb == "kill":
        process.kill()
    else:
        process.signal(SIGTERM if verb == "term" else SIGSTOP, group=verb == "pause")


def _restart(verb: Verb, cluster: Cluster, process: Process) -> None:
    if verb == "pause":
        process.signal(SIGCONT, group=True)
        return
    if verb == "term":
        cluster.expect_a_clean_exit(process)
    process.spawn()


def _wait_until_busy(scene: Scene, worker: Process) -> None:
    """Wait only for a while, since another fault may have stopped all delivery."""
    sending = {
        "status": "CLAIMED",
        "claimExpiresAt": {"$gt": datetime.now(UTC)},
        "worker": {"$regex": f":{worker.pid}$"},
    }
    deliveries = scene.cluster.db.outbox_deliveries
    with suppress(Stuck):
        wait_for(lambda: deliveries.find_one(sending), "work", 10 if scene.strike.alone else 1)


def _time_of_takeover(cluster: Cluster, slots: set[int], old: int) -> float:
    def taken() -> float | None:
        new = [h for h in cluster.leases() if h.slot in slots and pid_of(h.node) != old]
        return max(h.acquired_at for h in new).timestamp() if len(new) == len(slots) else None

    return wait_for(taken, "another node to poll")


def roll_node(cluster: Cluster, node: Node, pollers: int) -> Strike:
    """Restart a worker as a rolling deployment does, with another number of pollers."""
    with cluster.taking(node.worker):
        node.configure(node.build, pollers)
        strike = Strike("roll-node", alone=True, began=time.time())
        _send("term", node.worker)
        _restart("term", cluster, node.worker)
        strike.loses_until = strike.healed = time.time()
    cluster.stranger.configure(node.build, pollers)
    return strike


def upgrade(cluster: Cluster, producers: Producers, build: Build, pollers: int) -> list[Strike]:
    """Upgrade under load, and kill the worker that migrates, an old worker and then MongoDB."""
    first, second, third = (node.worker for node in cluster.nodes)
    schema = Schema(Collections(cluster.db, "outbox_"))

    def restart(verb: Verb, process: Process) -> None:
        _send(verb, process)
        _restart(verb, cluster, process)

    with ExitStack() as stack:
        for process in cluster.processes:
            stack.enter_context(cluster.taking(process))
        for node in (*cluster.nodes, cluster.stranger):
            node.configure(build, pollers)
        pause = Strike("upgrade", False, time.time(), victim=second.pid, stops="everything")
        restart("term", first)
        raised = {"_id": "format", "version": FORMAT_VERSION}
        wait_for(lambda: cluster.db.outbox_meta.find_one(raised), "the new format")
        restart("kill", first)
        restart("kill", second)
        for process in (third, *(node.beat for node in cluster.nodes)):
            restart("term", process)
        wait_for(lambda: not schema.old_workers(datetime.now(UTC)), "the conversion to begin")
        outage = Strike("upgrade-outage", False, time.time())
        hit_mongo(kill_mongo, Scene(cluster, producers, {}, 0, outage))
        outage.healed = time.time()
        for process in cluster.processes:
            cluster.wait_until_up(process)
        pause.healed = time.time()
    return [pause, outage]


def cut_link(role: Role, server: str, scene: Scene) -> None:
    """The node's packets to one server go unanswered, while all else still reaches that server."""
    node, strike = scene.nodes[role], scene.strike
    with scene.cluster.taking(node.worker):
        _wait_until_busy(scene, node.worker)
        scene.begin()
        node.links[server].cut()
        # Without the broker a worker can still record its attempts, so it may repeat none.
        strike.victim = node.worker.pid if server == "mongo" else None
        scene.wait_out(_LONG_HOLD if strike.alone else scene.hold)
        node.links[server].mend()
        strike.loses_until = time.time()


def add_worker_with_wrong_key(scene: Scene) -> None:
    worker = scene.cluster.stranger.worker
    worker.start().wait_for_log(WORKER_READY)
    scene.begin()
    scene.wait_out(max(HOLDS) if scene.strike.alone else scene.hold)
    _send("term", worker)
    scene.cluster.expect_a_clean_exit(worker)


def add_noisy_tenant(scene: Scene) -> None:
    """One tenant commits a burst, for an endpoint that is slow enough to fill every slot."""
    scene.producers.publish("noise", max(1000, round(10 * scene.producers.rate)))
    scene.wait_out(scene.hold)


def kill_broker(scene: Scene, *, wipe: bool = False) -> None:
    broker = scene.cluster.broker
    broker.process.kill()
    if wipe:
        broker.wipe()
    scene.wait_out(scene.hold)
    broker.process.start()


def freeze_broker(scene: Scene) -> None:
    scene.cluster.broker.process.signal(SIGSTOP, group=True)
    scene.wait_out(scene.hold)
    scene.cluster.broker.process.signal(SIGCONT, group=True)


def fill_redis(scene: Scene) -> None:
    with redis.Redis.from_url(scene.cluster.broker.url) as client:
        client.config_set("maxmemory", 1)
        scene.wait_out(scene.hold)
        client.config_set("maxmemory", 0)


def demote_redis(scene: Scene) -> None:
    with redis.Redis.from_url(scene.cluster.broker.url) as client, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        client.replicaof(*silent.getsockname())
        scene.wait_out(scene.hold)
        client.replicaof("NO", "ONE")


def hit_broker(fault: Callable[[Scene], None], scene: Scene) -> None:
    scene.strike.stops = "everything"
    fault(scene)


def flush_redis(scene: Scene) -> None:
    """Flush again and again, until a flush has caught delivery messages in the queue."""
    deadline = time.monotonic() + scene.hold
    with redis.Redis.from_url(scene.cluster.broker.url) as client:
        while not scene.strike.lost_messages and time.monotonic() < deadline:
            time.sleep(0.002)
            scene.begin()
            both = client.pipeline()
            both.lrange("outbox.default.deliver", 0, -1)
            both.flushall()
            messages, _ = both.execute()
            bodies = (base64.b64decode(json.loads(message)["body"]) for message in messages)
            scene.strike.lost_messages = [json.loads(body)[0][1] for body in bodies]
    scene.strike.loses_until = time.time()


def step_down_primary(scene: Scene) -> None:
    primary = wait_for(scene.cluster.mongo.primary, "a primary")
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


def isolate_primary(scene: Scene) -> None:
    """The primary loses the other members but keeps its clients, so its last writes roll back."""
    mongo = scene.cluster.mongo
    primary = wait_for(mongo.primary, "a primary")
    others = [member for member in mongo.members if member is not primary]
    scene.begin()
    mongo.relay.isolate(primary.port)
    wait_for(lambda: any(member.is_primary() for member in others), "the others to elect one")
    scene.wait_out(scene.hold)
    mongo.relay.isolate(None)


def kill_mongo(scene: Scene) -> None:
    scene.cluster.mongo.kill()
    scene.wait_out(TIMING["claim_timeout"])  # The members' start makes the outage longer still.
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


def kill_shard(scene: Scene) -> None:
    """The shards take turns to lose their primary. One with three members elects another."""
    assert scene.cluster.shards is not None
    shard = scene.cluster.shards.next_shard()
    primary = wait_for(shard.primary, "a primary")
    scene.begin()
    primary.kill()
    scene.wait_out(scene.hold)
    primary.start()
    deliveries = scene.cluster.db.outbox_deliveries
    wait_for(lambda: [deliveries.count_documents({"_id": ""})], "every shard to answer")


def hit_mongo(fault: Callable[[Scene], None], scene: Scene) -> None:
    """The fault is over once a majority takes writes again."""
    scene.strike.hits_every_worker = True
    scene.strike.stops = "everything"
    fault(scene)
    probes = scene.cluster.db.probes
    wait_for(lambda: probes.insert_one({}), "MongoDB to take writes")


def shift_clock(offset: float, scene: Scene) -> None:
    """The leader's clock jumps, and later jumps back."""
    scene.nodes["leader"].set_clock(offset)
    scene.wait_out(scene.hold)
    scene.nodes["leader"].set_clock(0)


def crash_in_handler(scene: Scene) -> None:
    """The first crash takes a worker with it. The later ones go on beside the next faults."""
    notes, [event_id] = scene.cluster.crash_notes, scene.producers.publish("poison", 1)

    def crashes() -> list[list[str]]:
        lines = map(str.split, notes.read_text().splitlines())
        return [note for note in lines if note[0] == event_id]

    _, pid, at = wait_for(crashes, "the handler to crash")[0]
    scene.strike.victim = int(pid)
    scene.strike.began = time.time() - (time.monotonic() - float(at))
    scene.strike.loses_until = scene.strike.began


class Fault(NamedTuple):
    # Faults that strike together have different targets, so one worker is always left alone.
    target: str
    run: Callable[[Scene], None]


_ROLES: tuple[Role, ...] = ("worker", "leader")
_VERBS: tuple[Verb, ...] = ("kill", "term", "pause")
FAULTS = {
    **{f"{v}-{r}": Fault(r, partial(signal_worker, v, r)) for r in _ROLES for v in _VERBS},
    **{f"{verb}-beat": Fault("beat", partial(signal_beats, verb)) for verb in _VERBS},
    **{
        f"cut-{role}-from-{server}": Fault(role, partial(cut_link, role, server))
        for role in _ROLES
        for server in ("mongo", "broker")
    },
    "kill-redis": Fault("broker", partial(hit_broker, kill_broker)),
    "freeze-redis": Fault("broker", partial(hit_broker, freeze_broker)),
    "flush-redis": Fault("broker", flush_redis),
    "fill-redis": Fault("broker", partial(hit_broker, fill_redis)),
    "demote-redis": Fault("broker", partial(hit_broker, demote_redis)),
    "kill-rabbitmq": Fault("broker", partial(hit_broker, kill_broker)),
    "freeze-rabbitmq": Fault("broker", partial(hit_broker, freeze_broker)),
    "wipe-rabbitmq": Fault("broker", partial(hit_broker, partial(kill_broker, wipe=True))),
    "step-down-primary": Fault("mongo", partial(hit_mongo, step_down_primary)),
    "kill-primary": Fault("mongo", partial(hit_mongo, kill_primary)),
    "isolate-primary": Fault("mongo", partial(hit_mongo, isolate_primary)),
    "kill-mongo": Fault("mongo", partial(hit_mongo, kill_mongo)),
    "freeze-mongo": Fault("mongo", partial(hit_mongo, freeze_mongo)),
    "kill-shard": Fault("mongo", partial(hit_mongo, kill_shard)),
    "clock-ahead": Fault("clock", partial(shift_clock, WRONG_BY)),
    "clock-behind": Fault("clock", partial(shift_clock, -WRONG_BY)),
    "crash-handler": Fault("worker", crash_in_handler),
    "noisy-tenant": Fault("tenant", add_noisy_tenant),
    "wrong-key": Fault("stranger", add_worker_with_wrong_key),
}


def possible_kinds(broker: str, members: int) -> tuple[str, ...]:
    absent = ("redis" if broker == "rabbitmq" else "rabbitmq", *(["primary"] * (members == 1)))
    return tuple(kind for kind in FAULTS if not kind.endswith((*absent, "shard")))
