"""The kind `webhook`: its fields, and how its target is built, changed and read."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, get_args

from outbox.endpoints.headers import check_endpoint_headers, is_credential
from outbox.endpoints.kinds import Secret, Spec, Target
from outbox.endpoints.options import ALL_OPTIONS, Option, errors_about
from outbox.endpoints.urls import MASK, WebhookUrl, parse_webhook_url
from outbox.errors import InvalidInput
from outbox.security.guard import Networks, refusal
from outbox.security.signing import (
    Signing,
    check_secret,
    generate_secret,
    receiver_key,
    rotated_keys,
    shown_overlap,
    signing_of,
)

Method = Literal["POST", "PUT", "PATCH", "DELETE", "GET"]
METHODS = get_args(Method)


def webhook_target(
    url: str,
    *,
    secret: str | None = None,
    signing: str | None = None,
    headers: Mapping[str, str] | None = None,
    method: str = "POST",
    allow_networks: Networks = (),
) -> Target:
    """`signing` defaults to what `secret` is for, and without one to "hmac"."""
    with errors_about("secret"):
        key = generate_secret(signing or "hmac") if secret is None else check_secret(secret)
        if signing not in (None, signing_of(key)):
            raise InvalidInput(
                f"the secret does not suit signing {signing!r:.40}: "
                "'hmac' takes a whsec_ secret, and 'ed25519' a whsk_ key"
            )
    with errors_about("url"):
        url = check_new_url(url, allow_networks)
    with errors_about("headers"):
        headers = check_endpoint_headers({} if headers is None else headers)
    return _webhook(url, method, headers, [{"key": key}])


def change_webhook(
    target: Target,
    *,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    method: str | None = None,
    allow_networks: Networks = (),
) -> Target:
    """Change what is given, and keep the signing keys. `headers` replaces the whole set.

    A part of the URL or of a header that comes back masked keeps its stored value.
    """
    parts = dict(target.secret)
    if url is not None and url != target.shown["url"]:
        with errors_about("url"):
            parts["url"] = check_new_url(url, allow_networks, parts["url"])
    if headers is not None:
        stored = {name.lower(): value for name, value in parts["headers"].items()}
        with errors_about("headers"):
            given = check_endpoint_headers(headers).items()
            whole = {name: _unmask_header(value, stored.get(name.lower())) for name, value in given}
            parts["headers"] = check_endpoint_headers(whole)  # Unmasking makes them larger.
    if method is not None:
        parts["method"] = method
    return _webhook(**parts)


def rotate(target: Target, *, secret: str | None = None, overlap_until: datetime) -> Target:
    """Sign with a new key. The old keys sign too, until `overlap_until` at the latest."""
    current = target.secret["keys"][0]["key"]
    key = generate_secret(signing_of(current)) if secret is None else check_secret(secret)
    keys = rotated_keys(target.secret["keys"], key, overlap_until)
    return _webhook(**{**target.secret, "keys": keys})


def verification_key(target: Target) -> str:
    """For the receiver: the `whsec_` secret, or the `whpk_` public key."""
    return receiver_key(target.secret["keys"][0]["key"])


def _webhook(url: str, method: str, headers: dict[str, str], keys: list[dict[str, Any]]) -> Target:
    parsed = parse_webhook_url(url)
    if not isinstance(method, str) or method.upper() not in METHODS:
        raise InvalidInput(f"method {method!r:.40} is not supported: use {', '.join(METHODS)}")
    for name, value in headers.items():
        with errors_about("headers"):
            if value.rpartition(" ")[2] == MASK:
                raise InvalidInput(f"header {name} has the mask {MASK} in it: give the real value")
            if parsed.userinfo and name.lower() == "authorization":
                raise InvalidInput("give a user in the URL or an Authorization header, not both")
    key = keys[0]["key"]
    shown: dict[str, Any] = {
        "url": parsed.masked,
        "method": method.upper(),
        "headers": {name: MASK if is_credential(name) else text for name, text in headers.items()},
        "signing": signing_of(key),
    }
    if shown["signing"] == "ed25519":
        shown["publicKey"] = receiver_key(key)
    shown |= shown_overlap(keys)
    return Target(shown, {"url": url, "method": method.upper(), "headers": headers, "keys": keys})


def check_new_url(url: str, allow_networks: Networks, stored: str | None = None) -> str:
    """Return the URL, in which any masked part has its value from the `stored` one."""
    parsed = parse_webhook_url(url)
    if parsed.has_mask and stored:
        given = _shown_segments(parsed)
        parsed = parsed.unmasked(before := parse_webhook_url(stored))
        url = stored if parsed == before else parsed.whole
        # Some tokens are known only by what comes before them, so moving one would unmask it.
        if any(old == MASK != new for old, new in zip(given, _shown_segments(parsed), strict=True)):
            raise InvalidInput("the hidden part of the path would show there: give the whole URL")
    if reason := refusal(parsed.host, allow_networks):
        raise InvalidInput(reason)
    if parsed.has_mask:
        raise InvalidInput(f"the URL has the mask {MASK} for a hidden part: give the whole URL")
    return url.strip()


def _shown_segments(url: WebhookUrl) -> list[str]:
    return url.masked.partition("?")[0].split("/")


def _unmask_header(value: str, stored: str | None) -> str:
    """`Bearer ***` keeps the stored token, and `***` the whole value."""
    if stored is None or value.rpartition(" ")[2] != MASK:
        return value
    return stored if value == MASK else value.removesuffix(MASK) + stored.split(" ", 1)[-1]


WEBHOOK = Spec(
    summary="a webhook",
    describe=lambda shown: shown["url"],
    fields=(
        Option(
            "url", str, "URL", "Any 2xx answer counts as delivered. Redirects are not followed.",
            required=True, changeable=True, secret=True, check=parse_webhook_url,
        ),
        Option(
            "headers", dict[str, str], "Headers", "Sent with every request.",
            changeable=True, secret=True, check=check_endpoint_headers, lines=2,
        ),
        Option("method", Method, "Method", "The HTTP method.", default="POST", changeable=True),
        Option(
            "secret", str, "Your own secret", "whsec_... or whsk_... Without it, one is made.",
            secret=True, check=check_secret,
        ),
        Option("signing", Signing, "Signing", "By default what the secret is for, or else hmac."),
    ),
    build=lambda settings, **new: webhook_target(**new, allow_networks=settings.allow_networks),
    change=lambda settings, old, **new: change_webhook(
        old, **new, allow_networks=settings.allow_networks
    ),
    sender="outbox.endpoints.webhook.sender:WebhookSender",
    options=ALL_OPTIONS,
    secret=Secret(
        "Its receiver verifies signatures with", lambda _, target: verification_key(target), rotate
    ),
)  # fmt: skip
