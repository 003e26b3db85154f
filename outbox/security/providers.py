"""How each provider signs its webhooks, and where it puts their id and type."""

import base64
import hashlib
import hmac
import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from standardwebhooks import Webhook, WebhookAsymmetric, WebhookVerificationError

from outbox.errors import BadSignature, InvalidInput
from outbox.model.fields import read_text
from outbox.security.signing import check_secret

MAX_CLOCK_GAP_SECONDS = 300
MAX_SECRET = 1024
_BODY_HASH = "sha256"
_HEADER_NAME = "[A-Za-z0-9_-]+"
_PLACE = (f"header:{_HEADER_NAME}|body:.+", "such as header:X-Event or body:data.id")
_MAX_SIGNATURES = 20  # With a public key, each costs a pass over the body.
_NO_MATCH = "the signature does not match: check the secret, and that the body is unchanged"
_TOO_OLD = "the timestamp is over five minutes off: the request is old, or a clock is wrong"

# For each option: the provider that takes it, a pattern for its value, and what it means.
OPTIONS = {
    "header": ("hmac", _HEADER_NAME, "The header that holds the signature, such as X-Signature."),
    "encoding": ("hmac", "hex|base64", "How the signature is written: hex (default) or base64."),
    "prefix": ("hmac", "[ -~]+", "What stands before the signature, such as sha256=."),
    "id_from": ("hmac", _PLACE[0], f"Where the id is, {_PLACE[1]}. By default the body's hash."),
    "type_from": ("hmac", _PLACE[0], f"Where the type is, {_PLACE[1]}."),
    "endpoint_id": ("standard", ".+", "The endpoint's id at the sender, which a whpk_ key needs."),
}


@dataclass(frozen=True, slots=True)
class _Scheme:
    """Of the places in `id_from` and `type_from`, the first that holds a value counts."""

    header: str
    id_from: Sequence[str]
    type_from: Sequence[str]
    prefix: str = ""
    encoding: str = "hex"
    own_headers: tuple[str, ...] = ()  # Headers that start so describe the event.


PROVIDERS = {
    "stripe": _Scheme("Stripe-Signature", ["body:id"], ["body:type"], "v1="),
    "github": _Scheme(
        "X-Hub-Signature-256",
        ["header:X-GitHub-Delivery"],
        ["header:X-GitHub-Event"],
        prefix="sha256=",
        own_headers=("x-github-",),
    ),
    "shopify": _Scheme(
        "X-Shopify-Hmac-SHA256",
        ["header:X-Shopify-Webhook-Id"],
        ["header:X-Shopify-Topic"],
        encoding="base64",
        own_headers=("x-shopify-",),
    ),
    "slack": _Scheme(
        "X-Slack-Signature", ["body:event_id", _BODY_HASH], ["body:event.type", "body:type"], "v0="
    ),
    "standard": _Scheme("webhook-signature", ["header:webhook-id"], ["body:type"]),
    "hmac": _Scheme("", [_BODY_HASH], []),
}


@dataclass(frozen=True)
class Verified:
    """A request whose signature holds. The names of its headers are in lower case."""

    scheme: _Scheme
    body: bytes = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    @property
    def id(self) -> str:
        if found := self.find(*self.scheme.id_from):
            return found
        raise InvalidInput(f"the request has no id at {self.scheme.id_from[0]}: check the provider")

    @property
    def type(self) -> str:
        return self.find(*self.scheme.type_from)

    @property
    def own_headers(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.headers.items()
            if name.startswith(self.scheme.own_headers) and name != self.scheme.header.lower()
        }

    def find(self, *places: str) -> str:
        """Return the first text or whole number that stands in one of the places, or else ""."""
        for place in places:
            if place == _BODY_HASH:
                return hashlib.sha256(self.body).hexdigest()
            part, _, path = place.partition(":")
            value = self.headers.get(path.lower()) if part == "header" else self._in_body(path)
            if type(value) in (str, int) and value != "":
                return str(value)
        return ""

    def _in_body(self, path: str) -> object:
        value = self._json
        for step in path.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return value

    @cached_property
    def _json(self) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(self.body)


