"""Exchanges and bindings."""

from typing import Literal

from outbox.manage.views import BindingInfo, ExchangeInfo, Page
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.web.api.common import Body, Key, Name, Paging, json_router
from outbox.web.route import CallersAdmin

router = json_router("routing")


class NewExchange(Body):
    """An exchange to add."""

    name: Name
    type: Literal["direct", "topic", "fanout"] = "topic"


class NewBinding(Body):
    """From the exchange `source` to either an `endpoint` or an `exchange`."""

    source: Name = DEFAULT_EXCHANGE
    key: Key
    endpoint: Name | None = None
    exchange: Name | None = None


@router.post("/exchanges", status_code=201)
def add_exchange(new: NewExchange, admin: CallersAdmin) -> ExchangeInfo:
    return admin.exchanges.add(new.name, new.type)


@router.get("/exchanges")
def list_exchanges(admin: CallersAdmin, page: Paging) -> Page[ExchangeInfo]:
    """The first page also has the built-in ones, on top of `limit`."""
    return admin.exchanges.list(**page)


@router.get("/exchanges/{name}")
def get_exchange(name: Name, admin: CallersAdmin) -> ExchangeInfo:
    return admin.exchanges.get(name)


@router.delete("/exchanges/{name}", status_code=204)
def delete_exchange(name: Name, admin: CallersAdmin) -> None:
    """The bindings from it and to it go too."""
    admin.exchanges.delete(name)


@router.post("/bindings", status_code=201)
def add_binding(new: NewBinding, admin: CallersAdmin) -> BindingInfo:
    """Every event published after the answer is routed by it. Repeating it is harmless."""
    return admin.bindings.add(**dict(new))


@router.get("/bindings")
def list_bindings(
    admin: CallersAdmin, page: Paging, source: Name | None = None, endpoint: Name | None = None
) -> Page[BindingInfo]:
    return admin.bindings.list(source=source, endpoint=endpoint, **page)


@router.delete("/bindings", status_code=204)
def remove_binding(
    admin: CallersAdmin,
    key: Key,
    source: Name = DEFAULT_EXCHANGE,
    endpoint: Name | None = None,
    exchange: Name | None = None,
) -> None:
    """The deliveries that the binding has made go on."""
    admin.bindings.remove(source, key, endpoint=endpoint, exchange=exchange)
