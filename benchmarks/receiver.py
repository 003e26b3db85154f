"""A webhook receiver that notes when each event first arrives.

POST /DELAY/TENANT/NAME answers after DELAY milliseconds, or at GET /release if that comes first.
GET /count and /arrivals/TENANT report, and GET /reset forgets all arrivals.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict

from chaos.listener import listen


class Ledger:
    def __init__(self):
        self._waiting = {}
        self._reset()

    def receive(self, request):
        if request.method == "GET":
            request.answer(200, json.dumps(self._report(*request.path[1:].split("/"))).encode())
            return
        _, delay, tenant, _ = request.path.split("/")
        ids = [request.headers["webhook-id"].rpartition(":")[2]]
        if request.headers.get("outbox-routing-key") == "outbox.batch":
            ids = [event["eventId"] for event in json.loads(request.body)["events"]]
        for event_id in ids:  # Each event of a batch counts as a request.
            self._requests += 1
            self._arrivals[tenant].setdefault(event_id, (time.monotonic(), len(self._distinct)))
            self._distinct.add((event_id, request.path))
        self._peak = max(self._peak, len(self._waiting) + 1)
        if int(delay):
            key = object()
            self._waiting[key] = request._replace(body=b"")
            asyncio.get_running_loop().call_later(int(delay) / 1000, self._answer, key)
        else:
            request.answer(204)

    def _answer(self, key):
        if request := self._waiting.pop(key, None):
            request.answer(204)

    def _reset(self):
        self._requests = self._peak = 0
        self._distinct = set()
        # For each tenant and event: the time, and how many deliveries had arrived before it.
        self._arrivals = defaultdict(dict)

    def _report(self, what, tenant=None):
        if what == "arrivals":
            return self._arrivals[tenant]
        if what == "release":
            for key in list(self._waiting):
                self._answer(key)
        if what == "reset":
            self._reset()
        counts = {"requests": self._requests, "distinct": len(self._distinct)}
        return counts | {"in_flight": len(self._waiting), "peak": self._peak}


if __name__ == "__main__":
    listen(int(sys.argv[1]), Ledger().receive)
