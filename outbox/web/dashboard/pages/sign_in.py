"""Signing in with a token, and out."""

from starlette.responses import Response

from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.sessions import SESSION_SECONDS


def show(request: PageRequest) -> Response:
    return request.offline_page("sign_in", back=request.links.own(request.query("next")))


def sign_in(request: PageRequest) -> Response:
    back, token = request.links.own(request.form.get("back")), request.typed("token")
    if request.sessions.verify(token) is None:
        return request.offline_page("sign_in", 403, back=back, refused=True)
    response = request.redirect(back or request.links.to())
    request.set_cookie(response, "session", request.sessions.cookie_for(token), SESSION_SECONDS)
    return response


def sign_out(request: PageRequest) -> Response:
    response = request.redirect(request.links.to("sign-in", tenant=None))
    request.set_cookie(response, "session", "", 0)
    return response
