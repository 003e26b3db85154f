"""A Celery app with late acknowledgements. With BENCH_INSTALL it also runs the outbox."""

import os

from celery import Celery

from benchmarks.jobs.stamps import stamp
from outbox.celery import install

app = Celery("jobs", broker=os.environ["OUTBOX_BROKER_URL"])
app.conf.task_acks_late = True
app.task(stamp, name="nothing")
if "BENCH_INSTALL" in os.environ:
    install(app)
