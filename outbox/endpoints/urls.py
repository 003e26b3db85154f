"""Takes an endpoint's URL apart without re-encoding it, and masks its credentials."""

import re
import string
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from yarl import URL

from outbox.errors import InvalidInput
from outbox.security.guard import literal_address

MASK = "***"
MAX_URL = 4096
_HOST_NAME = re.compile(r"(?=.{1,254}$)([a-z0-9_-]{1,63}\.)*(?![0-9]+\.?$)[a-z0-9_-]{1,63}\.?")


@dataclass(frozen=True, slots=True)
class WebhookUrl:
    scheme: str
    host: str  # an ASCII name, or an address in its usual form
    port: int | None
    path: str
    query: str = field(repr=False)  # with its "?"
    userinfo: str = field(repr=False)  # still percent-encoded

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def masked(self) -> str:
        userinfo = f"{MASK}@" if self.userinfo else ""
        query = re.sub(r"([?&])([^&=]*=)?[^&]*", _mask_parameter, self.query)
        return f"{self.scheme}://{userinfo}{self.authority}{self.path}{query}"


def check_url_text(what: str, url: object) -> str:
    """No error about a URL quotes it, since it may hold a password."""
    if not isinstance(url, str) or not url.strip():
        raise InvalidInput(f"{what} is missing: give it as text")
    url = url.strip()
    if len(url) > MAX_URL:
        raise InvalidInput(f"{what} has {len(url):,} characters: the limit is {MAX_URL:,}")
    if not url.isprintable():
        raise InvalidInput(f"{what} has a control character: remove or percent-encode it")
    return url


def parse_webhook_url(text: str) -> WebhookUrl:
    text = check_url_text("the URL", text).partition("#")[0]
    if not text.lower().startswith(("http://", "https://")):
        raise InvalidInput("the URL must start with http:// or https://")
    try:
        parts = urlsplit(text)
        host, port = _read_host(parts.hostname or ""), parts.port
        if port == 0 or "\\" in parts.netloc:
            raise ValueError
    except ValueError:
        raise InvalidInput(
            "the URL has no valid host and port: write it as https://example.com:8443/path, "
            "and percent-encode any / ? # or \\ in a password"
        ) from None
    return WebhookUrl(
        scheme=parts.scheme,
        host=host,
        port=port,
        path=_sendable(parts.path),
        query="?" + _sendable(parts.query) if "?" in text else "",
        userinfo=parts.netloc.rpartition("@")[0],
    )


def mask_broker_url(url: str) -> str:
    """Errs toward hiding: a broker's password often holds characters that should be encoded."""
    scheme, _, rest = url.partition("://")
    userinfo, at, address = rest.rpartition("@")
    if "?" in userinfo:
        return f"{scheme}://{MASK}"
    address, query, _ = address.partition("?")
    return f"{scheme}://{MASK + at if at else ''}{address}{query + MASK if query else ''}"


def _read_host(host: str) -> str:
    if not host.isascii():
        host = URL.build(scheme="http", host=host).raw_host or ""
    address = literal_address(host)
    if address is not None and "%" not in host:
        return str(address)
    if not _HOST_NAME.fullmatch(host):
        raise ValueError
    return host


def _sendable(text: str) -> str:
    """Encode only what cannot stand in a request line: spaces and all that is not ASCII."""
    return quote(text, safe=string.punctuation)


def _mask_parameter(match: re.Match[str]) -> str:
    # A value that is empty, or only base64 padding, suggests that the "name" is a bare token.
    separator, name = match[1], match[2] or ""
    value = match[0][1 + len(name) :]
    if not name and not value:
        return separator
    return separator + (name if value.strip("=") else "") + MASK
