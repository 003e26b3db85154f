"""A claiming pass and a routing pass in turn, for callers that run no poller's threads."""

from outbox.dispatch.claim_pass import claim_ready, find_ready
from outbox.dispatch.context import Context
from outbox.dispatch.result import DispatchResult
from outbox.dispatch.route_pass import route_pending


def dispatch(context: Context) -> DispatchResult:
    store, state = context.store, context.state
    more = find_ready(context)
    state.budget.recount(store, context.settings, state.endpoints, context.clock.now(), whole=True)
    claimed = claim_ready(context)
    routed = route_pending(context)
    return DispatchResult(
        events=routed.events,
        outcomes=claimed.outcomes + routed.outcomes,
        more=more or claimed.more or routed.more or routed.waiting,
    )
