"""Takes an endpoint's URL apart without re-encoding it, and masks its credentials."""

import re
import string
from dataclasses import dataclass, field, replace
from urllib.parse import quote, urlsplit

from yarl import URL

from outbox.errors import InvalidInput
from outbox.security.guard import literal_address

MASK = "***"
MAX_URL = 4096
_HOST_NAME = re.compile(r"(?=.{1,254}$)([a-z0-9_-]{1,63}\.)*(?![0-9]+\.?$)[a-z0-9_-]{1,63}\.?")
# Words as people write them in a path: orders, IncomingWebhook, API, v2, 2030.
_WORD = re.compile(r"([A-Z]?[a-z]{1,15}([A-Z][a-z]{2,15}){0,4}|[A-Z]{1,8})?[0-9]{0,8}")
_SHORTEST_TOKEN, _LONGEST_WORDS = 6, 48
# What follows these is a token, whatever it looks like.
_BEFORE_TOKEN = re.compile(r"/(key|token|secret|hooks/catch/[0-9]+)$", re.IGNORECASE)
_PARAMETER = r"([?&])([^&=]*=)?[^&]*"
_NEXT_BROKER = re.compile(r";(?=\s*(?:amqps?|pyamqp|rediss?|sentinel)://)")


@dataclass(frozen=True, slots=True)
class WebhookUrl:
    scheme: str
    host: str  # an ASCII name, or an address in its usual form
    port: int | None
    path: str = field(repr=False)
    query: str = field(repr=False)  # with its "?"
    userinfo: str = field(repr=False)  # still percent-encoded

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def masked(self) -> str:
        userinfo = f"{MASK}@" if self.userinfo else ""
        query = re.sub(_PARAMETER, _mask_parameter, self.query)
        return f"{self.scheme}://{userinfo}{self.authority}{'/'.join(self._shown_path)}{query}"

    @property
    def path_tokens(self) -> list[str]:
        """The parts of the path that look like tokens, as chat services put them there."""
        pairs = zip(self.path.split("/"), self._shown_path, strict=True)
        return [segment for segment, shown in pairs if shown == MASK]

    @property
    def has_mask(self) -> bool:
        parts = [self.userinfo, *self.path.split("/"), *re.split("[?&=]", self.query)]
        return MASK in parts

    @property
    def _shown_path(self) -> list[str]:
        segments = self.path.split("/")
        return [
            MASK if _is_token(segment, "/".join(segments[max(0, at - 4) : at])) else segment
            for at, segment in enumerate(segments)
        ]

    def same_server(self, other: "WebhookUrl") -> bool:
        return (self.scheme, self.authority) == (other.scheme, other.authority)

    def unmasked(self, stored: "WebhookUrl") -> "WebhookUrl":
        """Give each masked part its stored value. Hidden parts never follow to another server."""
        if not self.same_server(stored):
            return self
        path = self.path.split("/")
        if path.count(MASK) == len(tokens := stored.path_tokens):
            path = [tokens.pop(0) if segment == MASK else segment for segment in path]
        hidden: dict[str, list[str]] = {}
        for parameter in stored.query[1:].split("&"):
            shown = re.sub(_PARAMETER, _mask_parameter, "&" + parameter)[1:]
            hidden.setdefault(shown, []).append(parameter)
        given = self.query[1:].split("&")
        query = [hidden[one].pop(0) if hidden.get(one) else one for one in given]
        return replace(
            self,
            path="/".join(path),
            query=self.query[:1] + "&".join(query),
            userinfo=stored.userinfo or MASK if self.userinfo == MASK else self.userinfo,
        )

    @property
    def whole(self) -> str:
        userinfo = f"{self.userinfo}@" if self.userinfo else ""
        return f"{self.scheme}://{userinfo}{self.authority}{self.path}{self.query}"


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
    """The URL, or each of a failover list, without its login and its query."""
    return ";".join(map(_mask_one_broker, _NEXT_BROKER.split(url)))


def _is_token(segment: str, before: str) -> bool:
    if segment == MASK or (segment and _BEFORE_TOKEN.search(before)):
        return True
    is_words = len(segment) <= _LONGEST_WORDS and all(
        map(_WORD.fullmatch, re.split("[-_.]", segment))
    )
    return len(segment) >= _SHORTEST_TOKEN and not is_words


def _mask_one_broker(url: str) -> str:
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
