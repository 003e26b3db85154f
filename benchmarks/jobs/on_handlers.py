"""For OUTBOX_HANDLERS."""

from benchmarks.jobs.stamps import stamp
from outbox import handler


@handler("nothing", keys="nothing", max_concurrency=1000)
async def nothing(event):
    stamp()
