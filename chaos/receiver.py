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

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from chaos.workload import SECRET, WEBHOOKS, digest

_REFUSED_ONE_IN = 50


class Arrival(NamedTuple):
    at: float
    endpoint: str
    event_id: str
    digest: str
    signed: bool  # rightly, and with a timestamp within five minutes of ours
    status: int
    in_flight: int  # at this endpoint, with this request


def read_ledger(path: Path) -> list[Arrival]:
    """In order of arrival."""
    with path.open() as ledger:
        return [Arrival(*json.loads(line)) for line in ledger if line.endswith("\n")]


class Receiver:
    def __init__(self, ledger: TextIO) -> None:
        self._ledger = ledger
        self._verifier = Webhook(SECRET)
        self._in_flight: Counter[str] = Counter()
        self._refused: set[str] = set()

    async def answer(self, request: web.Request) -> web.Response:
        try:
            body = await request.read()
        except ConnectionError:  # the sender died in mid-request
            return web.Response(status=400)
        name, event_id = request.match_info["endpoint"], request.headers["webhook-id"]
        status = 500 if WEBHOOKS[name].refuses and self._refuse(event_id) else 200
        self._in_flight[name] += 1
        signed = self._is_signed(body, dict(request.headers))
        arrival = (time.time(), name, event_id, digest(body), signed, status, self._in_flight[name])
        self._ledger.write(json.dumps(arrival) + "\n")
        try:
            await asyncio.sleep(WEBHOOKS[name].delay)
        finally:
            self._in_flight[name] -= 1
        return web.Response(status=status)

    def _refuse(self, event_id: str) -> bool:
        if zlib.crc32(event_id.encode()) % _REFUSED_ONE_IN or event_id in self._refused:
            return False
        self._refused.add(event_id)
        return True

    def _is_signed(self, body: bytes, headers: dict[str, str]) -> bool:
        try:
            self._verifier.verify(body, headers)
        except (WebhookVerificationError, ValueError):
            return False
        return True


def serve(port: int, path: Path) -> None:
    with path.open("w", buffering=1) as ledger:
        app = web.Application()
        app.router.add_post("/{endpoint}", Receiver(ledger).answer)
        web.run_app(app, host="127.0.0.1", port=port, backlog=4096, access_log=None)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
