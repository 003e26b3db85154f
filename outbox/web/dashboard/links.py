"""The URLs of the dashboard or of one tenant's portal, with the server's path prefix."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from outbox.web.dashboard import assets


@dataclass(frozen=True, slots=True)
class Links:
    home: str  # The path of the first page.
    pages: str  # The path under which the other pages lie.
    static: str  # The path under which the style sheets and scripts lie.
    tenant: str | None = None  # The tenant that was chosen in the dashboard, which links keep.

    def to(self, *segments: str, **query: object) -> str:
        """Build the URL of a page, or of the first page. Empty values are left out."""
        path = "/".join(quote(segment, safe="*") for segment in segments)
        values = {"tenant": self.tenant} | query
        given = {name: value for name, value in values.items() if value not in (None, "")}
        url = f"{self.pages}/{path}" if path else self.home
        return f"{url}?{urlencode(given)}" if given else url

    def asset(self, name: str) -> str:
        return f"{self.static}/{name}?v={assets.version(name)}"

    def own(self, url: str | None) -> str | None:
        """Return `url` only if it is one of ours, so that no redirect leads to another site."""
        page = rf"{re.escape(self.pages)}(/(?!%2[eE])[\w%*~-][\w%*~.-]*)*"
        pattern = rf"({re.escape(self.home)}|{page})(\?[!-~]*)?"
        return url if url and re.fullmatch(pattern, url, re.ASCII) else None
