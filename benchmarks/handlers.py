"""For OUTBOX_HANDLERS: a handler that tells the receiver of each event that it gets."""

import os
from urllib.request import ProxyHandler, Request, build_opener

from outbox import handler

_OPENER = build_opener(ProxyHandler({}))


@handler("forward", keys="handled", tenant="*")
def forward(event):
    url = f"{os.environ['BENCH_RECEIVER']}/0/{event.tenant}/forward"
    _OPENER.open(Request(url, b"", {"webhook-id": event.event_id})).close()
