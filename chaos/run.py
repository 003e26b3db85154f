"""One run: start the cluster, put it under load, strike, let it drain, and gather the evidence."""

import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

from chaos.cluster import Cluster, Node, wait_for
from chaos.consumers import consuming, publishing_to_consumers
from chaos.evidence import Evidence, Strike, gather
from chaos.faults import FAULTS, Role, Scene, roll_node, upgrade
from chaos.options import RESEND, Options
from chaos.plan import Episode, Roll, Step, Upgrade, plan, with_rolls
from chaos.producers import Producers
from chaos.source import sending_payments
from chaos.stale import lose_messages, start_the_clock
from chaos.tasks import TaskLoad
from outbox.store.events.states import PENDING

_LEAST_CALM = 1.0
_BACKLOG_SECONDS = 10
_SECONDS_PER_EPISODE = 11
_RATES = (40, 800)
# Each of these follows an index. One query for all would read every event, again and again.
_OPEN = (
    {"status": {"$in": [*PENDING, "CLAIMED"]}},
    {"status": "ROUTED", "outbox.receivedAt": {"$exists": True}},
)


@dataclass(frozen=True)
class Result:
    evidence: Evidence
    stale_claims: dict[str, float]
    duration: float
    task_problems: dict[str, list[str]]
    task_figures: dict[str, int]


def run(options: Options, folder: Path, say: Callable[[str], None]) -> Result:
    began = time.monotonic()
    episodes = plan(options.seed, options.faults, options.kinds, mixed=options.mixed)
    spread = options.events / max(1, len(episodes)) / _SECONDS_PER_EPISODE
    rate = options.rate or min(max(spread, _RATES[0]), _RATES[1])
    rng = random.Random(options.seed)
    strikes: list[Strike] = []
    upgraded_at = math.inf if options.upgrade_from else 0.0
    with ExitStack() as stack:
        cluster = Cluster(stack, folder, options)
        producers = Producers(cluster.db, options.seed, rate, options.tenants)

        def progress(text: str) -> None:
            counts = f"{len(producers.committed):7,} committed {_open_events(cluster):6,} open"
            say(f"{time.monotonic() - began:4.0f} s {counts}  {text}")

        def catch_up() -> None:
            """A machine that cannot keep up with the rate makes the run longer, not endless."""
            backlog = max(1000, round(_BACKLOG_SECONDS * rate))
            if _open_events(cluster) > backlog:
                producers.eased = True
                _drain(lambda: _open_events(cluster), options.patience, down_to=backlog)
                producers.eased = False

        def commit_up_to(events: int) -> None:
            wait_for(cluster.is_whole, "every process to be up")
            while (missing := events - len(producers.committed)) > 0:
                catch_up()
                progress("no fault")
                time.sleep(min(5, max(0.2, missing / rate)))
                producers.check()

        lose_messages(cluster, producers, options.stale)
        cluster.start_beats(stack)
        wait_for(lambda: len(cluster.leases()) == options.first_pollers, "every poller")
        if stale := start_the_clock(cluster):
            progress(f"{len(stale):,} claims have lost their messages")
            _drain(lambda: _open_events(cluster), options.patience)
        if tasks := TaskLoad(stack, cluster, folder, options.seed) if options.tasks else None:
            tasks.begin()
        provider = sending_payments(cluster, producers.committed, folder, options.seed)
        with producers, ExitStack() as extras:
            # The release that is upgraded has none of these.
            if options.extras and not options.upgrade_from:
                extras.enter_context(provider)
                stack.enter_context(consuming(cluster, folder, options.seed))
                extras.enter_context(publishing_to_consumers(producers))
            steps = with_rolls(episodes, options)
            for place, episode in enumerate(steps):
                calm_until = time.monotonic() + _LEAST_CALM
                # The faults are spread over all the events, whatever the rate.
                commit_up_to(options.events * place // len(steps))
                catch_up()
                time.sleep(max(0, calm_until - time.monotonic()))
                if isinstance(episode, Upgrade):
                    progress(f"upgrade to {options.build.name}")
                    strikes += upgrade(cluster, producers, options.build, options.pollers[0])
                    upgraded_at = time.time()
                elif isinstance(episode, Roll):
                    node = cluster.nodes[episode.node]
                    progress(f"{node.name} gets {episode.pollers} pollers")
                    strikes.append(roll_node(cluster, node, episode.pollers))
                else:
                    number = 1 + sum(strike.kind in FAULTS for strike in strikes)
                    kinds = " + ".join(step.kind for step in episode)
                    progress(f"fault {number} of {options.faults}: {kinds}")
                    strikes += _play(episode, cluster, producers, rng)
                producers.check()
            commit_up_to(options.events)
        progress("draining")
        if tasks:
            tasks.end()
            _drain(tasks.count_open, options.patience)
        # An event may be DONE while a crash has left its only delivery for recovery to close.
        _drain(lambda: _open_events(cluster) + _open_claims(cluster), options.patience)
        _stop_workers(cluster, stack)
        evidence = gather(cluster, producers, strikes, upgraded_at)
        verdict = tasks.judge(strikes) if tasks else ({}, {})
        return Result(evidence, stale, time.monotonic() - began, *verdict)


def _play(
    episode: Episode, cluster: Cluster, producers: Producers, rng: random.Random
) -> list[Strike]:
    leaders = wait_for(cluster.leaders, "a leader")
    leader = leaders[int(rng.random() * len(leaders))]
    other = rng.choice([node for node in cluster.nodes if node is not leader])
    nodes: dict[Role, Node] = {"leader": leader, "worker": other}

    def strike(step: Step) -> Strike:
        time.sleep(step.delay)
        record = Strike(step.kind, alone=len(episode) == 1, began=time.time())
        FAULTS[step.kind].run(Scene(cluster, producers, nodes, step.hold, record))
        record.healed = time.time()
        return record

    with ThreadPoolExecutor(len(episode)) as threads:
        strikes = list(threads.map(strike, episode))
    if len(strikes) == 1 and (strikes[0].victim or strikes[0].lost_messages):
        # By then whatever the fault made stale has been sent again, with no other in its way.
        time.sleep(max(0, strikes[0].began + RESEND - time.time()))
    return strikes


def _open_events(cluster: Cluster) -> int:
    events = cluster.db.outbox_events
    return sum(wait_for(lambda: [events.count_documents(query) for query in _OPEN], "MongoDB"))


def _open_claims(cluster: Cluster) -> int:
    """Count the deliveries that are claimed, or that wait in a lane."""
    deliveries = cluster.db.outbox_deliveries
    query = {"$or": [{"status": "CLAIMED"}, {"lane": {"$exists": True}}]}
    return wait_for(lambda: [deliveries.count_documents(query)], "MongoDB")[0]


def _drain(count: Callable[[], int], patience: float, down_to: int = 0) -> None:
    fewest, since = count(), time.monotonic()
    while fewest > down_to and time.monotonic() - since < patience:
        time.sleep(0.25)
        if (left := count()) < fewest:
            fewest, since = left, time.monotonic()


def _stop_workers(cluster: Cluster, stack: ExitStack) -> None:
    """A warm stop lets any repeat that is under way reach the ledger before it is read."""
    for node in cluster.nodes:
        stack.enter_context(cluster.taking(node.worker))
    for node in cluster.nodes:
        node.worker.signal(SIGTERM)
    for node in cluster.nodes:
        cluster.expect_a_clean_exit(node.worker)
