"""For OUTBOX_HANDLERS: a handler that notes its call, then crashes, waits or returns."""

import os
from pathlib import Path

from outbox import handler
from tests.support.waiting import wait_for


@handler("suspect", keys="#")
def suspect(event):
    folder = Path(event.body.decode())
    (folder / event.event_id).touch()
    if event.routing_key == "crash":
        os._exit(9)
    if event.routing_key == "wait":
        wait_for((folder / "go").exists, timeout=200)
