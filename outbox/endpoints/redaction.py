"""Keeps an endpoint's credentials out of text that a receiver or a library wrote."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote, unquote_plus

from outbox.endpoints.urls import MASK

# Masking a shorter value, such as the 1 of `?v=1`, would only garble the text.
MIN_CREDENTIAL = 4


class Redactor:
    def __init__(self, credentials: Iterable[str]) -> None:
        self._credentials = list(credentials)
        self._wider: tuple[tuple[str, ...], Redactor] | None = None
        forms = set()
        for given in self._credentials:
            plain = unquote(given)
            forms |= {given, plain, unquote_plus(given), quote(plain, ""), json.dumps(plain)[1:-1]}
        self._forms = sorted((f for f in forms if len(f) >= MIN_CREDENTIAL), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """Matches that overlap get one mask, so that masking one cannot uncover part of another."""
        spans = sorted(
            (found.start(), found.start() + len(form))
            for form in self._forms
            if form in text
            for found in re.finditer(f"(?={re.escape(form)})", text)
        )
        parts, done = [], 0
        for start, end in spans:
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def also(self, *tokens: str) -> "Redactor":
        """A redactor that hides the credentials of one request too."""
        if not tokens:
            return self
        if self._wider is None or self._wider[0] != tokens:
            self._wider = tokens, Redactor([*self._credentials, *tokens])
        return self._wider[1]

    def cut_short(self, text: str) -> str:
        """For text whose end is missing, and so may stop in the middle of a credential."""
        text = self(text)
        for form in self._forms:
            start = text.find(form[:MIN_CREDENTIAL], max(0, len(text) - len(form)))
            while start >= 0:
                if form.startswith(text[start:]):
                    return text[:start] + MASK
                start = text.find(form[:MIN_CREDENTIAL], start + 1)
        return text


def query_values(query: str) -> list[str]:
    """The value of each parameter, or the whole parameter if it is a bare token."""
    parameters = query.removeprefix("?").split("&")
    return [p.partition("=")[2] if "=" in p.rstrip("=") else p for p in parameters]
