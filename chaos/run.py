"""One run: start the cluster, put it under load, strike, let it drain, and gather the evidence."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from chaos.cluster import TIMING, Cluster, wait_for
from chaos.evidence import Evidence, Strike, gather
from chaos.faults import FAULTS, Scene
from chaos.plan import Episode, Step, plan
from chaos.producers import Producers
from chaos.stale import lose_messages, start_the_clock

# By then whatever a fault made stale has been sent again, so the next one is measured alone.
_AFTERMATH = TIMING["claim_timeout"] + 2 * TIMING["recovery_interval"]
_LEAST_CALM = 1.0
_BACKLOG_SECONDS = 10
_OPEN = {"status": {"$in": [None, "PENDING", "CLAIMED", "ROUTED"]}}


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int = 1
    events: int = 10_000
    faults: int = len(FAULTS)
    kinds: tuple[str, ...] = tuple(FAULTS)
    mixed: bool = False
    rate: float = 200
    stale: int = 0
    members: int = 3
    # The run stops waiting once no event has finished for this many seconds.
    patience: float = 60
    # Further modules for the workers to import.
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    evidence: Evidence
    stale_claims: dict[str, float]
    duration: float


def run(options: Options, folder: Path, say: Callable[[str], None]) -> Result:
    began = time.monotonic()
    episodes = plan(options.seed, options.faults, options.kinds, mixed=options.mixed)
    rng = random.Random(options.seed)
    strikes: list[Strike] = []
    with ExitStack() as stack:
        cluster = Cluster(stack, folder, options.members, options.modules)
        producers = Producers(cluster.db, options.seed, options.rate)

        def progress(text: str) -> None:
            counts = f"{len(producers.committed):7,} committed {_open_events(cluster):6,} open"
            say(f"{time.monotonic() - began:4.0f} s {counts}  {text}")

        def catch_up() -> None:
            """A machine that cannot keep up with the rate makes the run longer, not endless."""
            producers.eased = True
            _drain(cluster, options.patience, down_to=round(_BACKLOG_SECONDS * options.rate))
            producers.eased = False

        lose_messages(cluster, producers, options.stale)
        cluster.start_beats(stack)
        wait_for(cluster.leader, "a leader")
        if stale := start_the_clock(cluster):
            progress(f"{len(stale):,} claims have lost their messages")
            _drain(cluster, options.patience)
        with producers:
            for episode in episodes:
                wait_for(cluster.is_whole, "every process to be up")
                catch_up()
                time.sleep(_LEAST_CALM)
                kinds = " + ".join(step.kind for step in episode)
                progress(f"fault {len(strikes) + 1} of {options.faults}: {kinds}")
                strikes += _play(episode, cluster, producers, rng)
                producers.check()
            while len(producers.committed) < options.events:
                catch_up()
                progress("no more faults")
                missing = options.events - len(producers.committed)
                time.sleep(min(10, max(0.2, missing / options.rate)))
                producers.check()
        progress("draining")
        _drain(cluster, options.patience)
        _stop_workers(cluster, stack)
        return Result(gather(cluster, producers, strikes), stale, time.monotonic() - began)


def _play(
    episode: Episode, cluster: Cluster, producers: Producers, rng: random.Random
) -> list[Strike]:
    leader = wait_for(cluster.leader, "a leader")
    follower = rng.choice([node for node in cluster.nodes if node is not leader])

    def strike(step: Step) -> Strike:
        time.sleep(step.delay)
        record = Strike(step.kind, alone=len(episode) == 1, began=time.time())
        FAULTS[step.kind].run(Scene(cluster, producers, leader, follower, step.hold, record))
        record.healed = time.time()
        return record

    with ThreadPoolExecutor(len(episode)) as threads:
        strikes = list(threads.map(strike, episode))
    if len(strikes) == 1 and (strikes[0].victim or strikes[0].lost_messages):
        time.sleep(max(0, strikes[0].began + _AFTERMATH - time.time()))
    return strikes


def _open_events(cluster: Cluster) -> int:
    events = cluster.db.outbox_events
    return wait_for(lambda: [events.count_documents(_OPEN)], "MongoDB")[0]


def _drain(cluster: Cluster, patience: float, down_to: int = 0) -> None:
    fewest, since = _open_events(cluster), time.monotonic()
    while fewest > down_to and time.monotonic() - since < patience:
        time.sleep(0.25)
        if (left := _open_events(cluster)) < fewest:
            fewest, since = left, time.monotonic()


def _stop_workers(cluster: Cluster, stack: ExitStack) -> None:
    """A warm stop lets any repeat that is under way reach the ledger before it is read."""
    workers = [node.worker for node in cluster.nodes]
    for worker in workers:
        stack.enter_context(cluster.taking(worker))
    with ThreadPoolExecutor(len(workers)) as threads:
        for worker, code in zip(workers, threads.map(lambda w: w.stop(60), workers), strict=True):
            if code != 0:
                cluster.unexpected_exits.append(str(worker.failure(f"met SIGTERM with {code}")))
