"""What a view gets: the caller's rights, the query and form, and ways to render or redirect."""

import difflib
import hmac
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import quote

from jinja2 import Environment
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound, OutboxError
from outbox.manage import Admin
from outbox.manage.paging import MAX_LIMIT
from outbox.model.fields import read_time
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.store import Store
from outbox.web.dashboard.links import Links
from outbox.web.dashboard.notes import Note
from outbox.web.dashboard.rendering import dashboard_templates
from outbox.web.dashboard.sessions import SESSION_SECONDS, Sessions
from outbox.web.problems import for_outsiders

_CARRIED_SECONDS = 300
_NONCE_SECONDS = 30 * 86400
_TENANTS_OFFERED = 12


@dataclass
class PageRequest:
    """A request to the dashboard. The portal has a subclass."""

    templates: ClassVar[Environment] = dashboard_templates
    cookie_prefix: ClassVar[str] = "outbox_"
    is_portal: ClassVar[bool] = False

    http: Request
    store: Store
    settings: Settings
    sessions: Sessions
    form: QueryParams = field(default_factory=QueryParams)
    rights: Admin | None = None  # The session's rights, narrowed to the chosen tenant.
    identity: str = ""
    errors: dict[str, str] = field(default_factory=dict)  # The key "" means the whole form.

    @property
    def admin(self) -> Admin:
        assert self.rights is not None, "a public page has no rights"
        return self.rights

    @property
    def owner(self) -> Admin:
        """The same rights in the tenant of the endpoint or source that the path names."""
        return self.admin.for_tenant(self.http.path_params.get("owner", self.admin.tenant))

    @property
    def name(self) -> str:
        """The name of that endpoint or source."""
        return self.path("name")

    @property
    def revision_shown(self) -> int:
        """The revision of the endpoint on the posted form's page. No endpoint has -1."""
        text = self.form.get("revision", "")
        return int(text) if re.fullmatch("[0-9]{1,18}", text) else -1

    @property
    def is_post(self) -> bool:
        return self.http.method == "POST"

    @property
    def is_administrator(self) -> bool:
        return self.rights is not None and not self.rights.is_restricted

    @property
    def sender(self) -> str | None:
        """Whose share of the server's slots the request uses. Strangers have one together."""
        if self.rights is None:
            return ""
        if self.rights.may_choose_tenant:  # Such a visitor's `tenant` comes from the URL.
            return None if self.is_administrator else EVERY_TENANT
        return self.rights.tenant

    def wording(self, error: OutboxError) -> str:
        return str(error) if self.is_administrator else for_outsiders(error)

    @property
    def may_manage(self) -> bool:
        return self.rights is not None and self.rights.may("manage")

    @property
    def may_choose_tenant(self) -> bool:
        return self.rights is not None and self.rights.may_choose_tenant

    @property
    def spans_tenants(self) -> bool:
        return self.rights is not None and self.rights.tenant == EVERY_TENANT

    @property
    def root(self) -> str:
        """The server's path prefix, without a closing slash."""
        return quote(self.http.scope.get("root_path", "").rstrip("/"))

    @property
    def base_url(self) -> str:
        here = f"{'https' if self.is_https else 'http'}://{self.http.url.netloc}{self.root}"
        return self.settings.public_url or here

    @property
    def links(self) -> Links:
        root = self.root
        chosen = self.admin.tenant if self.may_choose_tenant and not self.spans_tenants else None
        return Links(f"{root}/", f"{root}/ui", f"{root}/ui/static", chosen)

    def endpoint_url(self, tenant: str, name: str, *action: str) -> str:
        return self.links.to("endpoints", tenant, name, *action)

    @property
    def here(self) -> str:
        """The URL of the page that is being shown. For a post, it is that of the form's page."""
        if self.is_post:
            return self.links.own(self.form.get("page")) or self.links.to()
        path = self.root + quote(self.http.scope["path"], safe="/*").removeprefix(self.root)
        return f"{path}?{query}" if (query := str(self.http.query_params)) else path

    @cached_property
    def now(self) -> datetime:
        return self.store.clock.now()

    def path(self, name: str) -> str:
        return str(self.http.path_params[name])

    def query(self, name: str) -> str | None:
        return self.http.query_params.get(name) or None

    def trimmed(self, name: str) -> str | None:
        return (self.query(name) or "").strip() or None

    def period(self) -> dict[str, Any]:
        return {name: read_time(name, self.query(name)) for name in ("since", "until")}

    def list_query(self) -> dict[str, Any]:
        """What the lists of events and of deliveries both take."""
        return {"status": self.query("status"), "cursor": self.query("cursor"), **self.period()}

    def filters(self, *names: str) -> dict[str, str]:
        """What a list's form shows of the query."""
        return {name: self.query(name) or "" for name in names}

    def typed(self, name: str) -> str:
        return self.form.get(name, "").strip()

    @contextmanager
    def noting(self, field: str = "") -> Iterator[None]:
        """Keep a mistake for the page, which shows it beside the field and answers 400."""
        try:
            yield
        except (InvalidInput, NotFound, Conflict) as error:
            self.errors[field] = self.wording(error)

    def start_session(self, token: str, url: str) -> Response:
        response = self.redirect(url)
        self.set_cookie(response, "session", self.sessions.cookie_for(token), SESSION_SECONDS)
        return response

    def resume_session(self) -> bool:
        if (session := self.sessions.resume(self.cookie("session"))) is None:
            return False
        self.rights, self.identity = session
        if tenant := self.trimmed("tenant"):
            self.rights = self.rights.for_tenant(tenant)
        return True

    def signed_out(self) -> Response:
        """Answer a request that needs a session and has none."""
        next_page = None if self.here == self.links.to() else self.here
        unsent = 1 if self.is_post else None
        return self.redirect(self.links.to("sign-in", next=next_page, unsent=unsent))

    def check_csrf_token(self) -> None:
        if not (nonce := self.cookie("form")):
            raise Forbidden("the browser sent no cookie, so nothing was changed: allow cookies")
        expected = self.sessions.sign(nonce, self.identity)
        if not hmac.compare_digest(self.form.get("csrf", "").encode(), expected.encode()):
            raise Forbidden(
                "this form is from another sign-in or another site, so nothing was changed: "
                "go back to its page and send it again"
            )

    def page(self, template: str, stored: Mapping[str, Any] = {}, **context: Any) -> Response:
        """A form's fields show what was posted, or else `stored`."""
        if self.may_choose_tenant:
            context["offered_tenants"] = self.admin.tenants.list(limit=_TENANTS_OFFERED)
        if (tenant := self.links.tenant) and not self.admin.tenants.is_known(tenant):
            names = [one.name for one in self.admin.tenants.list(limit=MAX_LIMIT)]
            context["tenants_meant"] = difflib.get_close_matches(tenant, names, 1)
        form = {"values": {**stored, **self.form}, "errors": self.errors}
        status = 400 if self.errors else 200
        return self.offline_page(template, status, now=self.now, **(form | context))

    def offline_page(self, template: str, http_status: int = 200, **context: Any) -> Response:
        """Render a page without a query, so that it works while MongoDB is unavailable."""
        nonce = self.cookie("form") or secrets.token_urlsafe(24)
        # A page that refreshes itself in another tab must not take the note.
        refreshing = "x-outbox-refresh" in self.http.headers
        carried = None if refreshing else self.carried("note")
        csrf = self.sessions.sign(nonce, self.identity)
        html = self.templates.get_template(f"{template}.html").render(
            request=self,
            url=self.links.to,
            csrf=csrf,
            note=carried and Note(*json.loads(carried)),
            http_status=http_status,
            **context,
        )
        response = HTMLResponse(html.encode(errors="backslashreplace"), http_status)
        if nonce != self.cookie("form"):
            self.set_cookie(response, "form", nonce, _NONCE_SECONDS)
        if carried:
            self.set_cookie(response, "note", "", 0)
        return response

    def redirect(self, url: str) -> Response:
        return RedirectResponse(url, 303)

    def done(self, note: Note | str, url: str) -> Response:
        """End an action. The note is shown at `url`, unless the form asks for another page."""
        note = Note(note) if isinstance(note, str) else note
        response = self.redirect(self.links.own(self.form.get("back")) or url)
        return self.carry(response, "note", json.dumps(note))

    def carry(self, response: Response, name: str, text: str, about: str = "") -> Response:
        """For a few minutes, `carried` gives the text to this browser and this sign-in."""
        cookie = self.sessions.cookie_for(f"{self.sessions.sign(about, self.identity)} {text}")
        self.set_cookie(response, name, cookie, _CARRIED_SECONDS)
        return response

    def carried(self, name: str, about: str = "") -> str | None:
        content = self.sessions.read_cookie(self.cookie(name), _CARRIED_SECONDS)
        label, _, text = content.partition(" ")
        return text if label == self.sessions.sign(about, self.identity) else None

    def cookie(self, name: str) -> str:
        return self.http.cookies.get(self.cookie_prefix + name, "")

    def set_cookie(self, response: Response, name: str, value: str, seconds: int) -> None:
        cookie = f"{self.cookie_prefix}{name}={value}; Max-Age={seconds}; HttpOnly"
        response.headers.append("Set-Cookie", f"{cookie}; {self.cookie_attributes}")

    @property
    def cookie_attributes(self) -> str:
        # SameSite=Lax lets a link from an alert open signed in. No GET changes anything.
        return f"Path={self.root or '/'}; SameSite=lax" + "; Secure" * self.is_https

    @property
    def is_https(self) -> bool:
        # The Origin header also reveals HTTPS behind a proxy that ends TLS and does not say so.
        origin = self.http.headers.get("origin", "")
        return self.http.scope["scheme"] == "https" or origin.startswith("https://")

    @property
    def content_sources(self) -> dict[str, str]:
        """The directives of the Content-Security-Policy in which the portal differs."""
        return {"img-src": "'self'", "frame-ancestors": "'none'"}
