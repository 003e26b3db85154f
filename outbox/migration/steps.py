"""The conversions from format 1 to format 2, each under the words that report its progress.

A step may be killed at any point and is then run again from its start. A migrator that was paused
may even resume it while workers deliver. So each write must be conditional on the old spelling.
A step names no index, since the indexes change around it.
"""

from collections.abc import Callable

from outbox.migration import (
    body_sizes,
    buckets,
    dead_letters,
    erased_headers,
    handlers,
    lanes,
    portal,
    shown_urls,
)
from outbox.settings import Settings
from outbox.store import Store

Step = Callable[[Store, Settings], None]

# These run in order, once the old workers have stopped. Nothing is delivered meanwhile.
STEPS: dict[str, Step] = {
    "putting the waiting deliveries in lanes": lanes.convert,
    "marking the dead letters": dead_letters.convert,
    "binding the handlers of fanout exchanges": handlers.convert,
    "marking the webhooks that customers made": portal.convert,
    "masking the tokens in webhook URLs": shown_urls.convert,
    "measuring the bodies of open deliveries": body_sizes.convert_open,
    "giving the open deliveries their buckets": buckets.convert_open,
}

# These run beside delivery, so they may read all of the finished history.
HISTORY_STEPS: dict[str, Step] = {
    "giving the finished deliveries their buckets": buckets.convert_finished,
    "measuring the bodies of finished deliveries": body_sizes.convert_finished,
    "removing the headers of erased events": erased_headers.convert,
}
