"""How a request to the portal differs from one to the dashboard."""

from contextlib import suppress
from typing import ClassVar
from urllib.parse import quote, urlsplit

from jinja2 import Environment
from starlette.responses import Response

from outbox.errors import NotFound
from outbox.manage.token_rules import is_screened, locked_options
from outbox.manage.views import DeliveryInfo, EndpointInfo
from outbox.model.names import EXAMPLE_HEADER, TEST_KEY_PREFIX
from outbox.web.dashboard.links import Links
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.rendering import portal_templates


class PortalRequest(PageRequest):
    """The tenant is part of the path and of the cookies' path, so two can be open side by side."""

    templates: ClassVar[Environment] = portal_templates
    cookie_prefix: ClassVar[str] = "outbox_portal_"
    is_portal: ClassVar[bool] = True

    @property
    def links(self) -> Links:
        tenant = self.rights.tenant if self.rights else self.http.path_params.get("tenant", "-")
        pages = f"{self.root}/portal/{quote(tenant, safe='')}"
        return Links(f"{pages}/", pages, f"{self.root}/portal/-")

    def endpoint_url(self, tenant: str, name: str, *action: str) -> str:
        return self.links.to("endpoints", name, *action)

    def locked_fields(self, endpoint: EndpointInfo) -> set[str]:
        """Name what the staff have set, so that pages do not offer it. `Admin` checks it again.

        Their filter or transform also locks the event types, `keys`, and with those the deletion.
        """
        if (stored := self.store.endpoints.get(endpoint.id)) is None:
            return set()
        return locked_options(stored) | ({"keys"} if is_screened(stored) else set())

    def is_test(self, delivery: DeliveryInfo) -> bool:
        return delivery.routing_key == TEST_KEY_PREFIX + delivery.endpoint_id

    def event_type(self, delivery: DeliveryInfo) -> str:
        """A test is named after the event type whose example it carries."""
        if not self.is_test(delivery):
            return delivery.routing_key
        with suppress(NotFound):  # Retention removed the event meanwhile.
            return self.admin.events.get(ref=delivery.event_ref).headers.get(EXAMPLE_HEADER, "ping")
        return "ping"

    @property
    def is_framed(self) -> bool:
        return self.http.headers.get("sec-fetch-dest") == "iframe"

    @property
    def is_https(self) -> bool:
        """Following a link sends no Origin header, but a link starts with the public URL."""
        return super().is_https or (self.settings.public_url or "").startswith("https://")

    @property
    def cookie_attributes(self) -> str:
        path = f"Path={self.links.pages}"
        # Inside another site, browsers keep only a cookie that is partitioned by that site.
        # Outside a frame the attributes are the same, or one site could hold two such cookies.
        if self.is_framed or (self.is_https and self.settings.portal_origins):
            return f"{path}; SameSite=None; Secure; Partitioned"
        return f"{path}; SameSite=lax" + "; Secure" * self.is_https

    @property
    def content_sources(self) -> dict[str, str]:
        logo = urlsplit(self.settings.portal_logo or "")
        return {
            "img-src": f"'self' {logo.scheme}://{logo.netloc}" if logo.scheme else "'self'",
            "frame-ancestors": " ".join(self.settings.portal_origins) or "'none'",
        }

    def resume_session(self) -> bool:
        session = self.sessions.resume(self.cookie("session"))
        if session is None or session.admin.tenant != self.path("tenant"):
            return False
        self.rights, self.identity = session
        return True

    def signed_out(self) -> Response:
        return self.offline_page("signed_out", 403, link=None)
