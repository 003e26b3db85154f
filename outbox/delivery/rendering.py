"""Giving a job the body that its endpoint's transform makes."""

import logging

from outbox.endpoints.transforms.renderers import Renderers, TransformFailed
from outbox.model.delivery import TRANSFORM_FAILED
from outbox.model.event import Event
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply

log = logging.getLogger(__name__)


async def render(renderers: Renderers, job: Job) -> int:
    """Return the size of the new body. If there can be none, the job gets a reply instead."""
    endpoint, event = job.endpoint, job.event
    if not (endpoint and endpoint.transform and event):
        return 0
    job.transform = endpoint.transform
    try:
        job.event = await renderers.apply(endpoint.tenant, endpoint.transform, event, endpoint.id)
        return len(job.event.body)
    except TransformFailed as error:
        job.reply = Reply(Outcome.REJECTED, TRANSFORM_FAILED, str(error))
    except Exception as error:
        job.reply = own_fault(event, error)
    return 0


def own_fault(event: Event, error: Exception) -> Reply:
    """For example, there was no memory, thread or process to be had."""
    log.error("could not make the attempt", exc_info=error, extra={"eventId": event.event_id})
    return Reply(Outcome.UNAVAILABLE, f"the worker met {type(error).__name__}")
