"""The dashboard's own URLs. They keep the tenant that the administrator has chosen."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from outbox.web.dashboard import assets


@dataclass(frozen=True, slots=True)
class Links:
    root: str  # The path prefix of the server, without a closing slash.
    tenant: str | None = None

    def to(self, *segments: str, **query: object) -> str:
        """Build the URL of a page under /ui, or of the overview. Empty values are left out."""
        path = "/".join(quote(segment, safe="*") for segment in segments)
        values = {"tenant": self.tenant} | query
        given = {name: value for name, value in values.items() if value not in (None, "")}
        return self.root + (f"/ui/{path}" if path else "/") + (f"?{urlencode(given)}" * bool(given))

    def asset(self, name: str) -> str:
        return self.to("static", name, tenant=None, v=assets.version(name))

    def own(self, url: str | None) -> str | None:
        """Return `url` only if it is one of ours, so that no redirect leads to another site."""
        pattern = rf"{re.escape(self.root)}/(ui(/[\w%*~-][\w%*~.-]*)*)?(\?[!-~]*)?"
        return url if url and re.fullmatch(pattern, url, re.ASCII) else None
