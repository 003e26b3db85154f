"""Decides what an HTTP answer, or the lack of one, means for the delivery."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from outbox.endpoints.faults import OUT_OF_RESOURCES, is_out_of_resources
from outbox.endpoints.redaction import Redactor
from outbox.endpoints.webhook.connections import AddressRefused
from outbox.endpoints.webhook.oauth2 import TokenRefused
from outbox.model.reply import MAX_ERROR, MAX_EXCERPT, Outcome, Reply

MAX_RETRY_AFTER_SECONDS = 3600.0
_CERTIFICATE_ALERT = re.compile(r"ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA)")
PROXY_LOGIN_REFUSED = Reply(Outcome.UNAVAILABLE, "the proxy refused the login in OUTBOX_PROXY_URL")
_CLOSED = "the connection closed without an answer"
_DECLINED = frozenset({400, 409, 413, 415, 422})


def answered(
    status: int, headers: Mapping[str, str], excerpt: str, now: datetime, redact: Redactor
) -> Reply:
    outcome, detail, retry_after = Outcome.FAILED, "", None
    if 200 <= status < 300:
        outcome = Outcome.SUCCEEDED
    elif status == 410:
        outcome = Outcome.GONE
    elif status in _DECLINED:
        outcome = Outcome.DECLINED
    elif status in (429, 503):
        retry_after = read_retry_after(headers.get("Retry-After", ""), now)
    elif 300 <= status < 400:
        location = redact(headers.get("Location", "(none)"))
        detail = _storable(f"redirects are not followed; Location: {location}", MAX_ERROR)
    return Reply(outcome, f"HTTP {status}", detail, status, excerpt, retry_after)


def read_retry_after(value: str, now: datetime) -> float | None:
    """Seconds to wait, up to the cap. None for junk, and for a time that has come."""
    value = value.strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        seconds = float(value)
    else:
        try:
            date = parsedate_to_datetime(value)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now.timestamp()
        except (ValueError, OverflowError):
            return None
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else None


def excerpt_of(body: bytes, whole: bool, redact: Redactor) -> str:
    if not body:
        return ""
    text = body[:MAX_EXCERPT].decode(errors="replace")
    text = redact(text) if whole and len(body) <= MAX_EXCERPT else redact.cut_short(text)
    return _storable(text, MAX_EXCERPT)


def status_of_unreadable(error: Exception) -> int:
    """The status of an answer whose first line is HTTP, though a header is not. Otherwise 0."""
    if not isinstance(error, HttpProcessingError):
        return 0
    line = re.match(r"HTTP/1\.[01] +([2-5][0-9][0-9])(\s|$)", error.message)
    return int(line[1]) if line else 0


def unanswered(error: Exception, redact: Redactor, proxy: URL | None) -> Reply:
    if isinstance(error, aiohttp.ClientHttpProxyError) and error.status == 407:
        return PROXY_LOGIN_REFUSED
    outcome, summary, detail = _diagnose(error, proxy)
    return Reply(outcome, summary, _storable(redact.cut_short(detail), MAX_ERROR))


def with_certificate_hint(failure: Reply) -> Reply:
    """In TLS 1.3 the refusal comes after the handshake, and a reset often overtakes its alert."""
    if failure.summary != _CLOSED:
        return failure
    hint = "the receiver may demand a client certificate that it trusts: see the tls option"
    return replace(failure, detail=f"{failure.detail}; {hint}")


def _diagnose(error: Exception, proxy: URL | None) -> tuple[Outcome, str, str]:
    # aiohttp's own messages are avoided: several of them quote the URL.
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    reason = getattr(cause, "strerror", None) or type(cause).__name__
    if isinstance(error, TokenRefused):
        return Outcome.FAILED, "the token URL gave none", str(error)
    if isinstance(cause, AddressRefused):
        return Outcome.FAILED, "address refused (see OUTBOX_ALLOW_NETWORKS)", reason
    if (
        proxy
        and isinstance(error, aiohttp.ClientConnectorError)
        and (error.host, error.port) == (proxy.raw_host, proxy.port)
    ):
        return Outcome.UNAVAILABLE, "cannot reach the proxy at OUTBOX_PROXY_URL", reason
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "not valid")
        return Outcome.FAILED, "TLS certificate refused", f"{reason} (see OUTBOX_CA_FILE)"
    if alert := _CERTIFICATE_ALERT.search(f"{cause} {error.__cause__}"):
        summary = "the receiver demands a client certificate that it trusts"
        return Outcome.FAILED, summary, f"set the endpoint's tls option (TLS alert {alert[1]})"
    if isinstance(cause, ssl.SSLError):
        if "HANDSHAKE_FAILURE" in reason:  # all that TLS 1.2 says of a missing certificate
            reason = "the receiver may demand a client certificate, or other ciphers"
        return Outcome.FAILED, "TLS failed", reason
    if is_out_of_resources(cause):
        return Outcome.UNAVAILABLE, OUT_OF_RESOURCES.summary, reason
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return Outcome.FAILED, f"the proxy answered HTTP {error.status}", ""
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return Outcome.FAILED, "the host name did not resolve", reason
    if isinstance(error, aiohttp.ClientConnectorError):
        return Outcome.FAILED, "cannot connect", reason
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return Outcome.FAILED, "the answer is not valid HTTP", error.message.strip()
    if isinstance(error, aiohttp.ClientConnectionError | OSError):
        return Outcome.FAILED, _CLOSED, reason
    return Outcome.FAILED, "the request failed", reason


def _storable(text: str, max_bytes: int) -> str:
    data = text.replace("\0", "\ufffd").encode(errors="replace")
    return data[:max_bytes].decode(errors="ignore")
