"""Parses and renders templates. Run as a script, this file is the child process that renders.

Liquid keeps a template away from Python. The process bounds what Liquid cannot: a chain of
filters may take any time and memory. The script imports nothing of the outbox's, to start fast.
"""

import io
import json
import os
import pickle
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn, Self

from liquid import BoundTemplate, Environment, RenderContext, is_undefined
from liquid.exceptions import LiquidError

MAX_MEMORY = 512 * 1024 * 1024
MAX_LOOP_ITERATIONS = 100_000
OUTPUT_ALLOWANCE = 256 * 1024  # bytes, beyond twice the payload's size
# After this much work the child leaves the rest of a batch, so that another tenant gets a turn.
TURN_SECONDS = 0.05

_CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]{1,100})?", re.ASCII)


class _Number(float):
    """A JSON number with a fraction or an exponent, which prints with the digits that it had."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


class _Fields(dict[str, Any]):
    """The event's fields, which also answer to the API's spelling, such as `routingKey`."""

    def __missing__(self, name: object) -> Any:
        known = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), str(name))
        known = "event_id" if name == "id" else known
        if known not in self:
            raise KeyError(name)
        return self[known]


class _Output(io.StringIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = self._left = limit

    def write(self, text: str) -> int:
        self._left -= len(text.encode())
        if self._left < 0:
            raise ValueError(f"its output is over {self._limit:,} bytes, the limit for this event")
        return super().write(text)


class _Liquid(Environment):
    loop_iteration_limit = MAX_LOOP_ITERATIONS


def _to_json(value: Any) -> str:
    if is_undefined(value):
        return "null"
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, dict):
        members = (f"{_to_json(name)}:{_to_json(item)}" for name, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(map(_to_json, value)) + "]"
    # Half a surrogate pair has no UTF-8 form, so it stays an escape.
    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return written.encode(errors="backslashreplace").decode()


_LIQUID = _Liquid()
_LIQUID.add_filter("json", _to_json)
del _LIQUID.tags["include"], _LIQUID.tags["render"]


def find_mistake(source: str) -> str | None:
    try:
        used = _LIQUID.from_string(source).analyze().filters
    except (LiquidError, RecursionError) as error:
        return _explain(error)
    unknown = used.keys() - _LIQUID.filters.keys()
    return f"there is no filter {min(unknown)!r:.40}" if unknown else None


def render(source: str, body: bytes, event: dict[str, Any]) -> tuple[bytes, str]:
    """The new body and its content type, which the template may assign to `content_type`."""
    template, output = _parse(source), _Output(OUTPUT_ALLOWANCE + 2 * len(body))
    variables = {"payload": _read_payload(body), "event": _Fields(event)}
    context = RenderContext(template, globals=variables)
    template.render_with_context(context, output)
    text, content_type = output.getvalue(), context.locals.get("content_type")
    if content_type is None:
        try:
            json.loads(text, parse_int=str, parse_constant=_refuse_constant)
            content_type = "application/json"
        except ValueError:
            content_type = "text/plain; charset=utf-8"
    if not isinstance(content_type, str) or not _CONTENT_TYPE.fullmatch(content_type):
        raise ValueError("content_type must be a media type, such as application/json")
    return text.encode(), content_type


@lru_cache(maxsize=256)
def _parse(source: str) -> BoundTemplate:
    return _LIQUID.from_string(source)


def _read_payload(body: bytes) -> Any:
    try:
        return json.loads(body, parse_float=_Number, parse_constant=_refuse_constant)
    except ValueError:
        return body.decode(errors="replace") or None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"it needs over {MAX_MEMORY >> 20} MiB of memory, the limit"
    if isinstance(error, RecursionError):
        return "it, or the payload, is nested too deeply"
    if not isinstance(error, LiquidError):
        return str(error)[:200]
    line = ""
    if error.token and error.token.start_index >= 0:
        line = f" (line {error.token.source.count(chr(10), 0, error.token.start_index) + 1})"
    return f"{error.message!s:.200}{line}"


def _serve(max_cpu_seconds: float) -> None:
    """Each answer is the result or an error's text, the turn's CPU time, and whether it ended."""
    import resource

    with suppress(ValueError):  # macOS does not limit a process's memory
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.nice(5)
    link = socket.socket(fileno=0)
    requests = link.makefile("rb")
    while requests.peek(1):
        batch, began = pickle.load(requests), time.process_time()
        for number, job in enumerate(batch, 1):
            # The timer counts CPU time, so a busy machine fails no template. It ends the process.
            signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
            try:
                result: object = render(*job)
            except Exception as error:
                result = _explain(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            spent = time.process_time() - began
            is_last = number == len(batch) or spent > TURN_SECONDS
            answer = pickle.dumps((result, spent, is_last))
            link.sendall(len(answer).to_bytes(4) + answer)
            if is_last:
                break


if __name__ == "__main__":
    with suppress(ConnectionError):  # the parent has gone
        _serve(float(sys.argv[1]))
