"""One body of logic for both of PyMongo's clients.

It is a generator that yields what each PyMongo call returns, and is sent the call's result:
`reply = yield db.command(...)`. For the async client, that is where the waiting happens.
"""

from collections.abc import Generator
from typing import Any, TypeVar, cast

T = TypeVar("T")
Steps = Generator[Any, Any, T]


def run(steps: Steps[T]) -> T:
    result = None
    try:
        while True:
            result = steps.send(result)
    except StopIteration as stop:
        return cast(T, stop.value)


async def run_async(steps: Steps[T]) -> T:
    try:
        call = next(steps)
        while True:
            try:
                result = await call
            except BaseException as error:
                call = steps.throw(error)
            else:
                call = steps.send(result)
    except StopIteration as stop:
        return cast(T, stop.value)
