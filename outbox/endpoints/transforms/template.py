"""Checks and renders templates. Run as a module, this file is the child process that renders.

Liquid keeps a template away from Python. The process bounds what Liquid cannot: a chain of
filters may take any time and memory. It imports nothing outside this folder, to start fast.
"""

import io
import math
import os
import re
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from typing import Any, TextIO

from liquid import RenderContext
from liquid.exceptions import LiquidError, LoopIterationLimitError

from outbox.endpoints.transforms import escaping
from outbox.endpoints.transforms.language import LIQUID, parse
from outbox.endpoints.transforms.values import from_json, to_text

# Each limit grows with the payload, so that a large event gets the same template through.
CPU_SECONDS_PER_MIB = 5
MAX_MEMORY, MEMORY_PER_BYTE = 512 * 1024 * 1024, 100
MAX_LOOP_ITERATIONS = 100_000  # Each byte of the payload allows one more.
EXTRA_OUTPUT_BYTES = 256 * 1024  # The output may have this much beyond twice the payload.
# After this much work the child leaves the rest of a batch, so that another tenant gets a turn.
TURN_SECONDS = 0.05
TURN_BYTES = 1024 * 1024

_CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]{1,100})?", re.ASCII)


class _Fields(dict[str, Any]):
    """The event's fields, which also answer to the API's spelling, such as `routingKey`."""

    def __missing__(self, name: object) -> Any:
        known = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), str(name))
        known = "event_id" if name == "id" else known
        if known not in self:
            raise KeyError(name)
        return self[known]


class _Output(io.StringIO):
    def __init__(self, limit: float = math.inf) -> None:
        self.pieces: list[str] = []
        self._limit, self._size = limit, 0

    def write(self, text: str) -> int:
        self._size += len(text)
        self.check_size(self._size)
        self.pieces.append(text)
        return len(text)

    def check_size(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"its output is over {self._limit:,} bytes, the limit for this event")

    def getvalue(self) -> str:
        return escaping.combined(self.pieces)


class _Context(RenderContext):
    max_iterations = MAX_LOOP_ITERATIONS

    def get_buffer(self, buf: TextIO | None = None) -> io.StringIO:
        return _Output()

    def raise_for_loop_limit(self, length: int = 1) -> None:
        if math.prod((loop.length for loop in self.loops), start=length) > self.max_iterations:
            raise LoopIterationLimitError("loop iteration limit reached", token=None)


def find_mistake(source: str) -> str | None:
    try:
        used = LIQUID.from_string(source).analyze().filters
    except (LiquidError, RecursionError) as error:
        return _explain(error)
    unknown = used.keys() - LIQUID.filters.keys()
    return f"there is no filter {min(unknown)!r:.40}" if unknown else None


def render(source: str, body: bytes, event: dict[str, Any]) -> tuple[bytes, str]:
    """The new body and its content type, which the template may assign to `content_type`."""
    template, output = parse(source), _Output(EXTRA_OUTPUT_BYTES + 2 * len(body))
    now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    variables = {"payload": _read_payload(body), "event": _Fields(event)}
    context = _Context(template, globals=variables | {"now": now, "today": now[:10]})
    context.max_iterations += len(body)
    template.render_with_context(context, output)
    declared = to_text(context.locals.get("content_type"))
    if declared and not _CONTENT_TYPE.fullmatch(declared):
        raise ValueError("content_type must be a media type, such as application/json")
    text, content_type = escaping.finish(output.pieces, str(declared))
    # Half a surrogate pair has no UTF-8 form, so it stays an escape.
    output.check_size(len(result := text.encode(errors="backslashreplace")))
    return result, content_type


def _read_payload(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError:
        return body.decode(errors="replace") or None


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "it needs more memory than the limit for this event"
    if isinstance(error, RecursionError):
        return "it, or the payload, is nested too deeply"
    if not isinstance(error, LiquidError):
        return str(error)[:200]
    line = ""
    if error.token and error.token.start_index >= 0:
        line = f" (line {error.token.source.count(chr(10), 0, error.token.start_index) + 1})"
    return f"{error.message!s:.200}{line}"


def _serve(link: Connection) -> None:
    """Each answer is the result or an error's text, the turn's CPU time, and whether it ended."""
    import resource

    _, most_memory = resource.getrlimit(resource.RLIMIT_AS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.nice(5)
    max_cpu_seconds = link.recv()
    while True:
        batch, began, sent = link.recv(), time.process_time(), 0
        for number, job in enumerate(batch, 1):
            size = len(job[1])
            memory = MAX_MEMORY + MEMORY_PER_BYTE * size
            with suppress(ValueError):  # macOS does not limit a process's memory
                resource.setrlimit(resource.RLIMIT_AS, (memory, most_memory))
            seconds = max_cpu_seconds + CPU_SECONDS_PER_MIB * size / 2**20
            # The timer counts CPU time, so a busy machine fails no template. It ends the process.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                result: object = render(*job)
            except Exception as error:
                result = _explain(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            spent = time.process_time() - began
            sent += len(result[0]) if isinstance(result, tuple) else 0
            is_last = number == len(batch) or spent > TURN_SECONDS or sent > TURN_BYTES
            link.send((result, spent, is_last))
            if is_last:
                break


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has gone
        _serve(Connection(int(sys.argv[1])))
