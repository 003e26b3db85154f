"""Signing in with a token, and out."""

from starlette.responses import Response

from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.sessions import SESSION_COOKIE, SESSION_SECONDS


def show(visit: PageRequest) -> Response:
    if not visit.sessions.required:
        return visit.redirect(visit.links.to())
    return visit.offline_page("sign_in", back=visit.links.own(visit.query("next")), refused=False)


def sign_in(visit: PageRequest) -> Response:
    back = visit.back(visit.links.to())
    cookie = visit.sessions.start(visit.form.get("token", "").strip())
    if cookie is None:
        return visit.offline_page("sign_in", 403, back=back, refused=True)
    response = visit.redirect(back)
    visit.set_cookie(response, SESSION_COOKIE, cookie, SESSION_SECONDS)
    return response


def sign_out(visit: PageRequest) -> Response:
    response = visit.redirect(visit.links.to("sign-in", tenant=None))
    visit.set_cookie(response, SESSION_COOKIE, "", 0)
    return response
