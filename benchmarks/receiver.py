"""A webhook receiver that notes when each event first arrives.

POST /DELAY/ANYTHING answers after DELAY milliseconds. GET /count, /arrivals and /reset report.
"""

import asyncio
import json
import sys
import time

from chaos.listener import listen


class Ledger:
    def __init__(self):
        self.requests = self.in_flight = self.peak = 0
        self.arrivals = {}

    def receive(self, request):
        if request.method == "GET":
            request.answer(200, json.dumps(self._report(request.path)).encode())
            return
        self.requests += 1
        self.arrivals.setdefault((request.headers["webhook-id"], request.path), time.monotonic())
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        if delay := int(request.path.split("/")[1]):
            asyncio.get_running_loop().call_later(delay / 1000, self._answer, request)
        else:
            self._answer(request)

    def _answer(self, request):
        self.in_flight -= 1
        request.answer()

    def _report(self, path):
        if path == "/reset":
            self.__init__()
        if path == "/arrivals":
            return {event_id: at for (event_id, _), at in self.arrivals.items()}
        return {"requests": self.requests, "distinct": len(self.arrivals), "peak": self.peak}


if __name__ == "__main__":
    listen(int(sys.argv[1]), Ledger().receive)
