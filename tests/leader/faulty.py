from collections import Counter

from outbox.leader import MemoryLeases


def down(call):
    raise ConnectionError("the backend is down")


class Faulty(MemoryLeases):
    """Each keyword names a method, and gives a function that is handed the real call."""

    def __init__(self, **faults):
        super().__init__()
        self.faults = faults
        self.calls = Counter()
        for method in ("acquire", "renew", "release", "register", "withdraw"):
            setattr(self, method, self._intercepted(method, getattr(self, method)))

    def _intercepted(self, method, real):
        def intercepted(*args, **options):
            self.calls[method] += 1
            fault = self.faults.get(method, lambda call: call())
            return fault(lambda: real(*args, **options))

        return intercepted
