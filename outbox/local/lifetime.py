"""What `outbox dev` and `outbox demo` both need to start and to stop."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from outbox.celery import configuration
from outbox.celery.transport.check import check_broker
from outbox.errors import ConfigurationError
from outbox.local.process import Process, ProcessError
from outbox.settings import Settings


@contextmanager
def interruptible() -> Iterator[None]:
    """Make every polite way to end the process unwind like Ctrl-C, so that clean-up runs."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores the signal.
        numbers.append(signal.SIGHUP)
    with ExitStack() as handlers:
        for number in numbers:
            previous = signal.signal(number, signal.default_int_handler)
            handlers.callback(signal.signal, number, previous)
        yield


@contextmanager
def supervising() -> Iterator[ExitStack]:
    """Yield the stack of what runs. A failed child's log is printed before the command's error."""
    configuration.use({})  # The user's CELERY_CONFIG_MODULE is meant for their own app.
    try:
        with interruptible(), ExitStack() as running:
            yield running
    except ProcessError as error:
        summary, _, log = str(error).partition("\n")
        if not log:
            raise
        print(log, file=sys.stderr)
        raise ProcessError(f"{summary}: its log is above") from error


def require_broker(settings: Settings) -> None:
    """A worker would retry for ever; someone at a terminal wants to be told."""
    problems = [check.problem for check in check_broker(settings)]
    if all(problems):
        raise ConfigurationError(f"{problems[0]}. Without OUTBOX_BROKER_URL, a Redis is started")


def check_running(processes: list[Process]) -> None:
    for process in processes:
        if not process.running:
            raise process.failure(f"ended with code {process.returncode}")
