"""The demo's webhook receiver, which fails on cue, and the check of what it got."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from standardwebhooks import Webhook, WebhookVerificationError

from outbox.local.ports import LOOPBACK
from outbox.security.signing import generate_secret

MAX_ATTEMPTS = 3
RETRIED, DOOMED = "evt_03", "evt_05"
_CUES = {RETRIED: [500, 200], DOOMED: [500] * MAX_ATTEMPTS}


@dataclass(frozen=True)
class Arrival:
    body: bytes
    signed: bool
    answer: int


class Receiver:
    def __init__(self) -> None:
        self.secret = generate_secret()
        self.arrivals: defaultdict[str, list[Arrival]] = defaultdict(list)
        self._server = ThreadingTCPServer((LOOPBACK, 0), partial(_Handler, self))
        self._server.daemon_threads = True
        self._server.socket.listen(64)
        self.url = f"http://{LOOPBACK}:{self._server.server_address[1]}/hook"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def take(self, headers: dict[str, str], body: bytes) -> int:
        try:
            Webhook(self.secret).verify(body, headers)
            signed = True
        except (WebhookVerificationError, ValueError):
            signed = False
        event_id = headers.get("webhook-id", "")
        earlier = self.arrivals[event_id]
        answer = next(iter(_answers(event_id)[len(earlier) :]), 200)
        earlier.append(Arrival(body, signed, answer))
        return answer

    def problems(self, committed: Mapping[str, str]) -> list[str]:
        """Compare what arrived with the committed payloads, which are keyed by eventId."""
        found = [
            f"{event_id!r} arrived but was never committed"
            for event_id, arrivals in self.arrivals.items()
            if arrivals and event_id not in committed
        ]
        for event_id, payload in committed.items():
            arrivals, expected = self.arrivals[event_id], len(_answers(event_id))
            if len(arrivals) != expected:
                found.append(f"{event_id} arrived {len(arrivals)} times, not {expected}")
            if any(arrival.body != payload.encode() for arrival in arrivals):
                found.append(f"{event_id} arrived with another body")
            if not all(arrival.signed for arrival in arrivals):
                found.append(f"{event_id} arrived with a bad signature")
        return found


def _answers(event_id: str) -> list[int]:
    return _CUES.get(event_id, [200])


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, receiver: Receiver, *arguments: Any) -> None:
        self._receiver = receiver
        super().__init__(*arguments)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.send_response_only(self._receiver.take(headers, body))
        self.send_header("Content-Length", "0")
        self.end_headers()
