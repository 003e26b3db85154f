"""One routing pass: claim pending events, and make a delivery for each of their endpoints."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from outbox.dispatch.budget import Grant
from outbox.dispatch.context import Context
from outbox.dispatch.marking import end_claims
from outbox.dispatch.result import ClaimOutcome, DispatchResult
from outbox.dispatch.router import Route
from outbox.dispatch.settle import promote
from outbox.dispatch.tenant_turns import are_quiet
from outbox.endpoints.filters import Budget
from outbox.model.delivery import IDENTITY_LENGTH, Claim, new_token
from outbox.model.names import Status
from outbox.store.deliveries.rows import DeliveryRow, Routable, claim_new, is_ready, new_delivery
from outbox.store.events.candidates import Candidate, can_address
from outbox.store.events.states import EventClaim

log = logging.getLogger(__name__)

# For each place in the batch, a pass makes this many deliveries for one tenant, and for all.
_TENANT_FAN_OUT = 2
_PASS_FAN_OUT = 10
_SLOW_SEARCH = 0.1
_REST_FOR_SEARCHES = 10


def route_pending(context: Context, announced: Sequence[Candidate] = ()) -> DispatchResult:
    """Route one bounded batch. If it raises, recovery takes over the claims that it left.

    Given the events that the change stream has `announced`, it saves the search for candidates.
    """
    store, settings, state = context.store, context.settings, context.state
    turns, began = state.tenant_turns, time.monotonic()
    batch = state.pass_size.of(settings.batch_size, began)
    earlier_backlogs = set(turns.backlog)
    if announced and not (turns.backlog or turns.resting) and len(announced) <= settings.batch_size:
        candidates, more = turns.within_bytes(announced), False
    else:
        candidates, more = _search(context, batch)
    if not candidates:
        return DispatchResult(more=more)
    now = context.clock.now()
    claim = EventClaim(new_token(now), now, now + timedelta(seconds=settings.claim_timeout))
    # The routes are read after the candidates, so a binding made before an event routes it.
    tenants = {candidate.tenant for candidate in candidates if candidate.tenant}
    taken, _ = store.overlap(
        lambda: state.intake.take(settings, claim, candidates),
        lambda: state.router.refresh(store, tenants),
    )
    claimed, malformed = taken
    if unexpected := {event.tenant for event in claimed} - tenants:
        state.router.refresh(store, unexpected)
    routes = _route(context, state.intake.in_turn(settings, claim, claimed, turns.backlog), batch)
    outcomes, waiting = _fan_out_quiet_first(context, routes, {*earlier_backlogs, *turns.backlog})
    _mark(context, claim, claimed, routes, outcomes)
    if context.is_shared and earlier_backlogs:
        has_quiet = are_quiet(sum(one.tenant not in earlier_backlogs for one in claimed), batch)
        state.pass_size.note_pass(began, time.monotonic(), had_quiet_tenant=has_quiet)
    # What was left out is now out of the way, unless no query can name it.
    left_out = len(routes) + malformed < sum(can_address(one.document_id) for one in candidates)
    return DispatchResult(
        events=len(claimed) + malformed,
        outcomes=tuple(outcomes),
        waiting=waiting,
        more=more or bool(turns.backlog) or left_out,
    )


def _search(context: Context, batch: int) -> tuple[list[Candidate], bool]:
    """No index steps over a blocked ordering key, so a tenant with a long one has to rest."""
    turns, skip = context.state.tenant_turns, context.state.intake.to_skip()
    began = time.monotonic()
    found = turns.choose(context.store, skip, batch)
    if context.is_shared and (took := time.monotonic() - began) > _SLOW_SEARCH:
        until = time.monotonic() + min(_REST_FOR_SEARCHES * took, context.settings.lease_time)
        for tenant, _ in skip.keys:
            turns.rest(tenant, lambda: time.monotonic() >= until)
    return found


def _route(context: Context, events: list[Routable], batch: int) -> list[Route]:
    """Find each event's endpoints, until its tenant's turn or the whole pass has made enough."""
    state = context.state
    routes: list[Route] = []
    deliveries: Counter[str] = Counter()
    routed: Counter[str] = Counter()
    budgets: dict[str, Budget] = defaultdict(Budget)
    ended: set[str] = set()
    total = 0
    for event in events:
        if (tenant := event.tenant) in ended:
            continue
        has_room = deliveries[tenant] < _TENANT_FAN_OUT * batch and total < _PASS_FAN_OUT * batch
        budget = budgets[tenant] if context.is_shared else None
        if route := has_room and state.router.route(context.store, event, budget):
            routes.append(route)
            routed[tenant] += 1
            deliveries[tenant] += len(route.endpoint_ids)
            total += len(route.endpoint_ids)
            continue
        ended.add(tenant)
        state.tenant_turns.shorten(tenant, routed[tenant])
        if has_room and not routed[tenant]:
            state.tenant_turns.rest(tenant, state.router.judge_aside(event).done)
    return routes


def _fan_out_quiet_first(
    context: Context, routes: list[Route], backlogs: set[str]
) -> tuple[list[ClaimOutcome], bool]:
    """The tenants without a backlog have their tasks sent before a backlog's turn is written."""
    quiet = [route for route in routes if route.event.tenant not in backlogs]
    behind = [route for route in routes if route.event.tenant in backlogs]
    outcomes: list[ClaimOutcome] = []
    any_waiting = False
    for part in filter(None, (quiet, behind)):
        sent, waiting = _fan_out(context, part, context.settings.batch_size - len(outcomes))
        outcomes += sent
        any_waiting |= waiting
    return outcomes, any_waiting


