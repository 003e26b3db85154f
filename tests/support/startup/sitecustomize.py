"""Python runs this first in each process that the tests start from nothing.

Looking for garbage among the modules, as they load and again at the exit, would take over a third
of such a process's CPU.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
