"""The limit on chains of exchanges. It is enforced on binding, so routing never cuts a path."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from outbox.errors import InvalidInput
from outbox.model.topology import Binding

MAX_BINDING_DEPTH = 10


def check_binding_depth(bindings: Iterable[Binding], new: Binding) -> None:
    """Raise InvalidInput if adding `new` to `bindings` makes too long a chain of exchanges."""
    if (hops := longest_path_through(bindings, new)) > MAX_BINDING_DEPTH:
        raise InvalidInput(
            f"binding {new.source!r} to {new.exchange!r} makes a chain of {hops} hops between "
            f"exchanges, over the depth limit of {MAX_BINDING_DEPTH}: bind closer to the source"
        )


def longest_path_through(bindings: Iterable[Binding], new: Binding) -> int:
    """The hops between exchanges on the longest chain that would use `new`, whatever the keys.

    A chain that touches a cycle counts all the cycle's exchanges: the exact longest path of a
    graph with cycles takes exponential time to find.
    """
    if new.exchange is None:
        return 0
    forward: dict[str, set[str]] = defaultdict(set)
    backward: dict[str, set[str]] = defaultdict(set)
    for binding in (*bindings, new):
        if binding.exchange is not None:
            forward[binding.source].add(binding.exchange)
            backward[binding.exchange].add(binding.source)
    involved = _reachable(backward, new.source) | _reachable(forward, new.exchange)
    reach = {name: _reachable(forward, name) & involved for name in involved}
    length: dict[str, int] = {}
    # An exchange reaches more than any that lies beyond its cycle, so those come first.
    for name in sorted(involved, key=lambda name: len(reach[name])):
        cycle = {other for other in reach[name] if name in reach[other]}
        length[name] = len(cycle) + max((length[other] for other in reach[name] - cycle), default=0)
    return max(length.values()) - 1


def _reachable(edges: Mapping[str, set[str]], start: str) -> set[str]:
    seen, waiting = {start}, [start]
    while waiting:
        fresh = edges.get(waiting.pop(), set()) - seen
        seen |= fresh
        waiting += fresh
    return seen