def _fan_out(context: Context, routes: list[Route], limit: int) -> tuple[list[ClaimOutcome], bool]:
    """Returns the claims that were published, and whether deliveries wait for a claiming pass."""
    store, state, now = context.store, context.state, context.clock.now()
    rows = [
        new_delivery(event, endpoint_id, now, sole=_is_sole(event, endpoint_ids))
        for event, endpoint_ids, _ in routes
        for endpoint_id in endpoint_ids
    ]
    firsts = {row["line"]: row for row in reversed(rows) if "line" in row}
    for row in firsts.values():  # Should we stop before `promote`, settling does it.
        row["settleAt"] = now
    with state.budget.granting() as grant:
        claims = _claim_new(context, grant, rows, limit)
        existing = store.deliveries.insert_if_new(rows)
    if existing:
        _follow_up(context, routes, existing, now)
    claims = [claim for claim in claims if claim.delivery_id not in existing]
    outcomes = state.outlet.publish(context.publisher, context.clock, claims)
    waiting = {row["endpoint"] for row in rows if is_ready(row)}
    if promote(store, firsts.keys(), now):
        waiting.update(row["endpoint"] for row in firsts.values())
    for endpoint_id, tenant in state.endpoints.tenants(waiting).items():
        if tenant and state.partition.owns(tenant):
            state.endpoint_turns.add(tenant, endpoint_id)
    return outcomes, bool(waiting)


def _claim_new(context: Context, grant: Grant, rows: list[DeliveryRow], limit: int) -> list[Claim]:
    """Claim at birth the deliveries whose endpoint has room and nothing older waiting."""
    settings, state = context.settings, context.state
    ready = [row for row in rows if is_ready(row) and state.budget.room_for(row["tenant"])]
    endpoints = state.endpoints.get({row["endpoint"] for row in ready}, context.max_age)
    state.endpoints.note_used(endpoints)
    now = context.clock.now()
    if context.lease_lost() or state.outlet.failing_since:
        return []
    token, until = new_token(now), now + timedelta(seconds=settings.claim_timeout)
    open_ones = {
        id_: endpoint
        for id_, endpoint in endpoints.items()
        if endpoint
        and state.partition.owns(endpoint.tenant)
        and endpoint not in state.endpoint_turns
    }
    claims: list[Claim] = []
    for row in ready:
        if len(claims) < limit and (endpoint := open_ones.get(row["endpoint"])):
            if state.budget.take(grant, settings, endpoint, row["size"], now):
                claims.append(claim_new(row, token, until))
            else:
                del open_ones[endpoint.id]
    return claims


def _follow_up(context: Context, routes: list[Route], existing: set[str], now: datetime) -> None:
    """An earlier claim made these deliveries. They may all have ended by now."""
    deliveries = context.store.deliveries
    deliveries.settle_again(existing, now)
    reopened = {event.identity for event, _, _ in routes if event.reopened}
    ids = [id_ for id_ in existing if id_.partition("-")[0] in reopened]
    if ids and (count := deliveries.replay_if_finished(ids, Status.FAILED, now)):
        log.info("replaying %d failed deliveries, since their events were set to PENDING", count)


def _mark(
    context: Context,
    claim: EventClaim,
    claimed: list[Routable],
    routes: list[Route],
    outcomes: list[ClaimOutcome],
) -> None:
    """An event whose only delivery is on its way to a worker is marked late, if at all."""
    sent = {one.claim.delivery_id[:IDENTITY_LENGTH] for one in outcomes if not one.error}
    late: list[Routable] = []
    at_once: list[Route] = []
    for route in routes:
        is_simple = _is_sole(route.event, route.endpoint_ids) and not route.filtered_by
        if context.is_shared and is_simple and route.event.identity in sent:
            late.append(route.event)
        else:
            at_once.append(route)
    context.state.late_marks.add(claim, late)
    routed = {route.event.identity for route in routes}
    end_claims(context.store, claim, at_once, [e for e in claimed if e.identity not in routed])


def _is_sole(event: Routable, endpoint_ids: tuple[str, ...]) -> bool:
    return event.first_claim and len(endpoint_ids) == 1
