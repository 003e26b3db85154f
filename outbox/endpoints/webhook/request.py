"""Builds the signed request for one event, from parts worked out once per endpoint."""

import base64
import string
from functools import lru_cache
from urllib.parse import quote, unquote_to_bytes

from multidict import CIMultiDict
from yarl import URL

from outbox.endpoints.headers import ROUTING_KEY_HEADER, is_credential
from outbox.endpoints.redaction import Redactor, query_values
from outbox.endpoints.webhook.spec import Webhook
from outbox.model.event import Event
from outbox.security.guard import Networks, literal_address, refusal
from outbox.security.signing import make_signer

USER_AGENT = "celery-mongo-outbox"
_SAFE_IN_KEY = string.punctuation.replace("%", "")


class RequestTemplate:
    __slots__ = ("_headers", "_signers", "method", "name", "redact", "refusal", "url")

    def __init__(self, endpoint_id: str, webhook: Webhook, allow_networks: Networks) -> None:
        url = webhook.url
        self.method = webhook.method
        # With the query given as part of the path, yarl keeps even a bare "?".
        self.url = URL.build(
            scheme=url.scheme,
            authority=url.authority,
            path=(url.path or "/") + url.query,
            encoded=True,
        )
        self.name = url.host if literal_address(url.host) is None else None
        self.refusal = refusal(url.host, allow_networks)
        self._signers = [(make_signer(key, endpoint_id), until) for key, until in webhook.keys]

        self._headers = CIMultiDict({"User-Agent": USER_AGENT, "Accept-Encoding": "identity"})
        self._headers.update(webhook.headers)
        user, _, password = url.userinfo.partition(":")
        if url.userinfo:
            login = unquote_to_bytes(user) + b":" + unquote_to_bytes(password)
            self._headers["Authorization"] = "Basic " + base64.b64encode(login).decode()

        hidden = [value for name, value in self._headers.items() if is_credential(name)]
        hidden += [value.rpartition(" ")[2] for value in hidden]  # the token after "Bearer"
        hidden += [key.partition("_")[2] for key, _ in webhook.keys]
        self.redact = Redactor([*hidden, password or user, *query_values(url.query)])

    def headers(self, event: Event, now: float) -> CIMultiDict[str]:
        """The outbox's headers win over the endpoint's, and those over the event's."""
        headers = self._headers.copy()
        for name, value in event.headers.items():
            if name not in headers:
                headers[name] = value
        webhook_id, timestamp = event.webhook_id, int(now)
        headers["Content-Type"] = event.content_type
        headers[ROUTING_KEY_HEADER] = _encode_routing_key(event.routing_key)
        headers["webhook-id"] = webhook_id
        headers["webhook-timestamp"] = str(timestamp)
        headers["webhook-signature"] = " ".join(
            [sign(webhook_id, timestamp, event.body) for sign, end in self._signers if now < end]
        )
        return headers


@lru_cache(maxsize=1024)
def _encode_routing_key(key: str) -> str:
    return quote(key, safe=_SAFE_IN_KEY)
