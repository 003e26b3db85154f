"""Making independent calls to MongoDB at once, so that they share one round trip's wait."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar, overload

from outbox.threads import DaemonThreads

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


class Overlap:
    def __init__(self) -> None:
        self._threads = DaemonThreads("outbox-overlap")

    @overload
    def __call__(self, a: Callable[[], A], b: Callable[[], B] | None, /) -> tuple[A, B | None]: ...

    @overload
    def __call__(
        self,
        a: Callable[[], A],
        b: Callable[[], B] | None,
        c: Callable[[], C] | None,
        /,
    ) -> tuple[A, B | None, C | None]: ...

    @overload
    def __call__(
        self,
        a: Callable[[], A],
        b: Callable[[], B] | None,
        c: Callable[[], C] | None,
        d: Callable[[], D] | None,
        /,
    ) -> tuple[A, B | None, C | None, D | None]: ...

    def __call__(self, first: Callable[[], Any], /, *others: Any) -> tuple[Any, ...]:
        """Return each call's result, or None for a call that is None.

        An error is raised only once every call has ended, so a retry never races with its own past.
        """
        futures = [call and self._threads.submit(call) for call in others]
        try:
            result = first()
        finally:
            wait([future for future in futures if future])
        return result, *(future and future.result() for future in futures)
