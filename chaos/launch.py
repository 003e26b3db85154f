"""The `celery` command on a machine whose clock and network the fault run controls.

The wall clock is off by the seconds in the file CHAOS_CLOCK, which may change at any time. The
monotonic clock stays right, as it does on a real machine. CHAOS_DETOURS maps servers' ports to
those of relays. A URL could not do that, since drivers learn a replica set's ports from the set.
"""

import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

import time_machine
from celery.__main__ import main


def follow(path: Path) -> None:
    true_start = time.time() - time.monotonic()
    traveller = time_machine.travel(time.time()).start()

    def move(offset: float) -> float:
        traveller.move_to(true_start + time.monotonic() + offset)
        time.time()  # it runs on from its first reading
        return offset

    def watch(offset: float) -> None:
        while True:
            time.sleep(0.2)
            if (wanted := float(path.read_text())) != offset:
                offset = move(wanted)

    threading.Thread(target=watch, args=[move(float(path.read_text()))], daemon=True).start()


def detour(ports: dict[str, int]) -> None:
    connect = socket.socket.connect

    def through_relay(self: socket.socket, address: Any) -> None:
        if isinstance(address, tuple) and str(address[1]) in ports:
            address = (address[0], ports[str(address[1])])
        connect(self, address)

    socket.socket.connect = through_relay  # type: ignore[assignment,method-assign]


if __name__ == "__main__":
    follow(Path(os.environ["CHAOS_CLOCK"]))
    detour(json.loads(os.environ.get("CHAOS_DETOURS", "{}")))
    main()
