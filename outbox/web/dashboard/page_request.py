"""What a view gets: the caller's rights, the query and form, and ways to render or redirect."""

import secrets
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from outbox.manage import Admin
from outbox.model.fields import read_time
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.store import Store
from outbox.web.dashboard.forms import FORM_COOKIE, form_token
from outbox.web.dashboard.links import Links
from outbox.web.dashboard.notes import NOTE_COOKIE, read_note, write_note
from outbox.web.dashboard.rendering import templates
from outbox.web.dashboard.sessions import Sessions

_NOTE_SECONDS = 60
_ENDPOINTS_FOR_TENANTS = 200
_TENANTS_OFFERED = 12


@dataclass
class PageRequest:
    http: Request
    store: Store
    settings: Settings
    sessions: Sessions
    form: QueryParams = field(default_factory=QueryParams)
    rights: Admin | None = None  # The session's rights, narrowed to the chosen tenant.

    @property
    def admin(self) -> Admin:
        assert self.rights is not None, "a public page has no rights"
        return self.rights

    @property
    def is_administrator(self) -> bool:
        return self.rights is not None and not self.rights.is_restricted

    @property
    def spans_tenants(self) -> bool:
        return self.rights is not None and self.rights.tenant == EVERY_TENANT

    @property
    def links(self) -> Links:
        chosen = self.is_administrator and not self.spans_tenants
        root = self.http.scope.get("root_path", "").rstrip("/")
        return Links(root, self.admin.tenant if chosen else None)

    @property
    def here(self) -> str:
        root, scope = self.links.root, self.http.scope
        path = root + quote(scope["path"].removeprefix(root), safe="/*")
        return f"{path}?{query}" if (query := str(self.http.query_params)) else path

    @cached_property
    def now(self) -> datetime:
        return self.store.clock.now()

    def path(self, name: str) -> str:
        return str(self.http.path_params[name])

    def query(self, name: str) -> str | None:
        return self.http.query_params.get(name) or None

    def period(self) -> dict[str, Any]:
        return {name: read_time(name, self.query(name)) for name in ("since", "until")}

    def page(self, template: str, *, http_status: int = 200, **context: Any) -> Response:
        tenants = self._tenants() if self.is_administrator else []
        return self.offline_page(template, http_status, now=self.now, tenants=tenants, **context)

    def offline_page(self, template: str, http_status: int = 200, **context: Any) -> Response:
        """Render a page without a query, so that it works while MongoDB is unavailable."""
        cookies = self.http.cookies
        nonce = cookies.get(FORM_COOKIE) or secrets.token_urlsafe(24)
        # A page that refreshes itself in another tab must not take the note.
        refreshing = "x-outbox-refresh" in self.http.headers
        note = None if refreshing else read_note(cookies.get(NOTE_COOKIE, ""))
        csrf = form_token(self.http, nonce)
        html = templates.get_template(f"{template}.html").render(
            request=self, visit=self, url=self.links.to, csrf=csrf, note=note, **context
        )
        response = HTMLResponse(html.encode(errors="backslashreplace"), http_status)
        if nonce != cookies.get(FORM_COOKIE):
            self.set_cookie(response, FORM_COOKIE, nonce)
        if note:
            self.set_cookie(response, NOTE_COOKIE, "", 0)
        return response

    def redirect(self, url: str, note: str = "", count: int = 0, skipped: int = 0) -> Response:
        response = RedirectResponse(url, 303)
        if note:
            self.set_cookie(response, NOTE_COOKIE, write_note(note, count, skipped), _NOTE_SECONDS)
        return response

    def back(self, otherwise: str) -> str:
        """Return the URL of the page that the form was on."""
        return self.links.own(self.form.get("back")) or otherwise

    def set_cookie(
        self, response: Response, name: str, value: str, seconds: int | None = None
    ) -> None:
        # The Origin header also reveals HTTPS behind a proxy that ends TLS and does not say so.
        origin = self.http.headers.get("origin", "")
        secure = self.http.scope["scheme"] == "https" or origin.startswith("https://")
        # SameSite=Lax lets a link from an alert open signed in. No GET changes anything.
        response.set_cookie(
            name,
            value,
            max_age=seconds,
            path=self.links.root or "/",
            secure=secure,
            httponly=True,
            samesite="lax",
        )

    def _tenants(self) -> list[str]:
        found = self.admin.for_tenant(EVERY_TENANT).endpoints.list(limit=_ENDPOINTS_FOR_TENANTS)
        return sorted({endpoint.tenant for endpoint in found} - {EVERY_TENANT})[:_TENANTS_OFFERED]
