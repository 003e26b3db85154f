"""A webhook that takes batches, and a pull endpoint whose consumer is killed again and again.

The consumer is `outbox listen`, so the events of both reach the receiver's ledger, and the checker
holds them to the same promises as all others.
"""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from chaos.builds import CHECKOUT
from chaos.cluster import Cluster
from chaos.options import TIMING, lifetimes
from chaos.producers import Producers
from chaos.stored import SECRET_KEY
from chaos.workload import BATCHED, PULLED, SECRET, WEBHOOKS
from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.local.process import Process
from outbox.manage import Admin
from outbox.settings import Settings

_PUBLISH_EVERY = 1.0
_EVENTS = {BATCHED: 12, PULLED: 5}


@contextmanager
def consuming(cluster: Cluster, folder: Path, seed: int) -> Iterator[None]:
    """Add both endpoints, and keep a consumer going for as long as the block runs."""
    values = {"mongo_url": cluster.mongo_url, "secret_key": SECRET_KEY, "api_token": SECRET}
    settings = Settings.model_validate(values | {"allow_networks": "127.0.0.0/8"})
    receiver = f"http://{LOOPBACK}:{cluster.receiver_port}/default"
    with Admin.connect(settings) as admin:
        admin.endpoints.add(
            BATCHED,
            f"{receiver}/{BATCHED}",
            keys=BATCHED,
            secret=SECRET,
            max_concurrency=WEBHOOKS[BATCHED].cap,
            batch={"size": 20, "wait": "50ms"},
        )
        admin.endpoints.add_pull(PULLED, keys=PULLED, timeout=TIMING["request_timeout"])
        token = admin.endpoints.secret(PULLED)
    port, rng, stopped = free_port(), random.Random(f"{seed} consumer"), threading.Event()
    env = CHECKOUT.environment(folder) | {f"OUTBOX_{n.upper()}": v for n, v in values.items()}

    def process(name: str, *arguments: str) -> Process:
        argv = [CHECKOUT.python, "-m", "outbox", *arguments]
        return Process(name, argv, log_path=folder / f"{name}.log", env=env, cwd=folder)

    server = process("pull-server", "serve", "--host", LOOPBACK, "--port", str(port))
    options = (f"--server=http://{LOOPBACK}:{port}", f"--token={token}", f"--secret={SECRET}")
    consumer = process("pull-consumer", "listen", PULLED, f"{receiver}/{PULLED}", *options)

    def crash_again_and_again() -> None:
        lives = lifetimes(rng)
        while not stopped.wait(next(lives)):
            # It dies while the receiver has one of its events, and so before the ack.
            size = cluster.ledger.stat().st_size
            while consumer.running and PULLED.encode() not in _read_from(cluster.ledger, size):
                if stopped.wait(0.05):
                    return
            consumer.kill()
            consumer.spawn()

    with server, ThreadPoolExecutor(1) as thread:
        server.wait_until(lambda: is_listening(port), "listen")
        with consumer:
            crashing = thread.submit(crash_again_and_again)
            try:
                yield
            finally:
                stopped.set()
                crashing.result()


@contextmanager
def publishing_to_consumers(producers: Producers) -> Iterator[None]:
    stopped = threading.Event()

    def publish() -> None:
        while not stopped.wait(_PUBLISH_EVERY):
            for routing_key, count in _EVENTS.items():
                producers.publish(routing_key, count)

    with ThreadPoolExecutor(1) as thread:
        publishing = thread.submit(publish)
        try:
            yield
        finally:
            stopped.set()
        publishing.result()


def _read_from(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()
