"""`outbox exchange`."""

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, all_items, confirm
from outbox.model.topology import ExchangeType

_binding = flags.together(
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
    flags.one_tenant,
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
@flags.one_tenant
def add(name: str, kind: str) -> None:
    """Add an exchange."""
    output.result(admin().exchanges.add(name, kind), f"Added the {kind} exchange {name}.")


@exchange.command("list")
@flags.one_tenant
def list_() -> None:
    """List exchanges."""
    output.listing(
        all_items(admin().exchanges.list),
        lambda one: {
            "Tenant": one.tenant,
            "Name": one.name,
            "Type": one.type,
            "Built in": "yes" if one.built_in else "",
        },
    )


@exchange.command()
@click.argument("source", required=False)
@flags.one_tenant
def bindings(source: str | None) -> None:
    """List bindings, of one exchange or of all."""
    if source is not None:
        admin().exchanges.get(source)
    output.listing(
        all_items(admin().bindings.list, source=source),
        lambda one: {
            "Tenant": one.tenant,
            "Source": one.source,
            "Key": one.key,
            "To": one.endpoint or f"exchange {one.exchange}",
        },
        empty="There is no binding.",
    )


@exchange.command()
@_binding
def bind(source: str, key: str, endpoint: str | None, to_exchange: str | None) -> None:
    """Route matching events from SOURCE to an endpoint or an exchange."""
    added = admin().bindings.add(source, key, endpoint=endpoint, exchange=to_exchange)
    output.result(added, f"Bound {source} to {endpoint or to_exchange} with {key!r}.")


@exchange.command()
@_binding
def unbind(source: str, key: str, endpoint: str | None, to_exchange: str | None) -> None:
    """Remove a binding. Deliveries that it has made go on."""
    from outbox.manage.views import BindingInfo

    admin().bindings.remove(source, key, endpoint=endpoint, exchange=to_exchange)
    output.result(
        BindingInfo(admin().tenant, source, key, endpoint, to_exchange),
        f"Removed the binding from {source} to {endpoint or to_exchange} with {key!r}.",
    )


@exchange.command()
@click.argument("name")
@flags.yes
@flags.one_tenant
def delete(name: str, yes: bool) -> None:
    """Delete an exchange, with the bindings from it and to it."""
    found = admin().exchanges.get(name)
    confirm(f"Delete {name} with its bindings?", yes)
    admin().exchanges.delete(name)
    output.result(found, f"Deleted the exchange {name}.")
