"""Tenants' API tokens. Only a hash of each is stored."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NotRequired, TypedDict, cast

from outbox.store.collections import Collections, among
from outbox.store.paging import Position, RowPage, page_ascending


class TokenRow(TypedDict):
    _id: str
    tenant: str
    name: str
    hash: str
    createdAt: datetime
    scopes: NotRequired[Sequence[str]]
    expiresAt: NotRequired[datetime]
    portal: NotRequired[bool]


class Tokens:
    def __init__(self, collections: Collections) -> None:
        self._tokens = collections.named("tokens")

    def insert(self, row: TokenRow) -> None:
        self._tokens.insert_one(dict(row))

    def find(self, ids: Collection[str]) -> dict[str, TokenRow]:
        return {row["_id"]: cast(TokenRow, row) for row in self._tokens.find({"_id": among(ids)})}

    def find_live(self, ids: Collection[str], now: datetime) -> dict[str, TokenRow]:
        rows = self.find(ids).items()
        return {id_: row for id_, row in rows if "expiresAt" not in row or row["expiresAt"] > now}

    def page(
        self, tenant: str, after: Position | None, limit: int, portal: bool | None = None
    ) -> RowPage[TokenRow]:
        query = {} if portal is None else {"portal": portal or None}
        return page_ascending(
            self._tokens, "tenant", ("tenant", "_id"), tenant, query, after, limit
        )

    def delete(self, token_id: str) -> None:
        self._tokens.delete_one({"_id": token_id})
