"""The rate and the cap of an endpoint whose requests the poller does not see.

Those are a pull endpoint's answers and a webhook's batches. Every process keeps to the limits
through the endpoint's `allowance`: what is `left` of its rate `at` some time, and the open
`requests`, each with the time `until` which it counts if its worker dies.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from outbox.store.collections import Collections, Document


class Grant(NamedTuple):
    number: int
    wait: float = 0.0  # If the rate granted nothing, it will after this many seconds.


class Allowances:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def take_messages(self, endpoint_id: str, wanted: int, now: datetime) -> int:
        """A consumer asks now and then, so it may save up a second of its rate."""
        return self._take(endpoint_id, wanted, now, 1.0, []).number

    def begin_request(self, endpoint_id: str, request: str, now: datetime, seconds: float) -> Grant:
        opened = {"id": request, "until": now + timedelta(seconds=seconds)}
        return self._take(endpoint_id, 1, now, 0.1, [opened])

    def end_request(self, endpoint_id: str, request: str) -> None:
        update = {"$pull": {"allowance.requests": {"id": request}}}
        self._endpoints.update_one({"_id": endpoint_id}, update)

    def _take(
        self, endpoint_id: str, wanted: int, now: datetime, burst: float, opened: list[Document]
    ) -> Grant:
        fields = ("allowance", "maxConcurrency", "rateLimit")
        while row := self._endpoints.find_one({"_id": endpoint_id}, fields):
            old = row.get("allowance", {})
            requests = [one for one in old.get("requests", ()) if one["until"] > now] + opened
            if len(requests) > row["maxConcurrency"]:
                return Grant(0)
            new: Document = {"requests": requests}
            number = wanted
            if rate := row.get("rateLimit"):
                most, at = max(1, rate * burst), old.get("at", now)
                earned = max(0, (now - at).total_seconds()) * rate
                left = min(most, old.get("left", most) + earned)
                if not (number := min(wanted, int(left))):
                    return Grant(0, (1 - left) / rate)
                new |= {"left": left - number, "at": max(at, now)}
            unchanged = {"_id": endpoint_id, "allowance": old or None}
            if self._endpoints.update_one(unchanged, {"$set": {"allowance": new}}).matched_count:
                return Grant(number)
        return Grant(wanted)  # The endpoint is deleted, which the start of its deliveries finds.
