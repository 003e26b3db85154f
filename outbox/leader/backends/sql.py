"""Leases in a SQL database: one row for each name, on the database's clock.

Every statement commits by itself. There is no transaction, lock or setting that outlasts it, so
a transaction pooler may send each one over another connection.
"""

import hashlib
import json
import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader.backends.clients import PerProcess, importing_extra
from outbox.leader.backends.record import Record, RecordLeases
from outbox.leader.options import checked_label
from outbox.leader.outcomes import T
from outbox.model.durations import Duration
from outbox.threads import start_thread

if TYPE_CHECKING:
    from sqlalchemy import URL, Connection, Engine, Table

_MYSQL_NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"
_NOW_IN_MILLISECONDS = {
    "postgresql": "FLOOR(EXTRACT(EPOCH FROM statement_timestamp()) * 1000)",
    "mysql": _MYSQL_NOW,
    "mariadb": _MYSQL_NOW,
    "sqlite": "ROUND((julianday('now') - 2440587.5) * 86400000)",
}


class SqlLeases(RecordLeases):
    """Leases in PostgreSQL, MySQL, MariaDB or SQLite, given as a SQLAlchemy URL or engine.

    `timeout` bounds each statement. The constructor opens no connection, and the first call
    creates the table if it is missing.
    """

    def __init__(
        self,
        url_or_engine: "str | URL | Engine",
        *,
        table: str = "outbox_leases",
        timeout: Duration = 5,
    ) -> None:
        super().__init__(timeout)
        with importing_extra("sql", "SqlLeases"):
            from sqlalchemy import Engine, literal_column

        if isinstance(url_or_engine, Engine):
            _check_database(url_or_engine.url)
            self._engine = PerProcess(lambda: url_or_engine)
        else:
            self._engine = PerProcess(lambda: _create_engine(url_or_engine, self._timeout))
        self._table = _table(checked_label("table", table))
        self._now: Any = literal_column(_NOW_IN_MILLISECONDS[self._engine.get().dialect.name])
        self._table_exists = False

    def _read(self, name: str) -> Record:
        from sqlalchemy import select

        # The outer join yields the time even when the name has no row.
        clock, columns = select(self._now.label("now")).subquery("clock"), self._table.c
        query = select(clock.c.now, columns.version, columns.record).select_from(
            clock.outerjoin(self._table, columns.id == _row_id(name))
        )
        now, version, stored = self._run(lambda connection: connection.execute(query).one())
        return Record(name=name, now=int(now), version=version, stored=json.loads(stored or "{}"))

    def _read_all(self, prefix: str) -> list[Record]:
        from sqlalchemy import select

        columns = self._table.c
        query = select(self._now, columns.name, columns.record).where(
            columns.name.startswith(prefix, autoescape=True)
        )
        rows = self._run(lambda connection: connection.execute(query).all())
        return [Record(name=name, now=int(now), stored=json.loads(row)) for now, name, row in rows]

    def _write_if_unchanged(self, record: Record) -> bool:
        from sqlalchemy.exc import IntegrityError

        table, row_id = self._table, _row_id(record.name)
        values = {"version": (record.version or 0) + 1, "record": json.dumps(record.stored)}
        if record.version is not None:
            update = table.update().where(table.c.id == row_id, table.c.version == record.version)
            return self._run(lambda connection: connection.execute(update, values).rowcount) == 1
        values |= {"id": row_id, "name": record.name}
        try:
            self._run(lambda connection: connection.execute(table.insert(), values).close())
        except IntegrityError:
            return False
        return True

    def _run(self, statement: Callable[["Connection"], T]) -> T:
        """Run on a thread, because not every driver can give up on a server that stays silent.

        A write that lands after the timeout is like any other whose answer was lost.
        """
        answer: Future[T] = Future()

        def run() -> None:
            try:
                with self._engine.get().connect() as connection:
                    connection.execution_options(isolation_level="AUTOCOMMIT")
                    self._create_table_if_missing(connection)
                    result = statement(connection)
                answer.set_result(result)
            except Exception as error:
                answer.set_exception(error)

        start_thread("outbox-sql-lease", run)
        if not wait([answer], self._timeout).done:
            raise TimeoutError(f"the database did not answer in {self._timeout:g} s")
        return answer.result()

    def _create_table_if_missing(self, connection: "Connection") -> None:
        from sqlalchemy import inspect
        from sqlalchemy.exc import DBAPIError

        if self._table_exists:
            return
        try:
            self._table.create(connection, checkfirst=True)
        except DBAPIError:
            # Another node may have created the table at the same moment.
            if not inspect(connection).has_table(self._table.name):
                raise
        self._table_exists = True


def _row_id(name: str) -> str:
    """Hash the name, so that no collation can take two names for one."""
    return hashlib.sha256(name.encode()).hexdigest()


def _table(name: str) -> "Table":
    from sqlalchemy import BigInteger, Column, MetaData, String, Table, Text
    from sqlalchemy.dialects.mysql import MEDIUMTEXT

    return Table(
        name,
        MetaData(),
        Column("id", String(64), primary_key=True),
        Column("name", Text, nullable=False),
        Column("version", BigInteger, nullable=False),
        Column("record", Text().with_variant(MEDIUMTEXT(), "mysql", "mariadb"), nullable=False),
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )


def _check_database(url: "URL") -> None:
    kind = url.get_backend_name()
    if kind not in _NOW_IN_MILLISECONDS:
        raise InvalidInput(
            f"SqlLeases does not know the database {kind!r}: "
            f"use one of {', '.join(_NOW_IN_MILLISECONDS)}"
        )
    file = (url.database or "").removeprefix("file:")
    if kind == "sqlite" and (file in ("", ":memory:") or url.query.get("mode") == "memory"):
        raise InvalidInput(
            "each connection to SQLite in memory has a database of its own, so all would lead: "
            "name a file, or use MemoryLeases()"
        )


def _create_engine(given: "str | URL", timeout: float) -> "Engine":
    from sqlalchemy import create_engine, make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(given)
        _check_database(url)
        is_async = url.get_dialect().is_async
    except InvalidInput:
        raise
    except (ArgumentError, ValueError):
        is_async = None
    if is_async is not False:
        raise InvalidInput(
            "SqlLeases needs a blocking SQLAlchemy engine or URL, such as "
            "postgresql+psycopg://user@host/shop, also for the asyncio forms"
        )
    try:
        return create_engine(
            url,
            connect_args=_driver_options(url, math.ceil(timeout)),
            pool_pre_ping=True,
            pool_timeout=timeout,
            hide_parameters=True,
        )
    except ImportError as error:
        raise ConfigurationError(
            f"the driver for {url.drivername} is missing ({error}): install it, or name another "
            "in the URL, such as postgresql+psycopg:// or mysql+pymysql://"
        ) from error


def _driver_options(url: "URL", seconds: int) -> dict[str, object]:
    """Make the driver drop a dead connection, so that abandoned statements do not fill the pool."""
    libpq = {"connect_timeout": seconds, "tcp_user_timeout": seconds * 1000, "keepalives_idle": 5}
    mysql = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), seconds)
    by_driver: dict[str, dict[str, Any]] = {
        # A prepared statement belongs to one server connection, which a pooler may swap.
        "psycopg": libpq | {"prepare_threshold": None},
        "psycopg2": libpq,
        "pymysql": mysql,
        "mysqldb": mysql,
        "pysqlite": {"timeout": seconds},
    }
    options = by_driver.get(url.get_driver_name(), {})
    return {name: value for name, value in options.items() if name not in url.query}
