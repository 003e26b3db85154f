"""Gets and keeps an access token by OAuth2's client credentials grant (RFC 6749, section 4.4)."""

import asyncio
import base64
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus, urlencode

from outbox.endpoints.webhook.connections import Response

MAX_ANSWER = 64 * 1024
DEFAULT_LIFETIME = 3600.0
_RENEW_EARLY = 30.0
_TOKEN = re.compile(r"[!-~]{1,16384}")

# Posts a body with headers to the token URL.
Post = Callable[[bytes, Mapping[str, str]], Awaitable[Response]]


class TokenRefused(Exception):
    """The token URL answered, but gave no token."""


class AccessTokens:
    """One endpoint's token. Deliveries that need a new one at the same time share one request."""

    def __init__(self, option: Mapping[str, str]) -> None:
        self._form = {"grant_type": "client_credentials"}
        self._form |= {name: option[name] for name in ("scope", "audience") if name in option}
        self._login = {"client_id": option["clientId"], "client_secret": option["clientSecret"]}
        login = ":".join(map(quote_plus, self._login.values()))
        self.basic = base64.b64encode(login.encode()).decode()
        # Servers take the login in a header or in the form. The way that worked is tried first.
        self._in_form = False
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

    def refused(self, token: str) -> None:
        """The receiver answered 401. A late answer about an older token leaves the new alone."""
        if token == self._token:
            self._good_until = 0.0

    def _fetched(self, fetching: asyncio.Task[str]) -> None:
        self._fetching = None
        if not fetching.cancelled():
            fetching.exception()  # else logged as never retrieved, when every waiter timed out

    async def _fetch(self, post: Post) -> str:
        began = time.monotonic()
        status, answer = await self._ask(post, self._in_form)
        if status in (400, 401, 403):
            other_way = await self._ask(post, not self._in_form)
            if other_way[0] == 200:
                (status, answer), self._in_form = other_way, not self._in_form
        token = answer.get("access_token")
        if not 200 <= status < 300:
            raise TokenRefused(f"HTTP {status} {answer.get('error', '')!s:.100}".strip())
        if not isinstance(token, str) or not _TOKEN.fullmatch(token):
            raise TokenRefused("its answer is not JSON with an access_token that can be sent")
        lifetime = DEFAULT_LIFETIME
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            lifetime = float(answer["expires_in"])
        self._token, self._good_until = token, began + lifetime - min(_RENEW_EARLY, lifetime / 10)
        return token

    async def _ask(self, post: Post, in_form: bool) -> tuple[int, dict[str, Any]]:
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
            "Accept-Encoding": "identity",
        }
        if not in_form:
            headers["Authorization"] = f"Basic {self.basic}"
        form = self._form | self._login if in_form else self._form
        body = b""
        async with await post(urlencode(form).encode(), headers) as response:
            while len(body) <= MAX_ANSWER and (chunk := await response.content.readany()):
                body += chunk
        with suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(body[:MAX_ANSWER]), dict):
                return response.status, answer
        return response.status, {}
