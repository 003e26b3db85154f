import pytest

from outbox.model.topic import TopicTrie
from outbox.routing import topic_matches

# As RabbitMQ 4.2.5 answers: each key with the patterns that match it, beyond those that match all.
MATCH_ALL = {"#", "#.#"}
ANY_WORDS = {"*.#", "#.*"}
ANSWERS = {
    "": {""},
    "a": ANY_WORDS | {"*", "a", "a.#", "#.a"},
    "b": ANY_WORDS | {"*", "#.b.#"},
    "ab": ANY_WORDS | {"*"},
    "a*": ANY_WORDS | {"*", "a*"},
    "a.b": ANY_WORDS | {"*.*", "a.#", "a.*", "#.b.#"},
    "a.c": ANY_WORDS | {"*.*", "a.#", "a.*", "a.#.c"},
    "x.a": ANY_WORDS | {"*.*", "#.a"},
    "a.": ANY_WORDS | {"*.*", "a.#", "a.*"},
    ".a": ANY_WORDS | {"*.*", "#.a"},
    "a..c": ANY_WORDS | {"a.#", "a.*.c", "a.#.c", "a..c"},
    "a.b.c": ANY_WORDS | {"a.#", "a.*.c", "a.#.c", "#.b.#", "a.b.c"},
    "A.b.c": ANY_WORDS | {"#.b.#", "A.b.c"},
    "a.b.x.c": ANY_WORDS | {"a.#", "a.#.c", "#.b.#"},
}
PATTERNS = MATCH_ALL.union({"a.b#"}, *ANSWERS.values())


def trie_of(patterns):
    trie = TopicTrie()
    for pattern in patterns:
        trie.add(pattern, pattern)
    return trie


def steps(trie, key):
    return sum(map(len, trie.walk(key)))


@pytest.mark.parametrize("key", ANSWERS)
def test_recorded_answers(key):
    expected = ANSWERS[key] | MATCH_ALL
    assert {pattern for pattern in PATTERNS if topic_matches(pattern, key)} == expected
    assert sorted(trie_of(PATTERNS).match(key)) == sorted(expected)


def test_bindings_that_do_not_match_cost_nothing():
    def with_others(count):
        shapes = ("order.n{}", "n{}.#", "*.n{}.*", "#.n{}")
        return trie_of(["order.*", *(shape.format(n) for n in range(count) for shape in shapes)])

    few, many = with_others(1), with_others(2500)
    assert many.match("order.paid") == ["order.*"]
    assert steps(many, "order.paid") == steps(few, "order.paid")


@pytest.mark.parametrize("unit", ["#.", "#.a.", "#.*."])
def test_many_hashes_do_not_blow_up(unit):
    pattern, key = unit * 60 + "z", "a." * 127
    trie = trie_of([pattern])
    assert (trie.match(key + "y"), trie.match(key + "z")) == ([], [pattern])
    assert steps(trie, key + "y") <= (pattern.count(".") + 2) * (key.count(".") + 2)
