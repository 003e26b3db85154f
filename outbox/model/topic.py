"""Topic matching as RabbitMQ does it: `*` is one word, and `#` is zero or more."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class _Node(Generic[T]):
    __slots__ = ("children", "repeats", "values")

    def __init__(self, *, repeats: bool = False) -> None:
        self.children: dict[str, _Node[T]] = {}
        self.repeats = repeats  # reached by `#`, so it takes any further word
        self.values: list[T] = []


class TopicTrie(Generic[T]):
    """Patterns share their first words, and a key walks all branches that fit it at once.

    A node is visited at most once for each word of the key, so no mix of `#` backtracks.
    """

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def add(self, pattern: str, value: T) -> None:
        node = self._root
        for word in _words(pattern):
            if word == "#" and node.repeats:
                continue
            if word not in node.children:
                node.children[word] = _Node(repeats=word == "#")
            node = node.children[word]
        node.values.append(value)

    def match(self, key: str) -> list[T]:
        (last,) = deque(self.walk(key), maxlen=1)
        return [value for node in last for value in node.values]

    def walk(self, key: str) -> Iterator[list[_Node[T]]]:
        """The nodes that fit the key before its first word, and after each word."""
        nodes = _with_empty_hashes([self._root])
        yield nodes
        for word in _words(key):
            reached = [node for node in nodes if node.repeats]
            for label in (word, "*"):
                reached += [node.children[label] for node in nodes if label in node.children]
            nodes = _with_empty_hashes(reached)
            yield nodes


def topic_matches(pattern: str, key: str) -> bool:
    trie: TopicTrie[str] = TopicTrie()
    trie.add(pattern, pattern)
    return bool(trie.match(key))


def _with_empty_hashes(nodes: list[_Node[T]]) -> list[_Node[T]]:
    hashes = [node.children["#"] for node in nodes if "#" in node.children]
    return list(dict.fromkeys(nodes + hashes))


def _words(text: str) -> list[str]:
    # The empty key has no words, whereas "." has two empty ones.
    return text.split(".") if text else []
