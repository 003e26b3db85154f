import re
import threading
from collections import Counter
from contextlib import contextmanager
from signal import SIGCONT, SIGSTOP


@contextmanager
def paused(process):
    process.signal(SIGSTOP)
    try:
        yield
    finally:
        process.signal(SIGCONT)


@contextmanager
def holding(receiver):
    """Requests get no answer until the block ends."""
    released = threading.Event()
    receiver.respond = lambda request: released.wait(200) and 200
    try:
        yield
    finally:
        released.set()


def assert_no_flood(process, outages):
    """Each activity may complain once for each outage, and once more if it comes back unevenly."""
    log = process.log.partition("INFO/outbox")[2]
    assert "Traceback" not in log
    lines = re.findall(r"(?:WARNING|ERROR|CRITICAL)/([\w.]+)\] (\D{,30})", log)
    assert lines, "it kept the outage to itself"
    assert max(Counter(lines).values()) <= 2 * outages, Counter(lines)
