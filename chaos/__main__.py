"""`python -m chaos`."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from chaos.builds import CHECKOUT, install
from chaos.checker import check
from chaos.faults import FAULTS, possible_kinds
from chaos.options import Options
from chaos.report import table
from chaos.run import run
from outbox.errors import OutboxError
from outbox.local.lifetime import interruptible

_SHOWN = 5
_COUNT = click.IntRange(min=0)
_MEMORY, _ROOM_NEEDED = Path("/dev/shm"), 12 * 2**30


def _numbers(context: click.Context, option: click.Parameter, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d?(,[1-9]\d?)*", text):
        raise click.BadParameter("give a number from 1 to 99, or several as in 3,2,3")
    return tuple(map(int, text.split(",")))


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=Options.seed, help="Decides the events and the faults.")
@click.option("--events", type=_COUNT, default=Options.events, help="Commit at least this many.")
@click.option("--faults", type=_COUNT, help="How many strike.  [default: one of each kind]")
@click.option("--only", type=click.Choice(list(FAULTS)), multiple=True, help="Use just these.")
@click.option("--mixed", is_flag=True, help="Leave out the round in which each strikes alone.")
@click.option(
    "--rate",
    type=click.FloatRange(min=1),
    help="Events a second.  [default: spread over the faults, from 40 to 800]",
)
@click.option(
    "--stale",
    type=click.IntRange(0, 10_000),
    default=Options.stale,
    help="Begin with this many claims whose messages are lost.",
)
@click.option("--members", type=click.Choice([1, 3]), default=3, help="Of the replica set.")
@click.option("--broker", type=click.Choice(["redis", "rabbitmq"]), default=Options.broker)
@click.option(
    "--tenants", type=click.IntRange(1, 100), default=Options.tenants, help="That share the load."
)
@click.option(
    "--pollers",
    default="1",
    callback=_numbers,
    help="OUTBOX_POLLERS. With a list such as 3,2,3 the nodes change it one by one, mid-run.",
)
@click.option("--tasks/--no-tasks", default=True, help="Also run Celery tasks, on the checkout.")
@click.option(
    "--extras/--no-extras", default=True, help="Also run a source, batches and a pull consumer."
)
@click.option("--commit", help="Install this commit, and run it in place of the checkout.")
@click.option("--upgrade-from", help="Begin on this commit, and migrate amid the faults.")
@click.option("--keep", is_flag=True, help="Keep the logs of a run that passed.")
def main(only: tuple[str, ...], faults: int | None, keep: bool, **values: Any) -> None:
    """Deliver under faults, on servers of its own, and check that every promise held."""
    possible = possible_kinds(values["broker"], values["members"])
    kinds = tuple(dict.fromkeys(only or possible))
    if impossible := set(kinds) - set(possible):
        raise click.UsageError(f"{min(impossible)} needs another --broker, or --members 3")
    for name in list(os.environ):
        if name.upper().startswith(("OUTBOX_", "CELERY_")):
            del os.environ[name]
    commit, older = values.pop("commit"), values.pop("upgrade_from")
    try:
        options = Options(
            kinds=kinds,
            faults=len(kinds) if faults is None else faults,
            build=install(commit) if commit else CHECKOUT,
            upgrade_from=install(older) if older else None,
            **values,
        )
        folder = _new_folder()
        click.echo(f"Logs and data are in {folder}", err=True)
        with interruptible():
            result = run(options, folder, lambda line: click.echo(line, err=True))
    except OutboxError as error:
        raise click.ClickException(str(error)) from None
    problems = check(result.evidence) | result.task_problems
    click.echo(f"\n{table(options, result, problems)}\n")
    found = {name: [f"{name}: {one}\n" for one in some] for name, some in problems.items() if some}
    (folder / "faults.txt").write_text("".join(f"{s}\n" for s in result.evidence.strikes))
    if found:
        (folder / "problems.txt").write_text("".join(map("".join, found.values())))
        click.echo("".join("".join(lines[:_SHOWN]) for lines in found.values()), err=True)
        raise click.ClickException(f"a promise was broken: see {folder}, and then remove it")
    click.echo("Every promise held.", err=True)
    for unwanted in folder.glob("*/mongodb") if keep else [folder]:
        shutil.rmtree(unwanted)


def _new_folder() -> Path:
    """Prefer memory to the disk: it is quicker, and outlives a killed server just as well."""
    roomy = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free > _ROOM_NEEDED
    folder = Path(tempfile.mkdtemp(prefix="outbox-chaos-", dir=_MEMORY if roomy else None))
    os.chdir(folder)  # No .env lies there.
    return folder


if __name__ == "__main__":
    main()
