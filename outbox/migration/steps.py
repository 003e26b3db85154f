"""The conversions from format 1 to format 2, each under the words that report its progress.

A step may be killed at any point and is then run again from its start. A migrator that was paused
may even resume it while workers deliver. So each write must be conditional on the old spelling.
A step names no index, since the indexes change around it.
"""

from collections.abc import Callable

from outbox.migration import deliveries, endpoints, events, portal
from outbox.migration.deliveries import IN_USE, OPEN
from outbox.store import Store

Step = Callable[[Store], None]

# These run in order, once the old workers have stopped. Nothing is delivered meanwhile.
STEPS: dict[str, Step] = {
    "putting the waiting deliveries in lanes": deliveries.add_lanes,
    "giving customers' events their own ordering keys": deliveries.split_shared_lines,
    "marking the dead letters": events.mark_dead_letters,
    "reopening the tasks that old workers could not route": events.reopen_unrouted_tasks,
    "binding the handlers of fanout exchanges": endpoints.bind_fanout_handlers,
    "marking the webhooks that customers made": portal.mark_customers_webhooks,
    "masking the tokens in webhook URLs": endpoints.mask_url_tokens,
    "measuring the bodies of open deliveries": lambda store: deliveries.add_sizes(store, OPEN),
    "giving the open deliveries their buckets": lambda store: deliveries.add_buckets(store, IN_USE),
}

# These run beside delivery, so they may read all of the finished history.
HISTORY_STEPS: dict[str, Step] = {
    "giving the finished deliveries their buckets": lambda store: deliveries.add_buckets(store, {}),
    "measuring the bodies of finished deliveries": lambda store: deliveries.add_sizes(store, {}),
    "removing the headers of erased events": events.remove_erased_headers,
    "giving malformed events to their own tenants": events.correct_tenants,
}
