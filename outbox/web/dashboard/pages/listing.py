"""What the lists of events and of deliveries share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.responses import Response

from outbox.errors import InvalidInput, NotFound
from outbox.manage.views import Page
from outbox.model.names import Status
from outbox.web.dashboard.badges import Badge
from outbox.web.dashboard.page_request import PageRequest


def listing(
    request: PageRequest,
    template: str,
    statuses: Mapping[Status, Badge],
    own_filters: Sequence[str],
    find: Callable[..., Page[Any]],
    **context: Any,
) -> Response:
    """`find` gets the status, the period and the cursor. A bad filter is shown beside its form."""
    problem = None
    try:
        found = find(
            status=request.query("status"), cursor=request.query("cursor"), **request.period()
        )
    except (InvalidInput, NotFound) as error:
        found, problem = Page((), None), str(error)
    return request.page(
        template,
        http_status=400 if problem else 200,
        found=found,
        problem=problem,
        filters={
            name: request.query(name) or "" for name in ("status", *own_filters, "since", "until")
        },
        statuses=statuses,
        **context,
    )
