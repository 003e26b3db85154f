"""Marks the webhooks that customers made in the portal. Format 1 showed them every webhook.

The audit log tells who made an endpoint. Where that entry is gone, the endpoint is the customer's
if a portal made every one of its bindings.
"""

from collections import defaultdict
from datetime import timedelta

from outbox.endpoints.options import ALL_OPTIONS
from outbox.model.endpoint import Kind
from outbox.store import Store
from outbox.store.collections import ABSENT, Document, among

# An entry was written after its endpoint, by a clock that may have been corrected in between.
_CLOCK_ERROR = timedelta(seconds=1)
_ACTIONS = ["endpoint.created", "endpoint.updated", "endpoint.deleted"]


def mark_customers_webhooks(store: Store) -> None:
    endpoints = store.collections.endpoints
    unmarked = {"kind": Kind.WEBHOOK, "portal": ABSENT}
    for tenant in endpoints.distinct("tenant", unmarked):
        histories = _histories(store, tenant)
        for row in endpoints.find(unmarked | {"tenant": tenant}, ["name", "createdAt"]):
            marks = _marks(store, row, histories[row["name"]]) | {"portalName": row["name"]}
            endpoints.update_one(unmarked | {"_id": row["_id"]}, {"$set": marks})


def _histories(store: Store, tenant: str) -> dict[str, list[Document]]:
    """Return the entries about each name, from the last time that it was created or deleted."""
    audit = store.collections.named("audit")
    links = audit.find({"tenant": tenant, "action": "portal_link.created"}, ["subject"])
    portals = {f"token:{link['subject']}" for link in links}
    histories = defaultdict[str, list[Document]](list)
    for entry in audit.find({"tenant": tenant, "action": among(_ACTIONS)}, sort=[("_id", 1)]):
        entry["byPortal"] = entry["interface"] == "portal" or entry["actor"] in portals
        if entry["action"] != "endpoint.updated":
            histories[entry["subject"]].clear()
        histories[entry["subject"]].append(entry)
    return histories


def _marks(store: Store, endpoint: Document, history: list[Document]) -> Document:
    """An option stays the customer's unless a change from outside the portal has named it."""
    if not (
        history
        and history[0]["action"] == "endpoint.created"
        and history[0]["at"] >= endpoint["createdAt"] - _CLOCK_ERROR
    ):
        bindings = store.collections.bindings.find({"endpoint": endpoint["_id"]})
        return {"portal": {binding.get("catalogued") for binding in bindings} == {True}}
    if not history[0]["byPortal"]:
        return {"portal": False}
    by_staff = {name for one in history if not one["byPortal"] for name in one["details"]["fields"]}
    theirs = [one.name for one in ALL_OPTIONS if one.name not in by_staff]
    return {"portal": True, "portalOptions": theirs}
