"""Log lines as text or JSON, and one line for an outage instead of a flood."""

import json
import logging
import re
import threading
import time
from datetime import UTC, datetime
from typing import Any

from outbox.model.backoff import backoff

FIELDS = ("eventId", "endpoint", "attempt", "tenant", "outcome")
_REMINDER_SECONDS = 60.0

_RETRY_SECONDS = (0.1, 2.0)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def describe(error: BaseException) -> str:
    """One short line about an error of the database or the broker, without URL credentials."""
    text = str(error).partition(", Topology Description")[0].partition(", full error")[0]
    return f"{type(error).__name__}: {_CREDENTIALS.sub('', text)[:300]}"


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: record.__dict__[name] for name in FIELDS if name in record.__dict__}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("[%(asctime)s: %(levelname)s/%(name)s] %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        for name, value in _fields(record).items():
            line += f" {name}={json.dumps(value, ensure_ascii=False)}"
        if not record.name.startswith("outbox"):
            return line
        # Users' text must not be able to forge a line.
        return _escaped(line)

    def formatException(self, ei: Any) -> str:
        """An error may quote users' text, so no line of a traceback starts like a record."""
        return "\n".join(f"  {_escaped(line)}" for line in super().formatException(ei).split("\n"))


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(level: str, style: str) -> None:
    """Format the root logger's output, and let the outbox's own lines through at `level`."""
    root = logging.getLogger()
    if not root.handlers:
        root.addHandler(logging.StreamHandler())
    for handler in root.handlers:
        handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
        handler.setLevel(logging.NOTSET)
    logging.getLogger("outbox").setLevel(level)
    if level == "INFO":  # recovery is elected anew every few seconds
        logging.getLogger("outbox.leader").setLevel(logging.WARNING)


class Outage:
    """Logs when `activity` starts to fail, once a minute while it does, and when it works again."""

    def __init__(self, log: logging.Logger, activity: str) -> None:
        self._log = log
        self._activity = activity
        self._lock = threading.Lock()  # One outage fails several threads at the same moment.
        self._since = 0.0
        self._logged = 0.0
        self.failures = 0

    @property
    def duration(self) -> float:
        return time.monotonic() - self._since if self.failures else 0.0

    def failed(self, error: BaseException) -> float:
        """Return how many seconds to wait before the next try."""
        with self._lock:
            now = time.monotonic()
            if not self.failures:
                self._since = now
            if is_news := not self.failures or now - self._logged >= _REMINDER_SECONDS:
                self._logged = now
            self.failures += 1
            wait = backoff(self.failures, *_RETRY_SECONDS)
        if is_news:
            self._log.warning(
                "cannot %s, and will keep trying: %s", self._activity, describe(error)
            )
            self._log.debug("the cause", exc_info=error)
        return wait

    def ended(self) -> None:
        with self._lock:
            failures, duration, self.failures = self.failures, self.duration, 0
        if failures:
            self._log.info("can %s again, after %.1fs", self._activity, duration)
