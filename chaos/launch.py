"""The `celery` command, with a wall clock that is off by the seconds in the file CHAOS_CLOCK.

The file may change at any time. The monotonic clock stays right, as it does on a real machine.
"""

import os
import threading
import time
from pathlib import Path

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


if __name__ == "__main__":
    follow(Path(os.environ["CHAOS_CLOCK"]))
    main()
