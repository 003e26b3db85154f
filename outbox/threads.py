"""Threads that do not hold up the process's exit, as those of `ThreadPoolExecutor` do.

A handler or a database call that hangs must not outlast OUTBOX_SHUTDOWN_TIMEOUT.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 60.0


def start_thread(name: str, function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def resolve(future: asyncio.Future[T], value: T) -> None:
    """Set a future's result from any thread, unless nobody waits for it any more."""

    def set_result() -> None:
        if not future.done():
            future.set_result(value)

    with suppress(RuntimeError):  # Its loop has closed.
        future.get_loop().call_soon_threadsafe(set_result)


class DaemonThreads(Executor):
    """An executor that starts a thread whenever none is idle. Its caller limits the work."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        if not self._idle.acquire(blocking=False):
            start_thread(self._name, self._serve)
        self._work.put((future, lambda: fn(*args, **kwargs)))
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._work.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()

    @staticmethod
    def _run(future: Future[Any], call: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = _new_loop()
        start_thread(name, self._serve)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _serve(self) -> None:
        try:
            self.loop.run_forever()
        finally:
            self.loop.close()


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # uvloop is not built for Windows
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
