"""Times, sizes and destinations as the pages show them."""

from contextlib import suppress
from datetime import datetime

from outbox.endpoints.text import to_text
from outbox.errors import InvalidInput
from outbox.manage.views import AttemptInfo, BackfillInfo
from outbox.model.fields import read_time
from outbox.model.names import EVERY_TENANT
from outbox.ops.wording import duration_text


def utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def time_field(text: str) -> str:
    """Spell a time of a query as a datetime-local field needs it, which has no time zone."""
    with suppress(InvalidInput):
        if time := read_time("the time", text):
            return f"{time:%Y-%m-%dT%H:%M:%S.%f}"[:-3].removesuffix(".000").removesuffix(":00")
    return ""


def relative(time: datetime, now: datetime) -> str:
    seconds = (time - now).total_seconds()
    distance = abs(seconds)
    if distance < 1:
        return "now"
    text = f"{distance:.0f}s" if distance < 10 else duration_text(distance)
    return f"in {text}" if seconds > 0 else f"{text} ago"


def number(count: float) -> str:
    return f"{count:,}"


def size(count: int) -> str:
    if count < 1024:
        return f"{count:,} B"
    return f"{count / 1024:.1f} KiB" if count < 1024**2 else f"{count / 1024**2:.1f} MiB"


def milliseconds(duration: float) -> str:
    return f"{duration:.0f} ms" if duration < 1000 else duration_text(duration / 1000)


def sentence(message: str) -> str:
    return message[:1].upper() + message[1:].removesuffix(".") + "."


def says_more(attempt: AttemptInfo) -> bool:
    """Whether an attempt's error says more than the status code and response that it may quote."""
    rest = (attempt.error or "").removeprefix(f"HTTP {attempt.status_code}").removeprefix(":")
    return not "".join((attempt.response or "").split()).startswith("".join(rest.split()))


def tenant_name(tenant: str) -> str:
    return "every tenant" if tenant == EVERY_TENANT else tenant


def percent_done(backfill: BackfillInfo) -> int:
    """Estimate a backfill's progress from how far it has come in its period."""
    if not backfill.running or backfill.since >= backfill.until:
        return 100
    return int(100 * ((backfill.reached - backfill.since) / (backfill.until - backfill.since)))


def detail(value: object) -> str:
    """Write one value of an audit entry's details."""
    if isinstance(value, datetime):
        return utc(value)
    if isinstance(value, dict) and value.keys() == {"old", "new"}:
        return f"{detail(value['old'])} → {detail(value['new'])}"
    if value in (None, []):
        return "none"
    return to_text(value)
