"""Receiving providers' webhooks as events: `admin.sources`. See docs/guides/sources.md."""

import hashlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from outbox.errors import (
    BadSignature,
    ConfigurationError,
    Conflict,
    InvalidEvent,
    InvalidInput,
    TooLarge,
)
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.publishing import EventPublishing, receipts_of
from outbox.manage.scope import Section, check_room
from outbox.manage.secrets import DEFAULT_OVERLAP
from outbox.manage.views import Challenge, Page, Published, Refusal, SourceInfo
from outbox.model.durations import Duration, to_seconds
from outbox.model.fields import read_text, with_prefix
from outbox.model.names import SOURCE_ID_PREFIX, check_name
from outbox.publishing import NewEvent
from outbox.security.providers import Verified, Verifier
from outbox.security.signing import rotated_keys
from outbox.store.catalog.sources import Keys, SourceRow, keys_of, sealed_with

MAX_SOURCES = 100


class Sources(Section):
    """Only the administrator has sources, and no token can publish under their events' ids."""

    def add(
        self, name: str, provider: str, secret: str, *, description: str = "", **options: str | None
    ) -> SourceInfo:
        """Give the provider the `url` of the result."""
        scope = self._scope
        row = SourceRow(
            _id=self._id(name),
            provider=provider,
            description=description,
            options={option: value for option, value in options.items() if value},
            sealed=b"",
            overlapUntil=None,
            createdAt=scope.now(),
            refusals={},
        )
        if "." in name:  # The provider of `a` could give its events the routing keys of `a.b`.
            raise InvalidInput("a source's name starts its routing keys: write - in place of a dot")
        row = self._checked_and_sealed(row, [{"key": secret}])
        check_room("sources", scope.store.sources.count(scope.tenant) + 1, MAX_SOURCES)
        with scope.audited("source.created", name, provider=provider):
            if not scope.store.sources.insert(row):
                raise Conflict(f"the source {name!r} exists already: choose another name")
        return self._view(row)

    def get(self, name: str) -> SourceInfo:
        return self._view(self._find(name))

    def list(self, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT) -> Page[SourceInfo]:
        scope = self._scope
        scope.require_administrator("use sources")
        found = scope.store.sources.page(scope.tenant, self._position(cursor, limit), limit)
        return self._page(map(self._view, found.rows), found.next)

    def update(self, name: str, **changes: str | None) -> SourceInfo:
        """Change the provider, the description or options. None or "" removes an option."""
        old = self._find(name)
        values = {"provider": old["provider"], "description": old["description"], **old["options"]}
        changed = [
            field for field, value in changes.items() if values.get(field, "") != (value or "")
        ]
        options = {field: value for field, value in (values | changes).items() if value}
        new = old.copy()
        new["provider"] = options.pop("provider", "")
        new["description"] = options.pop("description", "")
        new["options"] = options
        with self._scope.audited("source.updated", name, fields=changed):
            return self._save(old, new, self._valid_keys(old))

    def rotate_secret(
        self, name: str, secret: str, *, overlap: Duration = DEFAULT_OVERLAP
    ) -> SourceInfo:
        """Accept a new secret, and during `overlap` the old ones too."""
        scope, old, seconds = self._scope, self._find(name), to_seconds(overlap)
        until = scope.now() + timedelta(seconds=seconds)
        # Without an overlap nothing is opened, which mends a source whose key was lost.
        keys = rotated_keys(self._valid_keys(old) if seconds else [], secret, until)
        new = old.copy()
        new["overlapUntil"] = until if len(keys) > 1 else None
        with scope.audited("source.secret_rotated", name):
            return self._save(old, new, keys)

    def delete(self, name: str) -> None:
        """Its URL refuses every request from now on. The events that it made stay."""
        row = self._find(name)
        with self._scope.audited("source.deleted", name):
            self._store.sources.delete(row["_id"])

    def receive(self, name: str, body: bytes, headers: Mapping[str, str]) -> Published | Challenge:
        """Verify a request and store it as an event. Answer 200 with the result's `as_json()`.

        It raises BadSignature or InvalidInput for a request that it refuses.
        """
        # From this moment on, an erasure of the tenant refuses the request.
        rights = replace(self._scope.rights, arrived_at=time.monotonic())
        publishing, row = EventPublishing(replace(self._scope, rights=rights)), self._find(name)
        try:
            secrets = [entry["key"] for entry in self._valid_keys(row)]
            request = Verifier(row["provider"], secrets, row["options"]).verify(body, headers)
            if row["provider"] == "slack" and request.type == "url_verification":
                return Challenge(request.find("body:challenge"))
            drafts = publishing.check_one(_as_event(name, request))
        except (BadSignature, InvalidInput, ConfigurationError) as error:
            self.note_refusal(name, error)
            raise
        return receipts_of(publishing.store_checked([drafts])[0])[0]

    def note_refusal(self, name: str, error: Exception) -> None:
        """Refusals are counted by reason, so a flood of one kind hides no other."""
        reason = str(error)
        if isinstance(error, TooLarge) and re.match("payload|the body", reason):
            reason = "the body is over the limit: raise OUTBOX_MAX_PAYLOAD"
        elif isinstance(error, InvalidEvent):  # Its words may quote the request.
            reason = "the request's type or a header is too long, or has a control character"
        key, scope = hashlib.sha256(reason.encode()).hexdigest()[:16], self._scope
        scope.publishing_store.sources.note_refusal(self._id(name), key, reason, scope.now())

    def _id(self, name: str) -> str:
        self._scope.require_administrator("use sources")
        return f"{self._scope.one_tenant('use a source')}:{check_name('the source', name)}"

    def _find(self, name: str) -> SourceRow:
        source_id = self._id(name)
        if (row := self._scope.publishing_store.sources.find(source_id)) is None:
            raise self._scope.missing("source", name)
        return row

    def _valid_keys(self, row: SourceRow) -> Keys:
        now = self._scope.now().timestamp()
        keys = keys_of(row, self._scope.box)
        return [entry for entry in keys if entry.get("until", now) >= now]

    def _checked_and_sealed(self, row: SourceRow, keys: Keys) -> SourceRow:
        read_text("description", row["description"])
        Verifier(row["provider"], [entry["key"] for entry in keys], row["options"])
        return sealed_with(row, keys, self._scope.box)

    def _save(self, old: SourceRow, new: SourceRow, keys: Keys) -> SourceInfo:
        new = self._checked_and_sealed(new, keys)
        if not self._store.sources.replace_if_unchanged(old, new):
            raise Conflict("the source was changed or deleted meanwhile: look at it, and try again")
        return self._view(new)

    def _view(self, row: SourceRow) -> SourceInfo:
        tenant, name = row["_id"].split(":")
        root = (self._scope.settings.public_url or "").rstrip("/")
        until = row["overlapUntil"]
        refusals = (Refusal(**one) for one in row["refusals"].values())
        return SourceInfo(
            tenant=tenant,
            name=name,
            provider=row["provider"],
            url=f"{root}/sources/{tenant}/{name}",
            description=row["description"],
            **row["options"],
            overlap_until=until if until and until > self._scope.now() else None,
            created_at=row["createdAt"],
            refusals=tuple(sorted(refusals, key=lambda one: one.at, reverse=True)),
        )


def _as_event(name: str, request: Verified) -> NewEvent:
    payload: str | bytes = request.body
    with suppress(UnicodeDecodeError):
        payload = request.body.decode()
    return NewEvent(
        f"{name}.{request.type}" if request.type else name,
        payload,
        event_id=with_prefix(f"{SOURCE_ID_PREFIX}{name}:", request.id),
        headers=request.own_headers,
        content_type=request.headers.get("content-type"),
    )
