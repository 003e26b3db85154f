"""Keeps what was made from an endpoint's opened secrets, until the endpoint changes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from outbox.model.endpoint import Endpoint

MAX_CACHED_ENDPOINTS = 20_000
T = TypeVar("T")


class EndpointCache(Generic[T]):
    """Only one thread may use a cache. When it is full, the least recently used entry goes."""

    def __init__(self, make: Callable[[Endpoint], T], size: int = MAX_CACHED_ENDPOINTS) -> None:
        self._make = make
        self._size = size
        self._entries: OrderedDict[str, tuple[int, T]] = OrderedDict()

    def get(self, endpoint: Endpoint) -> T:
        entry = self._entries.get(endpoint.id)
        if entry is None or entry[0] != endpoint.revision:
            entry = self._entries[endpoint.id] = (endpoint.revision, self._make(endpoint))
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        self._entries.move_to_end(endpoint.id)
        return entry[1]
