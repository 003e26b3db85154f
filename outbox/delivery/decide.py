"""Turning a reply into the delivery's next status. No I/O happens here."""

from collections.abc import Sequence

from outbox.model.backoff import backoff
from outbox.model.delivery import DONE, Decision, Reason, Run, crashed_too_often
from outbox.model.names import Status
from outbox.model.reply import Outcome, Reply
from outbox.model.tasks import digests_in
from outbox.settings import Settings

# A fault of our own is not the endpoint's, so the delivery looks again at least this often.
_LONGEST_OWN_WAIT_SECONDS = 60.0


def attempts_allowed(settings: Settings, schedule: Sequence[float] | None) -> int:
    return settings.max_attempts if schedule is None else len(schedule) + 1


def decide(
    run: Run, reply: Reply, settings: Settings, schedule: Sequence[float] | None = None
) -> Decision:
    """`schedule` holds the endpoint's own waits, in seconds, if it has them."""
    outcome = reply.outcome
    if outcome is Outcome.SUCCEEDED:
        return DONE
    error = reply.error
    if outcome is Outcome.REJECTED:
        return Decision(Status.FAILED, error, reason=Reason.REJECTED, counter="failures")
    own_wait = min(settings.retry_max, _LONGEST_OWN_WAIT_SECONDS)
    if outcome is Outcome.GONE:
        return Decision(Status.PENDING, error)
    if outcome is Outcome.UNAVAILABLE:
        wait = backoff(run.attempt - run.failures, settings.retry_initial, own_wait)
        return Decision(Status.PENDING, error, wait, counter="ownFaults")
    if outcome is Outcome.INTERRUPTED:
        if run.crashes + 1 >= settings.max_crashes:
            error = crashed_too_often(settings.max_crashes)
            return Decision(Status.FAILED, error, reason=Reason.CRASHED, counter="crashes")
        wait = backoff(run.crashes, settings.retry_initial, own_wait) if run.crashes else 0
        return Decision(Status.PENDING, error, wait, counter="crashes")
    if digests_in(run.endpoint_id):  # Celery counts a task's retries, and names each wait.
        return Decision(Status.PENDING, error, reply.retry_after or 0, counter="failures")
    if reply.is_shared:  # It goes again in a smaller batch, unless the receiver asked for a rest.
        if reply.status_code == 429 or reply.retry_after is not None:
            return Decision(Status.PENDING, error, reply.retry_after or settings.retry_initial)
        return Decision(Status.PENDING, error, min(settings.retry_initial, 1), counter="ownFaults")
    if run.failures + 1 >= attempts_allowed(settings, schedule):
        return Decision(Status.FAILED, error, reason=Reason.EXHAUSTED, counter="failures")
    if schedule is None:
        wait = backoff(run.failures + 1, settings.retry_initial, settings.retry_max)
    else:
        wait = schedule[run.failures]
    if reply.retry_after is not None:
        asked = reply.retry_after
        wait = asked if outcome is Outcome.DECLINED else max(asked, wait)
    return Decision(Status.PENDING, error, wait, counter="failures")
