"""All that a job does: it appends the time to a file, which costs about a microsecond."""

import os
import struct
import time
from functools import cache

STAMP = struct.Struct("d")


@cache
def _file():
    return os.open(os.environ["BENCH_STAMPS"], os.O_WRONLY | os.O_APPEND)


def stamp():
    os.write(_file(), STAMP.pack(time.monotonic()))
