"""A webhook receiver that costs little CPU, since it shares the cores with what is measured.

POST /DELAY/ANYTHING answers after DELAY milliseconds. GET /count, /arrivals and /reset report.
"""

import asyncio
import json
import re
import sys
import time

import uvloop

OK = b"HTTP/1.1 204 No Content\r\n\r\n"
LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
WEBHOOK_ID = re.compile(rb"\r\nwebhook-id: *(\S+)", re.IGNORECASE)


class Ledger:
    def __init__(self):
        self.requests = self.in_flight = self.peak = 0
        self.arrivals = {}

    def report(self, path):
        if path == b"/reset":
            self.__init__()
        if path == b"/arrivals":
            return {key.split()[0].decode(): at for key, at in self.arrivals.items()}
        return {"requests": self.requests, "distinct": len(self.arrivals), "peak": self.peak}


class Connection(asyncio.Protocol):
    def __init__(self, ledger):
        self.ledger = ledger
        self.buffer = b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if not found or len(body) < (int(length[1]) if length else 0):
            return
        self.buffer = b""
        method, path, _ = head.split(b" ", 2)
        ledger = self.ledger
        if method == b"GET":
            text = json.dumps(ledger.report(path)).encode()
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)
            )
            return
        ledger.requests += 1
        ledger.arrivals.setdefault(WEBHOOK_ID.search(head)[1] + b" " + path, time.monotonic())
        ledger.in_flight += 1
        ledger.peak = max(ledger.peak, ledger.in_flight)
        if delay := int(path.split(b"/")[1]):
            asyncio.get_running_loop().call_later(delay / 1000, self.answer)
        else:
            self.answer()

    def answer(self):
        self.ledger.in_flight -= 1
        if not self.transport.is_closing():
            self.transport.write(OK)


async def serve(port):
    ledger = Ledger()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(ledger), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
