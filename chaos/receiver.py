"""A webhook receiver in a process of its own, which writes each request to a ledger.

It shares no code with the senders, and no fault touches it.
"""

import asyncio
import json
import sys
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple, TextIO

from standardwebhooks import Webhook, WebhookVerificationError

from chaos.listener import Request, listen
from chaos.workload import BATCHED, SECRET, WEBHOOKS, digest

_REFUSED_ONE_IN = 50


class Arrival(NamedTuple):
    at: float
    endpoint: str
    event_id: str
    digest: str
    signed: bool  # The signature is right, and its time is within five minutes of ours.
    status: int
    in_flight: int  # The endpoint had this many requests open, this one included.
    tenant: str = "default"


def read_ledger(path: Path) -> list[Arrival]:
    """Return the requests in the order of their arrival."""
    with path.open() as ledger:
        return [Arrival(*json.loads(line)) for line in ledger if line.endswith("\n")]


class Receiver:
    def __init__(self, ledger: TextIO) -> None:
        self._ledger = ledger
        self._verifier = Webhook(SECRET)
        self._in_flight: Counter[str] = Counter()
        self._refused: set[str] = set()

    def receive(self, request: Request) -> None:
        path = request.path
        _, tenant, name = path.split("/")
        bodies = {request.headers["webhook-id"].removeprefix(f"{tenant}:"): request.body}
        if name == BATCHED:
            events = json.loads(request.body)["events"]
            bodies = {event["eventId"]: event["payload"].encode() for event in events}
        status = 500 if WEBHOOKS[name].refuses and any(map(self._refuse, bodies)) else 200
        self._in_flight[path] += 1
        seen = (self._is_signed(request), status, self._in_flight[path], tenant)
        for event_id, body in bodies.items():
            self._ledger.write(
                json.dumps((time.time(), name, event_id, digest(body), *seen)) + "\n"
            )
        asyncio.get_running_loop().call_later(WEBHOOKS[name].delay, self._answer, request, status)

    def _answer(self, request: Request, status: int) -> None:
        self._in_flight[request.path] -= 1
        request.answer(status)

    def _refuse(self, event_id: str) -> bool:
        if zlib.crc32(event_id.encode()) % _REFUSED_ONE_IN or event_id in self._refused:
            return False
        self._refused.add(event_id)
        return True

    def _is_signed(self, request: Request) -> bool:
        try:
            self._verifier.verify(request.body, request.headers)
        except (WebhookVerificationError, ValueError):
            return False
        return True


if __name__ == "__main__":
    with open(sys.argv[2], "w", buffering=1) as file:
        listen(int(sys.argv[1]), Receiver(file).receive)
