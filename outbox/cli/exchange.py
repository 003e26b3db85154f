"""`outbox exchange`."""

import click

from outbox.cli import output
from outbox.cli.common import confirm, every, managing, one_tenant, together, yes_option
from outbox.model.topology import ExchangeType

_binding = together(
    click.argument("source"),
    click.option(
        "--key",
        required=True,
        metavar="PATTERN",
        help="The routing keys to match. A fanout exchange ignores it.",
    ),
    click.option("--endpoint", metavar="NAME", help="Send matching events to this endpoint."),
    click.option(
        "--exchange", "to_exchange", metavar="NAME", help="Send them to this exchange instead."
    ),
    one_tenant,
)


@click.group()
def exchange() -> None:
    """Manage exchanges and their bindings."""


@exchange.command()
@click.argument("name")
@click.option(
    "--type",
    "kind",
    type=click.Choice([kind.value for kind in ExchangeType]),
    default="topic",
    help="Match keys by pattern, exactly, or not at all.",
    show_default=True,
)
@one_tenant
def add(name: str, kind: str, tenant: str, as_json: bool) -> None:
    """Add an exchange."""
    with managing(tenant) as admin:
        output.result(
            admin.exchanges.add(name, kind), f"Added the {kind} exchange {name}.", as_json
        )


@exchange.command("list")
@one_tenant
def list_(tenant: str, as_json: bool) -> None:
    """List exchanges."""
    with managing(tenant) as admin:
        found = list(every(admin.exchanges.list))
    output.listing(
        found,
        ["Tenant", "Name", "Type", "Built in"],
        lambda one: [one.tenant, one.name, one.type, "yes" if one.built_in else ""],
        as_json,
    )


@exchange.command()
@click.argument("source", required=False)
@one_tenant
def bindings(source: str | None, tenant: str, as_json: bool) -> None:
    """List bindings, of one exchange or of all."""
    with managing(tenant) as admin:
        if source is not None:
            admin.exchanges.get(source)
        found = list(every(admin.bindings.list, source=source))
    output.listing(
        found,
        ["Tenant", "Source", "Key", "To"],
        lambda one: [one.tenant, one.source, one.key, one.endpoint or f"exchange {one.exchange}"],
        as_json,
        empty="There is no binding.",
    )


@exchange.command()
@_binding
def bind(
    source: str, key: str, endpoint: str | None, to_exchange: str | None, tenant: str, as_json: bool
) -> None:
    """Route matching events from SOURCE to an endpoint or an exchange."""
    with managing(tenant) as admin:
        added = admin.bindings.add(source, key, endpoint=endpoint, exchange=to_exchange)
    output.result(added, f"Bound {source} to {endpoint or to_exchange} with {key!r}.", as_json)


@exchange.command()
@_binding
def unbind(
    source: str, key: str, endpoint: str | None, to_exchange: str | None, tenant: str, as_json: bool
) -> None:
    """Remove a binding. Deliveries that it has made go on."""
    from outbox.manage.views import BindingInfo

    with managing(tenant) as admin:
        admin.bindings.remove(source, key, endpoint=endpoint, exchange=to_exchange)
    output.result(
        BindingInfo(tenant, source, key, endpoint, to_exchange),
        f"Removed the binding from {source} to {endpoint or to_exchange} with {key!r}.",
        as_json,
    )


@exchange.command()
@click.argument("name")
@yes_option
@one_tenant
def delete(name: str, yes: bool, tenant: str, as_json: bool) -> None:
    """Delete an exchange, with the bindings from it and to it."""
    with managing(tenant) as admin:
        found = admin.exchanges.get(name)
        confirm(f"Delete {name} with its bindings?", yes)
        admin.exchanges.delete(name)
    output.result(found, f"Deleted the exchange {name}.", as_json)
