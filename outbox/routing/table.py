"""One tenant's exchanges and bindings, arranged for look-up."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

from outbox.model.customers import is_customer
from outbox.model.topic import TopicTrie
from outbox.model.topology import BUILT_IN_EXCHANGES, Binding, ExchangeType

CACHED_ROUTES = 1024


class Addressed(Protocol):
    """What routing reads of an event."""

    @property
    def tenant(self) -> str: ...
    @property
    def exchange(self) -> str: ...
    @property
    def routing_key(self) -> str: ...
    @property
    def by_tenant(self) -> bool: ...


class Reach(NamedTuple):
    endpoint_ids: tuple[str, ...]
    passed_over: tuple[str, ...] = ()  # These are bound, but take no event from a customer.


class _Exchange:
    def __init__(self, kind: ExchangeType) -> None:
        self._kind = kind
        self._by_pattern: TopicTrie[Binding] = TopicTrie()
        self._by_key: dict[str, list[Binding]] = {}

    def add(self, binding: Binding) -> None:
        if self._kind == ExchangeType.TOPIC or binding.declared:
            self._by_pattern.add(binding.key, binding)
        else:
            self._by_key.setdefault(self._lookup_key(binding.key), []).append(binding)

    def match(self, key: str) -> list[Binding]:
        return self._by_pattern.match(key) + self._by_key.get(self._lookup_key(key), [])

    def _lookup_key(self, key: str) -> str:
        return key if self._kind == ExchangeType.DIRECT else ""


class RoutingTable:
    """Never changes: build a new one when the routes do.

    A binding from or to an exchange that does not exist has no effect. But a handler's keys
    are topic patterns whatever the tenant makes of its exchange, so that a customer who deletes
    the exchange or gives it another type cannot change what the handler gets.
    """

    def __init__(self, exchanges: Mapping[str, ExchangeType], bindings: Iterable[Binding]) -> None:
        kinds = {**exchanges, **BUILT_IN_EXCHANGES}
        self._exchanges = {name: _Exchange(kind) for name, kind in kinds.items()}
        self._own_events_only: set[str | None] = set()
        for binding in bindings:
            if binding.declared and binding.source not in self._exchanges:
                self._exchanges[binding.source] = _Exchange(ExchangeType.TOPIC)
            if binding.own_events_only:
                self._own_events_only.add(binding.endpoint)
            if source := self._exchanges.get(binding.source):
                source.add(binding)
        self._cached = lru_cache(CACHED_ROUTES)(self._follow)

    def reach(self, event: Addressed) -> Reach:
        """Decide which endpoints get the event, before their filters."""
        bound = self.route(event.exchange, event.routing_key)
        if not is_customer(event.tenant, event.by_tenant):
            return Reach(bound)
        passed_over = tuple(id_ for id_ in bound if id_ in self._own_events_only)
        return Reach(tuple(id_ for id_ in bound if id_ not in passed_over), passed_over)

    def route(self, exchange: str, routing_key: str) -> tuple[str, ...]:
        """The ids of the endpoints that the key reaches, sorted, each once."""
        return self._cached(exchange, routing_key)

    def _follow(self, start: str, routing_key: str) -> tuple[str, ...]:
        endpoints = set()
        waiting = [(start, False)]
        seen = set(waiting)
        while waiting:
            name, via_token = waiting.pop()
            exchange = self._exchanges.get(name)
            for binding in exchange.match(routing_key) if exchange else ():
                if binding.only is not None and routing_key not in binding.only:
                    continue
                if binding.endpoint is not None and (binding.to_tenant or not via_token):
                    endpoints.add(binding.endpoint)
                elif binding.exchange is not None:
                    step = (binding.exchange, via_token or binding.by_token)
                    waiting += {step} - seen
                    seen.add(step)
        return tuple(sorted(endpoints))
