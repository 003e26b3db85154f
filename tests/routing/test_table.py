from itertools import pairwise, permutations

import pytest

from outbox.errors import InvalidInput
from outbox.model.topology import Binding, ExchangeType
from outbox.routing import RoutingTable, check_binding_depth
from outbox.routing.depth import MAX_BINDING_DEPTH, longest_path_through


def chain(names):
    return [Binding(str(source), "#", exchange=str(target)) for source, target in pairwise(names)]


def test_built_in_exchanges_exist_and_are_apart():
    table = RoutingTable({}, [Binding("events", "#", "a"), Binding("outbox.system", "#", "b")])
    assert (table.route("events", "k"), table.route("outbox.system", "k")) == (("a",), ("b",))


def test_direct_takes_the_key_literally_and_fanout_ignores_it():
    table = RoutingTable(
        {"d": ExchangeType.DIRECT, "f": ExchangeType.FANOUT},
        [Binding("d", "#", "hash"), Binding("d", "k", "k"), Binding("f", "other", "all")],
    )
    assert [table.route("d", key) for key in ("k", "#", "")] == [("k",), ("hash",), ()]
    assert table.route("f", "k") == ("all",)


def test_an_unknown_exchange_routes_nowhere():
    table = RoutingTable({}, [*chain(["events", "gone"]), Binding("gone", "#", "a")])
    assert table.route("gone", "k") == table.route("events", "k") == ()


def test_a_long_cycle_ends_and_reaches_each_endpoint_once():
    names = [str(n) for n in range(2000)]
    ends = [Binding("0", "*", "b"), Binding("1999", "k", "b"), Binding("1999", "#", "a")]
    table = RoutingTable(dict.fromkeys(names, ExchangeType.TOPIC), chain([*names, "0"]) + ends)
    assert table.route("0", "k") == ("a", "b")


@pytest.mark.parametrize(
    ("existing", "new", "hops"),
    [
        ([], "ab", 1),
        ([], "aa", 0),
        (["abc", "def"], "cd", 5),
        (["abcd", "ad", "efg", "eg"], "de", 6),
        (["abcdefg"], "ax", 1),
        (["abc"], "ca", 2),
        (["xabca", "yz"], "by", 5),
    ],
)
def test_longest_path(existing, new, hops):
    bindings = [binding for names in existing for binding in chain(names)]
    assert longest_path_through(bindings, *chain(new)) == hops


def test_the_depth_limit_holds_whichever_binding_comes_last():
    for last in range(MAX_BINDING_DEPTH + 1):
        bindings = chain(range(MAX_BINDING_DEPTH + 2))
        new = bindings.pop(last)
        with pytest.raises(InvalidInput, match=f"limit of {MAX_BINDING_DEPTH}"):
            check_binding_depth(bindings, new)
    *bindings, new = chain(range(MAX_BINDING_DEPTH + 1))
    check_binding_depth(bindings, new)
    check_binding_depth([*bindings, new], Binding(new.exchange, "#", "an endpoint is no hop"))


def test_a_dense_graph_is_measured_without_trying_every_path():
    *bindings, new = (chain(pair)[0] for pair in permutations(range(40), 2))
    assert longest_path_through(bindings, new) == 39
