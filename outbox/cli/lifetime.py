"""Starting and ending the process quickly: for most commands, that is most of their time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Imports make many objects and next to no garbage. `serve` and `dev` keep this threshold too.
_COLLECT_AFTER = 200_000


@contextmanager
def short_lived() -> Iterator[None]:
    """For the whole of `main`. The process must end with the block."""
    gc.set_threshold(_COLLECT_AFTER)
    try:
        yield
    finally:
        gc.freeze()  # or the interpreter would walk all objects once more
        _leave_monitors_asleep()


def _leave_monitors_asleep() -> None:
    """At exit PyMongo waits half a second for daemon threads that sleep, even a closed client's.

    It has no public switch for that. Should the name change, the command only ends later.
    """
    if wait := getattr(sys.modules.get("pymongo.synchronous.monitor"), "_shutdown_resources", None):
        atexit.unregister(wait)
