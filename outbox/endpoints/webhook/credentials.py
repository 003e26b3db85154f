"""Checks the options that hold a webhook's credentials, and masks them for showing."""

from collections.abc import Mapping
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from outbox.endpoints.headers import check_endpoint_headers
from outbox.endpoints.options import Option, errors_about
from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.endpoints.webhook.spec import check_new_url
from outbox.errors import InvalidInput
from outbox.security.guard import Networks

Parts = dict[str, Any]


def merge(option: Option, given: Parts, stored: Parts, allow_networks: Networks) -> Parts:
    """The whole option, in which each part that came back masked has its stored value."""
    parts = dict(given)
    if "tokenUrl" in parts:
        with errors_about("oauth2.token_url"):
            url = check_new_url(parts["tokenUrl"], allow_networks, stored.get("tokenUrl"))
            if parse_webhook_url(url).userinfo:
                raise InvalidInput("give the login as the client id and secret, not in the URL")
        parts["tokenUrl"] = url
        if stored and not parse_webhook_url(url).same_server(parse_webhook_url(stored["tokenUrl"])):
            stored = {}  # a secret that its owner cannot read must not follow to another server
    for part in option.parts:
        if parts.get(part.stored_name) == MASK and part.secret:
            with errors_about(f"{option.name}.{part.name}"):
                if part.stored_name not in stored:
                    raise InvalidInput(f"the {part.label.lower()} is masked: give the real one")
            parts[part.stored_name] = stored[part.stored_name]
    if option.name == "tls":
        _check_tls(parts)
    if option.name == "legacy_signature":
        with errors_about("legacy_signature.header"):
            check_endpoint_headers({parts["header"]: parts.get("prefix", "")})
    return parts


def masked(option: Option, parts: Parts) -> Parts:
    secret = {part.stored_name for part in option.parts if part.secret}
    shown = {name: MASK if name in secret else value for name, value in parts.items()}
    if "tokenUrl" in parts:
        shown["tokenUrl"] = parse_webhook_url(parts["tokenUrl"]).masked
    return shown


def check_one_login(target: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """OAuth2 sets the Authorization header, so nothing else may."""
    if "oauth2" not in options:
        return
    names = [*target["headers"], options.get("legacySignature", {}).get("header", "")]
    if parse_webhook_url(target["url"]).userinfo or "authorization" in map(str.lower, names):
        with errors_about("oauth2.token_url"):
            raise InvalidInput(
                "OAuth2 sets the Authorization header: remove that header, or the URL's user"
            )


def _check_tls(parts: Parts) -> None:
    if "ca" in parts:
        with errors_about("tls.ca"):
            _certificates("the CA", parts["ca"])
    if "clientCert" not in parts and "clientKey" not in parts:
        return
    with errors_about("tls.client_cert"):
        leaf = _certificates("the client certificate", parts.get("clientCert", ""))[0]
    with errors_about("tls.client_key"):
        try:
            key = load_pem_private_key(parts.get("clientKey", "").encode(), None)
            is_its_key = key.public_key() == leaf.public_key()
        except (TypeError, ValueError, UnsupportedAlgorithm):
            raise InvalidInput(
                "the client key must be a private key in PEM form, with no passphrase"
            ) from None
        if not is_its_key:
            raise InvalidInput("the client key does not belong to the first client certificate")


def _certificates(what: str, pem: str) -> list[x509.Certificate]:
    if "PRIVATE KEY" in pem:
        raise InvalidInput(f"{what} is shown, so it must hold no private key: give the key apart")
    try:
        certificates = x509.load_pem_x509_certificates(pem.encode())
        # Pages show these two, which are parsed only when they are read.
        certificates[0].subject.rfc4514_string()
        certificates[0].not_valid_after_utc.isoformat()
    except (ValueError, x509.InvalidVersion):
        raise InvalidInput(
            f"{what} must be in PEM form, which starts with -----BEGIN CERTIFICATE-----"
        ) from None
    return certificates
