"""Gets and keeps an access token by OAuth2's client credentials grant (RFC 6749, section 4.4)."""

import asyncio
import base64
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote_plus, urlencode

from outbox.endpoints.redaction import Redactor
from outbox.endpoints.webhook.connections import Response

MAX_ANSWER_BYTES = 64 * 1024
DEFAULT_LIFETIME_SECONDS = 3600.0
_RENEW_EARLY_SECONDS = 30.0
_TOKEN = re.compile(r"[!-~]{1,16384}")
_TOKEN_REFUSALS = (401, 403, 419, 498)  # Some frameworks use the last two for an expired token.
_LOGIN_REFUSALS = (400, 401, 403, 422)
# The first two are the standard's.
_ERROR_FIELDS = ("error", "error_description", "errorCode", "errorSummary", "message", "errors")

# Posts a body with headers to the token URL.
Post = Callable[[bytes, Mapping[str, str]], Awaitable[Response]]


class TokenRefused(Exception):
    """The token URL answered, but gave no token."""


class AccessTokens:
    """One endpoint's token. Deliveries that need a new one at the same time share one request."""

    def __init__(self, option: Mapping[str, Any]) -> None:
        form = {"grant_type": "client_credentials"} | option.get("params", {})
        form |= {name: option[name] for name in ("scope", "audience") if name in option}
        login = {"client_id": option["clientId"], "client_secret": option["clientSecret"]}
        self.basic = _base64(":".join(map(quote_plus, login.values())))
        undecoded = _base64(":".join(login.values()))
        self._redact = Redactor([self.basic, undecoded, quote_plus(login["client_secret"])])
        # The standard encodes the login inside the Basic header. Some servers want it in the
        # form, and some do not decode it. The way that worked is tried first.
        ways = [(self.basic, form), ("", form | login), (undecoded, form)]
        self._ways = list({basic: urlencode(form, True) for basic, form in ways}.items())
        self._has_lifetime = False
        self._token = ""
        self._good_until = 0.0
        self._fetching: asyncio.Task[str] | None = None

    async def get(self, post: Post, timeout: float) -> str:
        if time.monotonic() < self._good_until:
            return self._token
        if self._fetching is None:
            self._fetching = asyncio.create_task(asyncio.wait_for(self._fetch(post), timeout))
            self._fetching.add_done_callback(self._fetched)
        return await asyncio.shield(self._fetching)

    def note_answer(self, token: str, status: int) -> None:
        """Drops a token that the receiver refused. An answer about an older one changes nothing.

        A token of unknown lifetime is suspect after a redirect or any 400 or 404 too.
        """
        is_suspect = not self._has_lifetime and (300 <= status <= 400 or status == 404)
        if token == self._token and (status in _TOKEN_REFUSALS or is_suspect):
            self._good_until = 0.0

    def _fetched(self, fetching: asyncio.Task[str]) -> None:
        self._fetching = None
        if not fetching.cancelled():
            fetching.exception()  # else logged as never retrieved, when every waiter timed out

    async def _fetch(self, post: Post) -> str:
        began, refusals = time.monotonic(), []
        for way in self._ways:
            status, answer = await self._ask(post, *way)
            token = answer.get("access_token")
            if 200 <= status < 300 and isinstance(token, str) and _TOKEN.fullmatch(token):
                self._ways.insert(0, self._ways.pop(self._ways.index(way)))
                self._keep(token, answer.get("expires_in"), began)
                return token
            refusals.append(_refusal(status, answer))
            if status not in _LOGIN_REFUSALS and not (status < 300 and answer.get("error")):
                break
        raise TokenRefused(self._redact("; ".join(dict.fromkeys(refusals))))

    def _keep(self, token: str, expires_in: Any, began: float) -> None:
        lifetime, self._has_lifetime = DEFAULT_LIFETIME_SECONDS, False
        with suppress(TypeError, ValueError, OverflowError):
            lifetime, self._has_lifetime = float(expires_in), True
        self._token = token
        self._good_until = began + lifetime - min(_RENEW_EARLY_SECONDS, lifetime / 10)

    async def _ask(self, post: Post, basic: str, form: str) -> tuple[int, dict[str, Any]]:
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
            "Accept-Encoding": "identity",
        }
        if basic:
            headers["Authorization"] = f"Basic {basic}"
        body = b""
        with closing(await post(form.encode(), headers)) as response:
            while len(body) <= MAX_ANSWER_BYTES and (chunk := await response.content.readany()):
                body += chunk
        with suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(body[:MAX_ANSWER_BYTES]), dict):
                return response.status, answer
        # A page that is not JSON may be an error, but a successful one may hold a token.
        said = " ".join(body.decode(errors="replace").split()) if response.status >= 400 else ""
        return response.status, {"error": said}


def _refusal(status: int, answer: Mapping[str, Any]) -> str:
    if said := [str(answer[name]) for name in _ERROR_FIELDS if answer.get(name)]:
        return f"HTTP {status} {': '.join(said)}"
    lack = ", but not JSON with an access_token that can be sent" if status < 300 else ""
    return f"HTTP {status}{lack}"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
