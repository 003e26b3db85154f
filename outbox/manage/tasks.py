"""Finding, cancelling and retrying enqueued Celery tasks: `admin.tasks`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple, cast

from bson import Timestamp

from outbox.dispatch.intake import Intake
from outbox.endpoints.handler.declaring import task_endpoints
from outbox.errors import Conflict, InvalidEvent, InvalidInput, NotFound
from outbox.manage import replays
from outbox.manage.deliveries import Deliveries
from outbox.manage.endpoints import Endpoints
from outbox.manage.event_lookup import task_events
from outbox.manage.event_views import summaries_of, tenant_of
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.scope import Section
from outbox.manage.views import Page, TaskCounts, TaskDetail, TaskInfo
from outbox.model.delivery import IDENTITY_LENGTH, new_token
from outbox.model.endpoint import Kind, State
from outbox.model.fields import read_key
from outbox.model.names import EVERY_TENANT, Status
from outbox.model.tasks import OPEN_STATES, STATES, TASKS_EXCHANGE, TaskState, lacks_last_step
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.rows import DeliveryRow, cancelled, key_of, new_delivery
from outbox.store.events.browse import ERASED_AT, EventFilter
from outbox.store.events.retention import identity_of
from outbox.store.events.states import EventClaim
from outbox.store.monitoring.series import LIVE_CAP
from outbox.store.paging import bad_cursor
from outbox.store.shards import EventRef

MAX_STEPS_SHOWN = 1000

_UNROUTED = [("events", Status.PENDING), ("events", Status.CLAIMED)]
# A listing reads these in turn. A task moves in the same direction, so none is missed.
_PARTS: dict[str | None, Sequence[tuple[str, Status | None]]] = {
    None: [*_UNROUTED, ("deliveries", None)],
    "scheduled": [*_UNROUTED, ("deliveries", Status.PENDING)],
    "waiting": [*_UNROUTED, ("deliveries", Status.PENDING), ("deliveries", Status.CLAIMED)],
    "running": [("deliveries", Status.CLAIMED)],
    "succeeded": [("deliveries", Status.DONE)],
    "failed": [("deliveries", Status.FAILED)],
    "cancelled": [("deliveries", Status.FAILED)],
}


class _Step(NamedTuple):
    info: TaskInfo
    event: Document
    delivery: DeliveryRow | None


class Tasks(Section):
    """Only the administrator may use it. `task_id` is what `enqueue` returned, or a step's id."""

    def get(self, task_id: str) -> TaskDetail:
        steps = self._steps(task_id)
        info, _, delivery = min(reversed(steps), key=lambda step: STATES.index(step.info.state))
        if info.state == "succeeded" and lacks_last_step(task_id, [one.info.id for one in steps]):
            info = replace(info, state="waiting", finished_at=None)
        history = Deliveries(self._scope).attempts(delivery["_id"]).items if delivery else ()
        if len(steps) > MAX_STEPS_SHOWN:
            steps = sorted(steps, key=lambda step: STATES.index(step.info.state))
        shown = tuple(step.info for step in steps[:MAX_STEPS_SHOWN])
        return TaskDetail(**vars(replace(info, id=task_id)), history=history, steps=shown)

    def list(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[TaskInfo]:
        """List tasks, newest first. Each step of a chain, a group or a chord is one."""
        self._require("read")
        if state not in (None, *STATES):
            raise InvalidInput(f"state {state!r:.40} is not one of {', '.join(STATES)}")
        parts, name = _PARTS[state], read_key("the task's name", name)
        part, *after = self._position(cursor, limit) or [0]
        if type(part) is not int or not 0 <= part < len(parts):
            raise bad_cursor()
        store, tenant = self._store, self._scope.tenant
        found: dict[tuple[str, str], TaskInfo] = {}
        while part < len(parts):
            (source, status), left = parts[part], limit - len(found)
            if source == "events":
                wanted = EventFilter(tenant, status, name, exchange=TASKS_EXCHANGE)
                rows, rest = store.event_browser.page(wanted, after or None, left)
                infos = [step.info for step in self._steps_of(rows) if not step.delivery]
            else:
                ids, now = store.tasks.endpoint_ids(name), self._scope.now()
                rows, rest = store.task_queries.page(
                    ids, tenant, name, status, cast(TaskState, state), now, after or None, left
                )
                infos = [*self._routed(rows)]
            found |= {(one.tenant, one.id): one for one in infos if state in (None, one.state)}
            part, after = (part, rest) if rest else (part + 1, [])
            if rest or len(found) == limit:
                break
        return self._page(found.values(), [part, *after] if part < len(parts) else None)

    def counts(self) -> Sequence[TaskCounts]:
        self._require("read")
        return count_tasks(self._store)

    def cancel(self, task_id: str) -> TaskDetail:
        """Cancel every step that has not begun. If one is running, the result is a `Conflict`."""
        self._require("manage")
        store, steps = self._store, self._steps(task_id)
        if not (waiting := [step for step in steps if step.info.state in OPEN_STATES]):
            raise Conflict(f"the task is {self.get(task_id).state}: nothing is left to cancel")
        with self._audited("task.cancelled", task_id, steps):
            if any(step.info.state == "running" for step in waiting):
                raise _running()
            ids = [s.delivery["_id"] if s.delivery else self._route(s.event) for s in waiting]
            store.deliveries.cancel_unless_running([*filter(None, ids)], self._scope.now())
        replays.settle_now(self._scope)
        if (task := self.get(task_id)).state in (*OPEN_STATES, "succeeded"):
            raise _running()
        return task

    def retry(self, task_id: str) -> TaskDetail:
        """Run the failed and cancelled steps again, and now those that wait for a retry."""
        self._require("manage")
        scope, steps = self._scope, self._steps(task_id)
        if any(ERASED_AT in step.event for step in steps):
            raise replays.refusal("erased")
        with self._audited("task.retried", task_id, steps):
            reopened = 0
            for status in (Status.FAILED, Status.PENDING):
                rows = [s.delivery for s in steps if s.delivery and s.delivery["status"] == status]
                reopened += replays.reopen(scope, rows, status, True) if rows else 0
            if not reopened:
                raise Conflict(
                    f"the task is {self.get(task_id).state}: only one that has failed, was "
                    "cancelled or waits for a retry can be retried"
                )
        replays.settle_now(scope)
        return self.get(task_id)

    def pause(self, name: str) -> None:
        """Hold the tasks of this name, for all tenants. Those that are running finish."""
        for endpoint in self._endpoint_names(name):
            Endpoints(self._scope.for_tenant(EVERY_TENANT)).pause(endpoint)

    def resume(self, name: str) -> None:
        for endpoint in self._endpoint_names(name):
            Endpoints(self._scope.for_tenant(EVERY_TENANT)).resume(endpoint)

    def _require(self, permission: str) -> None:
        self._scope.require_administrator(f"{permission} enqueued tasks")

    def _audited(
        self, action: str, task_id: str, steps: Sequence[_Step]
    ) -> AbstractContextManager[object]:
        return self._scope.for_tenant(steps[0].info.tenant).audited(action, task_id)

    def _endpoint_names(self, name: str) -> Sequence[str]:
        self._require("manage")
        store, now = self._store, self._scope.now()
        if not store.tasks.endpoints(name := read_key("the task's name", name) or ""):
            runners = store.workers.capacity(now).runners
            if not name or (runners and not any(name in one.tasks for one in runners)):
                raise NotFound(f"no worker has a task {name!r}: give its full name")
            shared = self._scope.for_tenant(EVERY_TENANT)
            with shared.audited("endpoint.created", name, kind=str(Kind.TASK)):
                store.tasks.ensure_endpoint(name, "celery", now)  # Its other queues follow this.
        return [endpoint.name for endpoint in store.tasks.endpoints(name)]

    def _steps(self, task_id: str) -> Sequence[_Step]:
        self._require("read")
        scope, id_ = self._scope, read_key("the task's id", task_id) or ""
        if not (events := task_events(scope, id_) if id_ else []):
            raise scope.missing("task", task_id)
        events.sort(key=lambda event: event.get("seq") or Timestamp(0, 0))
        return [*self._steps_of(events)]

    def _steps_of(self, events: Sequence[Document]) -> Iterator[_Step]:
        scope, now = self._scope, self._scope.now()
        identities = [identity_of(event) for event in events]
        rows = scope.store.task_queries.deliveries_of([*filter(None, identities)], now)
        routed = {
            row["_id"][:IDENTITY_LENGTH]: (info, cast(DeliveryRow, row))
            for row, info in zip(rows, self._routed(rows), strict=True)
        }
        views = summaries_of(scope, events)
        for event, identity, view in zip(events, identities, views, strict=True):
            if identity in routed:
                yield _Step(routed[identity][0], event, routed[identity][1])
                continue
            state: TaskState = "scheduled" if (view.not_before or now) > now else "waiting"
            info = TaskInfo(
                id=view.event_id or view.ref,
                name=view.routing_key or "",
                tenant=view.tenant,
                state="failed" if view.finished_at else state,
                attempts=0,
                error=view.last_error,
                queue=None,
                tracked=None,
                ordering_key=view.ordering_key,
                created_at=view.created_at,
                due_at=view.not_before,
                finished_at=view.finished_at,
            )
            yield _Step(info, event, None)

    def _routed(self, rows: Sequence[Document]) -> Iterator[TaskInfo]:
        store = self._store
        endpoints = store.endpoints.load({row["endpoint"] for row in rows})
        ended = store.task_queries.count_attempts([row["_id"] for row in rows if row["attempts"]])
        for row in rows:
            endpoint = endpoints[row["endpoint"]]
            yield TaskInfo(
                id=row["eventId"],
                name=row["routingKey"],
                tenant=row["tenant"],
                state=row["state"],
                attempts=ended[row["_id"]] + (row["state"] == "running"),
                error=row.get("lastError"),
                queue=endpoint.target.get("queue"),
                tracked=endpoint.kind is Kind.TASK,
                ordering_key=key_of(row["line"]) if "line" in row else None,
                created_at=row["createdAt"],
                due_at=row["dueAt"] if row["status"] == Status.PENDING else None,
                finished_at=row.get("finishedAt"),
            )

    def _route(self, event: Document) -> str | None:
        """Give the task a cancelled delivery before a poller does, and return its id.

        A malformed step gets none. It cannot run, and a poller ends it once the claim is over.
        """
        store, settings, now = self._store, self._scope.settings, self._scope.now()
        claim = EventClaim(new_token(now), now, now + timedelta(seconds=settings.claim_timeout))
        refs = [EventRef(event["_id"], tenant_of(event))]
        store.events.claim_if_pending(refs, claim)
        claimed = store.event_browser.get(EVERY_TENANT, event["_id"], whole=True) or {}
        try:
            ready = Intake(store, settings).read(claimed, claim)
        except InvalidEvent:
            return None
        if not (endpoint_ids := task_endpoints(store, ready)):
            return None
        row = new_delivery(ready, endpoint_ids[0], now, sole=False)
        store.deliveries.insert_if_new([cancelled(row, now)])
        store.events.end_if_claimed(refs, claim, Status.ROUTED)
        return row["_id"]


def count_tasks(store: Store) -> list[TaskCounts]:
    """Every name that has been enqueued has a row."""
    now = store.clock.now()
    endpoints = store.endpoints.load(store.tasks.endpoint_ids(None))
    capacity = store.workers.capacity(now)
    by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for endpoint in endpoints.values():
        if endpoint.kind is Kind.TASK:
            by_name[endpoint.target["task"]]["paused"] += endpoint.state is State.PAUSED
    counts = store.task_queries.count_open([*endpoints], now, LIVE_CAP)
    for (name, state, endpoint_id), count in counts.items():
        by_name[name][state] += count
        if endpoint_id and state == "waiting" and capacity.pool_of(endpoints[endpoint_id]) is None:
            by_name[name]["stranded"] += count
    counted = ("stranded", "scheduled", "waiting", "running", "failed", "cancelled")
    return [
        TaskCounts(name, bool(own["paused"]), *(own[state] for state in counted))
        for name, own in sorted(by_name.items())
    ]


def _running() -> Conflict:
    return Conflict(
        "the task has begun: let it finish, or stop it with Celery's revoke(terminate=True)"
    )
