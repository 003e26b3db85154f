"""The rate at which a stored backlog is worked off, and then how soon a lone job starts.

Each queue gets two processes that run jobs. The rate counts from the first job to the last, so
neither enqueueing nor the workers' start is part of it.
"""

import asyncio
import time
import uuid
from contextlib import AsyncExitStack

from celery import Celery

from benchmarks.jobs.stamps import STAMP
from benchmarks.measures import percentiles
from outbox import NewEvent, Outbox

_PROCESSES = 2
_LONE_JOBS_A_SECOND = 10
_REST_SECONDS = 1.0


def celery_tasks(site, size, *, tracked):
    command = ("-m", "celery", "-A", "benchmarks.jobs.on_celery", "worker", "-c", _PROCESSES)
    with Celery(broker=site.rig.broker_url, set_as_current=False) as app:
        outbox, task = Outbox(site.db), app.signature("nothing")

        def enqueue(count):
            for _ in range(count):
                outbox.enqueue(task) if tracked else task.delay()

        own = {"BENCH_INSTALL": "1"} if tracked else {}
        return _measure(site, size, enqueue, lambda env: site.run(*command, env=env | own))


def handlers(site, size):
    outbox = Outbox(site.db)

    def enqueue(count):
        for start in range(0, count, 1000):
            outbox.publish_many([NewEvent("nothing")] * min(1000, count - start))

    def start(env):
        site.start(_PROCESSES, env=env, handlers="benchmarks.jobs.on_handlers")
        return site.workers[0]

    return _measure(site, size, enqueue, start)


def on_postgres(site, size, *, name):
    from benchmarks.jobs.on_postgres import QUEUES
    from tests.leader.servers import Postgres

    (folder := site.rig.folder / uuid.uuid4().hex).mkdir()
    with Postgres(folder) as server, asyncio.Runner() as loop:
        url, stack = server.url.replace("+psycopg", ""), AsyncExitStack()
        install, enqueue, _ = loop.run(stack.enter_async_context(QUEUES[name](url)))

        def start(env):
            command = ("-m", "benchmarks.jobs.on_postgres", name, url)
            return [site.run(*command, env=env) for _ in range(_PROCESSES)].pop()

        try:
            loop.run(install())
            return _measure(site, size, lambda count: loop.run(enqueue(count)), start)
        finally:
            loop.run(stack.aclose())


def _measure(site, size, enqueue, start):
    (path := site.rig.folder / uuid.uuid4().hex).touch()

    def stamps(count):
        is_whole = lambda: path.stat().st_size >= count * STAMP.size  # noqa: E731
        worker.wait_until(is_whole, "run the jobs", timeout=size.scale_limit)
        if len(times := sorted(t for (t,) in STAMP.iter_unpack(path.read_bytes()))) != count:
            raise RuntimeError(f"{count} jobs were enqueued, but {len(times)} ran")
        return times

    enqueue(size.events)
    worker = start({"BENCH_STAMPS": str(path)})
    first, *_, last = stamps(size.events)
    time.sleep(_REST_SECONDS)
    sent = []
    for _ in range(size.seconds * _LONE_JOBS_A_SECOND):
        time.sleep(1 / _LONE_JOBS_A_SECOND)
        sent.append(time.monotonic())
        enqueue(1)
    lone = stamps(size.events + len(sent))[size.events :]
    delays = [began - at for began, at in zip(lone, sent, strict=True)]
    return {"jobs_per_second": (size.events - 1) / (last - first)} | percentiles(delays)
