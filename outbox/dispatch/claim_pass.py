"""One claiming pass: take ready deliveries in fair turns, and publish a task for each."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from outbox.dispatch.budget import Grant
from outbox.dispatch.context import Context
from outbox.dispatch.result import DispatchResult
from outbox.model.delivery import Claim, new_token
from outbox.model.endpoint import Endpoint
from outbox.store.deliveries.rows import DeliveryRow


def find_ready(context: Context) -> bool:
    """Wake the deliveries that are due, and note which endpoints have ready ones.

    Returns whether a bound cut it short.
    """
    store, state, limit = context.store, context.state, context.settings.batch_size
    more = store.deliveries.wake_if_due(context.clock.now(), limit) == limit
    for id_, tenant in state.endpoints.tenants(store.delivery_queries.ready_endpoints()).items():
        if tenant is None:
            failed = store.deliveries.fail_for_deleted_endpoint(id_, context.clock.now(), limit)
            more |= failed == limit
        elif state.partition.owns(tenant):
            state.endpoint_turns.add(tenant, id_)
    return more


def claim_ready(context: Context) -> DispatchResult:
    """Call it after `budget.recount`. If it raises, recovery takes over the claims that it left."""
    store, settings, state = context.store, context.settings, context.state
    load = partial(state.endpoints.get, max_age=context.max_age)
    now, began = context.clock.now(), time.monotonic()
    turns = state.endpoint_turns
    wanted = turns.plan(state.budget, load, now, settings.batch_size, settings.poll_interval)
    if not wanted:
        return DispatchResult()
    # One more than is wanted shows whether the endpoint has a backlog left.
    rows, endpoints = store.overlap(
        lambda: store.delivery_queries.ready({id_: count + 1 for id_, count in wanted.items()}),
        lambda: state.endpoints.get(wanted, 0),
    )
    with state.budget.granting() as grant:
        chosen = _choose(context, grant, wanted, rows, endpoints or {}, began)
        now = context.clock.now()
        token, until = new_token(now), now + timedelta(seconds=settings.claim_timeout)
        claims = [Claim(row["eventId"], row["_id"], token) for row in chosen]
        claims = [] if context.lease_lost() else store.deliveries.claim_if_ready(claims, until)
    return DispatchResult(
        outcomes=tuple(state.outlet.publish(context.publisher, context.clock, claims)),
        ordered=any("headOf" in row for row in chosen),
        # Endpoints that had nothing may have kept others out of this pass.
        more=(bool(claims) or not rows) and _has_room_left(context),
    )


def _choose(
    context: Context,
    grant: Grant,
    wanted: Mapping[str, int],
    rows: list[DeliveryRow],
    endpoints: Mapping[str, Endpoint | None],
    read_at: float,
) -> list[DeliveryRow]:
    state, settings, now = context.state, context.settings, context.clock.now()
    by_endpoint: dict[str, list[DeliveryRow]] = defaultdict(list)
    for row in rows:
        by_endpoint[row["readyFor"]].append(row)
    chosen: list[DeliveryRow] = []
    # Such a tenant's next delivery does not fit. Its smaller ones must not keep taking the room.
    saving_up: set[str] = set()
    for id_, count in wanted.items():
        if (endpoint := endpoints[id_]) is None or endpoint.tenant in saving_up:
            continue
        ready, before = by_endpoint[id_], len(chosen)
        for row in _in_order(context, endpoint, ready)[: min(count, settings.batch_size - before)]:
            if not state.budget.take(grant, settings, endpoint, row.get("size", 0), now):
                if state.budget.room_at(endpoint, now):
                    saving_up.add(endpoint.tenant)
                break
            chosen.append(row)
        if len(chosen) - before == len(ready):
            state.endpoint_turns.remove(endpoint.tenant, id_, read_at)
        elif len(chosen) > before:
            state.endpoint_turns.to_back(endpoint)
            if context.is_shared and not endpoint.rate_limit:
                state.endpoint_turns.gather(id_)
    return chosen


def _in_order(context: Context, endpoint: Endpoint, ready: list[DeliveryRow]) -> list[DeliveryRow]:
    """Every other probe takes the newest delivery, since the oldest may fail for its own sake."""
    probed = context.state.probed_newest
    if endpoint.probe_at is None or endpoint.id in probed:
        probed.discard(endpoint.id)
        return ready
    probed.add(endpoint.id)
    return context.store.delivery_queries.newest_untried(endpoint.id) or ready


def _has_room_left(context: Context) -> bool:
    state, settings = context.state, context.settings
    load = partial(state.endpoints.get, max_age=float("inf"))
    plan = state.endpoint_turns.plan
    now = context.clock.now()
    return bool(plan(state.budget, load, now, settings.batch_size, settings.poll_interval))
