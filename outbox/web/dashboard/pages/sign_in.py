"""Signing in with a token, and out."""

from starlette.responses import Response

from outbox.web.dashboard.page_request import PageRequest


def show(request: PageRequest) -> Response:
    return request.offline_page("sign_in", back=request.links.own(request.query("next")))


def sign_in(request: PageRequest) -> Response:
    back, token = request.links.own(request.form.get("back")), request.typed("token")
    if request.sessions.verify(token) is None:
        return request.offline_page("sign_in", 403, back=back, refused=True)
    return request.start_session(token, back or request.links.to())


def sign_out(request: PageRequest) -> Response:
    response = request.redirect(request.links.to("sign-in", tenant=None))
    request.set_cookie(response, "session", "", 0)
    return response
