"""What tasks need beyond events and deliveries: their endpoints, and their own few writes."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pymongo import UpdateOne

from outbox.model.delivery import Run, attempt_id
from outbox.model.endpoint import MAX_CONCURRENCY, Endpoint, Kind, State
from outbox.model.names import EVERY_TENANT
from outbox.model.tasks import TASKS_TENANT, TaskMessage, task_endpoint_id
from outbox.store.collections import Collections, Document, among, write_ignoring_duplicates
from outbox.store.shards import Shards, of_tenants

_OURS = {"tenant": EVERY_TENANT, "kind": Kind.TASK}
NO_LIMITS = {"maxConcurrency": MAX_CONCURRENCY, "rateLimit": None}


class Tasks:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._collections = collections
        self._endpoints = collections.endpoints
        self._ensured: set[str] = set()  # Nobody can delete these endpoints.

    def ensure_endpoint(self, name: str, queue: str, now: datetime) -> str:
        """A task that is paused or limited on another queue is so on the new one too."""
        if (id_ := task_endpoint_id(name, queue)) not in self._ensured:
            shared = {"_id": 0, "state": 1} | dict.fromkeys(NO_LIMITS, 1)
            sibling = self._endpoints.find_one(_OURS | {"target.task": name}, shared)
            readable = re.sub(r"[^\w.-]", "_", f"task.{name}.{queue}", flags=re.ASCII)
            fields = _OURS | {"state": State.ACTIVE} | NO_LIMITS | (sibling or {})
            fields |= {"name": f"{readable[:100]}.{id_[9:19]}", "createdAt": now, "revision": 1}
            fields["target"] = {"task": name, "queue": queue}
            upsert = UpdateOne({"_id": id_}, {"$setOnInsert": fields}, upsert=True)
            write_ignoring_duplicates(self._endpoints, [upsert])
            self._ensured.add(id_)
        return id_

    def endpoints(self, name: str | None = None) -> list[Endpoint]:
        query = _OURS | ({} if name is None else {"target.task": name})
        return list(map(Endpoint.from_document, self._endpoints.find(query)))

    def endpoint_ids(self, name: str | None) -> list[str]:
        """These include the endpoint that hands over untracked tasks."""
        hand_over = self._endpoints.find({"tenant": TASKS_TENANT}, ["_id"])
        return [*(one.id for one in self.endpoints(name)), *(row["_id"] for row in hand_over)]

    def declare_limits(self, limits: Mapping[str, Document], queue: str, now: datetime) -> None:
        """Store the limits of a worker's tasks, by name. `queue` is one that it consumes."""
        for name in limits:
            if limits[name] != NO_LIMITS:
                self.ensure_endpoint(name, queue, now)
        for endpoint in self.endpoints():
            stored = {"maxConcurrency": endpoint.max_concurrency, "rateLimit": endpoint.rate_limit}
            if (wanted := limits.get(endpoint.target["task"], stored)) != stored:
                update = {"$set": wanted, "$inc": {"revision": 1}}
                self._endpoints.update_one({"_id": endpoint.id}, update)

    def replace_if_unchanged(self, run: Run, old: TaskMessage, new: TaskMessage) -> bool:
        """Give a task another message. False if it was erased, or another run has changed it."""
        either = among([old.encode(), new.encode()])  # An earlier try may have lost its answer.
        query = {"_id": among([run.event_document_id]), "payload": either} | of_tenants(
            [run.tenant]
        )
        update = {"$set": {"payload": new.encode()}}
        return bool(self._shards.update(self._collections.events, query, update))

    # A task's transaction inserts attempt number 0, with the task's result. That can commit once.

    def committed(self, run: Run) -> Document | None:
        return self._collections.attempts.find_one(_commit_key(run))

    def note_commit(self, run: Run, result: Any, session: Any) -> None:
        document = _commit_key(run) | {"response": result}
        self._through(session, "attempts").insert_one(document, session=session)

    def is_visible_to(self, run: Run, session: Any) -> bool:
        deliveries = self._through(session, "deliveries")
        query = {"_id": run.delivery_id, "bucket": run.bucket}
        return deliveries.find_one(query, ["_id"], session=session) is not None

    def _through(self, session: Any, name: str) -> Any:
        return session.client[self._collections.db.name][self._collections.prefix + name]


def _commit_key(run: Run) -> Document:
    return {"_id": attempt_id(run.delivery_id, 0), "bucket": run.bucket}
