"""Builds the signed request for one event, from parts worked out once per endpoint."""

import base64
import hmac
import math
import string
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from multidict import CIMultiDict
from yarl import URL

from outbox.endpoints.headers import ROUTING_KEY_HEADER, is_credential
from outbox.endpoints.redaction import Redactor, query_values
from outbox.endpoints.urls import WebhookUrl, parse_webhook_url
from outbox.endpoints.webhook.oauth2 import AccessTokens
from outbox.model.event import Event
from outbox.security.guard import Networks, literal_address, refusal
from outbox.security.signing import make_signer

USER_AGENT = "celery-mongo-outbox"
_SAFE_IN_KEY = string.punctuation.replace("%", "")


class Address:
    """A URL as aiohttp takes it, with what the address guard has to say of it."""

    __slots__ = ("credentials", "name", "origin", "refusal", "target")

    def __init__(self, url: WebhookUrl, allow_networks: Networks) -> None:
        self.origin = URL.build(scheme=url.scheme, authority=url.authority, encoded=True)
        self.target = (url.path or "/") + url.query
        self.name = url.host if literal_address(url.host) is None else None
        self.refusal = refusal(url.host, allow_networks)
        self.credentials = [*query_values(url.query), *url.path_tokens]


class RequestTemplate:
    """`secret` is what the endpoint has in `sealed`, opened."""

    def __init__(self, endpoint_id: str, secret: dict[str, Any], allow_networks: Networks) -> None:
        url, options = parse_webhook_url(secret["url"]), secret.get("options", {})
        self.method: str = secret["method"]
        self.address = Address(url, allow_networks)
        self.has_answered = False
        self.tls = options.get("tls")
        self._signers = [
            (make_signer(one["key"], endpoint_id), one.get("until", math.inf))
            for one in secret["keys"]
        ]
        self._legacy = options.get("legacySignature")

        self._headers = CIMultiDict({"User-Agent": USER_AGENT, "Accept-Encoding": "identity"})
        self._headers.update(secret["headers"])
        user, _, password = url.userinfo.partition(":")
        if url.userinfo:
            login = unquote_to_bytes(user) + b":" + unquote_to_bytes(password)
            self._headers["Authorization"] = "Basic " + base64.b64encode(login).decode()

        # A server's answer is masked only for what that server has, or it could test guesses.
        hidden = credentials_in(self._headers)
        keys = (one["key"].partition("_") for one in secret["keys"])
        hidden += [key for kind, _, key in keys if kind == "whsec"]
        hidden += [self._legacy["secret"]] if self._legacy else []
        self.redact = Redactor([*hidden, password or user, *self.address.credentials])
        self.tokens: AccessTokens | None = None
        if oauth2 := options.get("oauth2"):
            self.tokens = AccessTokens(oauth2)
            self.token_address = Address(parse_webhook_url(oauth2["tokenUrl"]), allow_networks)
            login_parts = [oauth2["clientSecret"], self.tokens.basic]
            self.redact_login = Redactor([*login_parts, *self.token_address.credentials])

    def headers(self, event: Event, now: float) -> CIMultiDict[str]:
        """The outbox's headers win over the endpoint's, and those over the event's."""
        headers = self._headers.copy()
        for name, value in event.headers.items():
            if name not in headers:
                headers[name] = value
        webhook_id, timestamp = event.webhook_id, int(now)
        if event.content_type:
            headers["Content-Type"] = event.content_type
        headers[ROUTING_KEY_HEADER] = _encode_routing_key(event.routing_key)
        headers["webhook-id"] = webhook_id
        headers["webhook-timestamp"] = str(timestamp)
        headers["webhook-signature"] = " ".join(
            [sign(webhook_id, timestamp, event.body) for sign, end in self._signers if now < end]
        )
        if legacy := self._legacy:
            mac = hmac.digest(legacy["secret"].encode(), event.body, "sha256")
            text = mac.hex() if legacy["encoding"] == "hex" else base64.b64encode(mac).decode()
            headers[legacy["header"]] = legacy.get("prefix", "") + text
        return headers


def credentials_in(headers: Mapping[str, str]) -> list[str]:
    values = [value for name, value in headers.items() if is_credential(name)]
    return values + [value.rpartition(" ")[2] for value in values]  # the token after "Bearer"


@lru_cache(maxsize=1024)
def _encode_routing_key(key: str) -> str:
    return quote(key, safe=_SAFE_IN_KEY)
