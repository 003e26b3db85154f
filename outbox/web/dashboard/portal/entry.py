"""Following a portal link, which trades its token for a session cookie."""

from starlette.responses import Response

from outbox.web.dashboard.portal.request import PortalRequest


def follow_link(request: PortalRequest) -> Response:
    token = request.query("token") or ""
    if (session := request.sessions.verify(token)) is None:
        return request.signed_out()
    request.rights = session.admin
    return request.start_session(token, request.links.to("enter", token=token))


def enter(request: PortalRequest) -> Response:
    """Take the token out of the address bar, or offer a new tab if the cookie was not kept."""
    if request.resume_session():
        return request.redirect(request.links.to())
    token = request.query("token") or ""
    if request.sessions.verify(token) is None:
        return request.signed_out()
    return request.offline_page("signed_out", 403, link=f"{request.root}/portal?token={token}")
