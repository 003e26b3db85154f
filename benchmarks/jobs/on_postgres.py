"""PgQueuer and Procrastinate. Run this module with a name and a URL to start a worker."""

import asyncio
import sys
from contextlib import asynccontextmanager

import asyncpg
import procrastinate
from pgqueuer import AsyncpgDriver, PgQueuer, Queries

from benchmarks.jobs.stamps import stamp

_AT_ONCE = 100


async def nothing(*_):
    stamp()


@asynccontextmanager
async def _pgqueuer(url):
    """Yield functions that create the tables, enqueue so many jobs, and work."""
    connection = await asyncpg.connect(url)
    queries, worker = Queries(AsyncpgDriver(connection)), PgQueuer(AsyncpgDriver(connection))
    worker.entrypoint("nothing")(nothing)
    try:
        yield (
            queries.install,
            lambda count: queries.enqueue(["nothing"] * count, [None] * count, [0] * count),
            lambda: worker.run(batch_size=_AT_ONCE),
        )
    finally:
        await connection.close()


@asynccontextmanager
async def _procrastinate(url):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
    task = app.task(name="nothing")(nothing)
    async with app.open_async():
        yield (
            app.schema_manager.apply_schema_async,
            lambda count: task.batch_defer_async(*[{}] * count),
            lambda: app.run_worker_async(concurrency=_AT_ONCE),
        )


QUEUES = {"PgQueuer": _pgqueuer, "Procrastinate": _procrastinate}


async def _work(name, url):
    async with QUEUES[name](url) as (_, _, work):
        await work()


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
