"""The one rule of fairness: the tenant that has used least goes next, with its least used lane."""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from outbox.dispatch.commands import Lane


class Turns:
    def __init__(self) -> None:
        self.used: Counter[str | Lane] = Counter()  # It has an entry for tenants and for lanes.
        self._places: dict[str | Lane, int] = {}  # Among equals, the longest unserved goes first.
        self._back = count()

    def order(self, lanes: Iterable[Lane]) -> Iterator[Lane]:
        """Yield the lane whose turn it is. One that the caller does not `serve` drops out."""
        known, self._places = self._places, {}
        by_tenant: dict[str, list[tuple[int, int, Lane]]] = {}
        for lane in lanes:
            for key in (lane[0], lane):
                self._places.setdefault(key, known[key] if key in known else next(self._back))
            by_tenant.setdefault(lane[0], []).append((*self._rank(lane), lane))
        tenants = [(*self._rank(tenant), tenant) for tenant in by_tenant]
        heapify(tenants)
        for own in by_tenant.values():
            heapify(own)
        while tenants:
            own = by_tenant[tenant := heappop(tenants)[2]]
            _, place, lane = heappop(own)
            yield lane
            if self._places[lane] != place:
                heappush(own, (*self._rank(lane), lane))
            if own:
                heappush(tenants, (*self._rank(tenant), tenant))

    def serve(self, lane: Lane) -> None:
        self._places[lane] = self._places[lane[0]] = next(self._back)

    def charge(self, lane: Lane, cost: int) -> None:
        self.used[lane] += cost
        self.used[lane[0]] += cost

    def halve_usage(self) -> None:
        self.used = Counter({key: used // 2 for key, used in self.used.items() if used > 1})

    def _rank(self, key: str | Lane) -> tuple[int, int]:
        return self.used.get(key, 0), self._places[key]