class Verifier:
    """Checks requests against any of several secrets. No error quotes a secret or a request."""

    def __init__(self, provider: str, secrets: Sequence[str], options: Mapping[str, str]) -> None:
        self._provider = provider
        self._scheme = _scheme_of(provider, options)
        if provider == "standard":
            self._standard = _standard_verifiers(secrets, options.get("endpoint_id"))
        elif any(str(secret).strip().startswith("whpk_") for secret in secrets):
            raise InvalidInput(f"anyone may know a whpk_ key: give {provider}'s own secret")
        self._keys = [_key_of(secret) for secret in secrets or [""]]

    def verify(self, body: bytes, headers: Mapping[str, str]) -> Verified:
        if not isinstance(body, bytes | bytearray):
            raise InvalidInput(
                f"body is of type {type(body).__name__}: give the request's raw bytes, unparsed"
            )
        lowered = {name.lower(): value for name, value in headers.items()}
        if not (signature := lowered.get(self._scheme.header.lower())):
            raise BadSignature(
                f"the header {self._scheme.header} is missing: give the provider a secret"
            )
        if self._provider == "standard":
            self._check_standard(body, lowered)
        elif self._provider == "stripe":
            parts = [part.strip() for part in signature.split(",")]
            sent_at = next((part[2:] for part in parts if part.startswith("t=")), "")
            self._check_hmac(parts, _bytes(f"{sent_at}.") + body)
            _check_recent(sent_at)
        elif self._provider == "slack":
            sent_at = lowered.get("x-slack-request-timestamp", "")
            self._check_hmac([signature], _bytes(f"v0:{sent_at}:") + body)
            _check_recent(sent_at)
        else:
            self._check_hmac([signature], body)
        return Verified(self._scheme, bytes(body), lowered)

    def _check_hmac(self, signatures: Sequence[str], signed: bytes) -> None:
        prefix, is_hex = self._scheme.prefix, self._scheme.encoding == "hex"
        given = [_bytes(one.removeprefix(prefix)) for one in signatures if one.startswith(prefix)]
        for key in self._keys:
            digest = hmac.digest(key, signed, "sha256")
            right = digest.hex().encode() if is_hex else base64.b64encode(digest)
            if any(hmac.compare_digest(right, one.lower() if is_hex else one) for one in given):
                return
        raise BadSignature(_NO_MATCH)

    def _check_standard(self, body: bytes, headers: dict[str, str]) -> None:
        # `ID.TIME.BODY` is signed, so such an id could be the start of another request's body.
        if re.search(r"\.[0-9]{10}(\.|$)", headers.get("webhook-id", "")):
            raise BadSignature("the header webhook-id has a time between dots: send another id")
        if len(headers.get("webhook-signature", "").split(" ")) > _MAX_SIGNATURES:
            raise BadSignature(f"the request has over {_MAX_SIGNATURES} signatures: send fewer")
        for verifier in self._standard:
            try:
                verifier.verify(body, headers, json_parse=False)
                return
            except (WebhookVerificationError, ValueError) as error:
                if "timestamp too" in str(error):
                    raise BadSignature(_TOO_OLD) from None
        raise BadSignature(_NO_MATCH)


def _scheme_of(provider: str, options: Mapping[str, str]) -> _Scheme:
    if not isinstance(provider, str) or provider not in PROVIDERS:
        raise InvalidInput(
            f"the provider {provider!r:.40} is not known: use {', '.join(PROVIDERS)}"
        )
    for name, value in options.items():
        if name not in OPTIONS:
            raise InvalidInput(f"{name!r:.40} is not an option: use {', '.join(OPTIONS)}")
        owner, pattern, meaning = OPTIONS[name]
        if owner != provider:
            raise InvalidInput(f"{name} is an option of the provider {owner}: leave it out")
        if not re.fullmatch(pattern, read_text(name, value)):
            raise InvalidInput(f"{name} cannot be {value!r}. {meaning.rstrip('.')}")
    if provider != "hmac":
        return PROVIDERS[provider]
    if "header" not in options:
        raise InvalidInput("the provider hmac needs the option header: name the signature's header")
    changes: dict[str, Any] = {
        name: [value] if name.endswith("_from") else value for name, value in options.items()
    }
    return replace(PROVIDERS[provider], **changes)


def _standard_verifiers(
    keys: Sequence[str], endpoint_id: str | None
) -> list[Webhook | WebhookAsymmetric]:
    if not keys or not all(isinstance(k, str) and k.startswith(("whsec_", "whpk_")) for k in keys):
        raise InvalidInput("Standard Webhooks needs a whsec_ secret or a whpk_ public key")
    verifiers: list[Webhook | WebhookAsymmetric] = [
        Webhook(check_secret(key)) for key in keys if key.startswith("whsec_")
    ]
    if public := [key.strip() for key in keys if key.startswith("whpk_")]:
        if not endpoint_id:
            raise InvalidInput("a whpk_ key needs endpoint_id: the endpoint's id at the sender")
        try:
            verifiers.append(WebhookAsymmetric(endpoint_id, public))
        except (RuntimeError, ValueError) as error:
            raise InvalidInput(f"{error}: copy it again from the sender") from None
    return verifiers


def _key_of(secret: object) -> bytes:
    """A secret that was pasted, or read from a file, may have white space around it."""
    if not isinstance(secret, str) or not 0 < len(secret.strip()) <= MAX_SECRET:
        raise InvalidInput(f"give the provider's secret as text of 1 to {MAX_SECRET:,} characters")
    return _bytes(secret.strip())


def _check_recent(sent_at: str) -> None:
    is_number = re.fullmatch("[0-9]{1,12}", sent_at)
    if not is_number or abs(time.time() - int(sent_at)) > MAX_CLOCK_GAP_SECONDS:
        raise BadSignature(_TOO_OLD)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
