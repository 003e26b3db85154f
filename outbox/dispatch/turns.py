"""Choosing ready deliveries, with fair turns between endpoints."""

from itertools import groupby
from typing import NamedTuple

from outbox.dispatch.budget import DispatchBudget, Throttle
from outbox.store import Store

# The most that one endpoint gets in a turn, and so the most index keys its backlog can cost.
TURN = 100
_MAX_QUERIES = 50


class Choice(NamedTuple):
    delivery_ids: list[str]
    deleted_endpoints: list[str]
    more: bool  # another pass could claim more at once


def choose(store: Store, budget: DispatchBudget, throttle: Throttle, limit: int) -> Choice:
    """Go round the endpoints that have ready deliveries once, from where the last pass stopped."""
    chosen: list[str] = []
    deleted: list[str] = []
    if budget.free_slots <= 0:
        return Choice(chosen, deleted, False)
    skip = budget.full()
    backlogged = set(skip)
    more = False
    start, through = throttle.turn, None
    for _ in range(_MAX_QUERIES):
        rows = store.delivery_queries.ready(throttle.turn, through, skip, TURN)
        turns = [
            (id_, [row["_id"] for row in own])
            for id_, own in groupby(rows, lambda row: row["readyFor"])
        ]
        if len(rows) == TURN and len(turns) > 1:
            turns.pop()  # it was cut short, and gets its whole turn from the next query
        budget.load(id_ for id_, _ in turns)
        for endpoint_id, ids in turns:
            if len(chosen) == limit or budget.free_slots <= 0:
                throttle.backlogged |= backlogged | {id_ for id_, _ in turns}
                return Choice(chosen, deleted, budget.free_slots > 0)
            granted = budget.take(endpoint_id, min(len(ids), limit - len(chosen)))
            chosen += ids[:granted]
            throttle.turn = endpoint_id
            if budget.endpoint(endpoint_id) is None:
                deleted.append(endpoint_id)
            elif granted < len(ids) or granted == TURN:
                backlogged.add(endpoint_id)
                budget.rest_if_waiting(endpoint_id)
                more = more or granted == TURN or len(chosen) == limit
        if len(rows) < TURN:
            throttle.turn = ""
            if through is not None or not start:
                throttle.turn, throttle.backlogged = start, backlogged
                return Choice(chosen, deleted, more)
            through = start
    throttle.backlogged |= backlogged
    return Choice(chosen, deleted, True)
