"""Reading who changed what, and who read a secret: `admin.audit_log`."""

from datetime import datetime

from outbox.manage.paging import DEFAULT_LIMIT, read_period
from outbox.manage.scope import Section
from outbox.manage.views import AuditEntry, Page
from outbox.model.fields import read_text
from outbox.store.catalog.audit_log import AuditFilter


class AuditLog(Section):
    """`Scope.audited` and `Scope.record` write the entries."""

    def list(
        self,
        *,
        action: str | None = None,
        actor: str | None = None,
        endpoint: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[AuditEntry]:
        """List entries, newest first. `actor` may also be the name or the id of a token."""
        scope = self._scope
        scope.require_administrator("read the audit log")
        after, period = self._position(cursor, limit), read_period(since, until)
        given = {"the action": action, "the actor": actor, "the endpoint": endpoint}
        wanted = AuditFilter(
            *(None if text is None else read_text(what, text) for what, text in given.items())
        )
        found = scope.store.audit_log.page(scope.tenant, wanted, period, after, limit)
        entries = (
            AuditEntry.of_row(row, id=row["_id"], confirmed="unconfirmed" not in row)
            for row in found.rows
        )
        return self._page(entries, found.next)
