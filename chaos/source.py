"""A provider that sends payments to a source, whose server is killed again and again.

It repeats each request until it gets a 200, and some after that. The source has the name of the
payments' routing key, so the transactional handler books them, and the checker expects each once.
"""

import hmac
import itertools
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from chaos.builds import CHECKOUT
from chaos.cluster import Cluster, wait_for
from chaos.options import lifetimes
from chaos.stored import SECRET_KEY
from chaos.workload import SECRET, Sent, make_event
from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.local.process import Process
from outbox.manage import Admin
from outbox.settings import Settings

_NAME = "payment"
_SECONDS_BETWEEN_PAYMENTS = 0.1
_GIVE_UP_AFTER = 300


@contextmanager
def sending_payments(
    cluster: Cluster, committed: dict[str, Sent], folder: Path, seed: int
) -> Iterator[None]:
    """Send for as long as the block runs, and add to `committed` what the source acknowledged."""
    values = {"mongo_url": cluster.mongo_url, "secret_key": SECRET_KEY, "api_token": SECRET}
    with Admin.connect(Settings.model_validate(values)) as admin:
        path = admin.sources.add(_NAME, "hmac", SECRET, header="X-Sig", id_from="body:id").url
    port, rng, stopped = free_port(), random.Random(f"{seed} source"), threading.Event()
    env = CHECKOUT.environment(folder) | {f"OUTBOX_{n.upper()}": v for n, v in values.items()}
    argv = [CHECKOUT.python, "-m", "outbox", "serve", "--host", LOOPBACK, "--port", str(port)]
    server = Process("source", argv, log_path=folder / "source.log", env=env, cwd=folder)

    def is_acknowledged(body: bytes, kill: bool = False) -> bool:
        signature = hmac.digest(SECRET.encode(), body, "sha256").hex()
        connection = HTTPConnection(LOOPBACK, port, timeout=30)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("POST", path, body, {"X-Sig": signature})
            if kill:
                # This is about as long as storing takes, so the kill may land before or after it.
                stopped.wait(rng.uniform(0, 0.02))
                server.kill()
                server.spawn()
            return connection.getresponse().status == 200
        return False

    def pay(number: int, kill: bool) -> None:
        sent, body = make_event(rng, "provider", number, ["default"], _NAME)
        if not is_acknowledged(body, kill):
            wait_for(lambda: is_acknowledged(body), "the source", _GIVE_UP_AFTER)
        event_id = f"outbox:{_NAME}:{sent.event_id}"
        committed[event_id] = Sent(event_id, _NAME, sent.digest, amount=sent.amount)
        if rng.random() < 0.2:
            is_acknowledged(body)

    def send() -> None:
        lives = lifetimes(random.Random(f"{seed} source's kills"))
        kill_at = time.monotonic() + next(lives)
        for number in itertools.count(1):
            pay(number, kill := time.monotonic() > kill_at)
            if kill:
                kill_at = time.monotonic() + next(lives)
            if stopped.wait(_SECONDS_BETWEEN_PAYMENTS):
                return

    with server, ThreadPoolExecutor(1) as thread:
        server.wait_until(lambda: is_listening(port), "listen")
        sending = thread.submit(send)
        try:
            yield
        finally:
            stopped.set()
        sending.result()
