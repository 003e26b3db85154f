"""The page with an endpoint's signing secret, and the posts that lead to it.

They redirect there, so that reloading or going back repeats nothing. Its address alone shows no
secret: the page opens only for a few minutes after such a post, in the browser that sent it.
"""

from starlette.responses import Response

from outbox.errors import Conflict, Forbidden
from outbox.manage.secrets import DEFAULT_OVERLAP
from outbox.manage.views import EndpointInfo
from outbox.model.durations import to_seconds
from outbox.web.dashboard.page_request import PageRequest

ADDED, _REVEALED = "added", "revealed"


def redirect(request: PageRequest, endpoint: EndpointInfo, occasion: str) -> Response:
    """After a rotation, `occasion` is the time for which the old secret still signs."""
    url = request.endpoint_url(endpoint.tenant, endpoint.name, "secret")
    return request.carry(request.redirect(url), "reveal", occasion, f"secret of {endpoint.id}")


def show(request: PageRequest) -> Response:
    endpoint = request.owner.endpoints.get(request.name)
    if not (occasion := request.carried("reveal", f"secret of {endpoint.id}")):
        return request.redirect(request.endpoint_url(endpoint.tenant, endpoint.name))
    secret = request.owner.endpoints.secret(endpoint.name)
    return request.page("secret", endpoint=endpoint, secret=secret, occasion=occasion)


def reveal(request: PageRequest) -> Response:
    if not request.may_manage:
        raise Forbidden("you may look at endpoints, but not read their secrets")
    return redirect(request, request.admin.endpoints.get(request.name), _REVEALED)


def rotate(request: PageRequest) -> Response:
    endpoint = request.owner.endpoints.get(request.name)
    if request.revision_shown != endpoint.revision:
        raise Conflict(
            "the endpoint has changed since that page was shown, perhaps by this very rotation: "
            "to get a new secret, open the endpoint and rotate again"
        )
    overlap = request.typed("overlap") or DEFAULT_OVERLAP
    request.owner.endpoints.rotate_secret(
        endpoint.name, overlap=overlap, revision=endpoint.revision
    )
    return redirect(request, endpoint, overlap[:32] if to_seconds(overlap) else "0")
