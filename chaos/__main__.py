"""`python -m chaos`."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from chaos.checker import check
from chaos.faults import FAULTS
from chaos.report import table
from chaos.run import Options, run
from outbox.errors import OutboxError
from outbox.local.lifetime import interruptible

_SHOWN = 5
_COUNT = click.IntRange(min=0)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=Options.seed, help="Decides the events and the faults.")
@click.option("--events", type=_COUNT, default=Options.events, help="Commit at least this many.")
@click.option("--faults", type=_COUNT, default=Options.faults, help="How many faults strike.")
@click.option("--only", type=click.Choice(list(FAULTS)), multiple=True, help="Use just these.")
@click.option("--mixed", is_flag=True, help="Let no round of faults strike one by one.")
@click.option("--rate", type=click.FloatRange(min=1), default=Options.rate, help="Events a second.")
@click.option(
    "--stale",
    type=click.IntRange(0, 10_000),
    default=Options.stale,
    help="Begin with this many claims whose messages are lost.",
)
@click.option("--members", type=click.Choice([1, 3]), default=3, help="Of the replica set.")
@click.option("--keep", is_flag=True, help="Keep the logs and data of a run that passed.")
def main(only: tuple[str, ...], keep: bool, **values: Any) -> None:
    """Deliver under faults, on servers of its own, and check that every promise held."""
    possible = [kind for kind in FAULTS if values["members"] > 1 or not kind.endswith("primary")]
    kinds = tuple(dict.fromkeys(only or possible))
    if not set(kinds) <= set(possible):
        raise click.UsageError("a fault of the primary needs --members 3")
    for name in list(os.environ):
        if name.upper().startswith(("OUTBOX_", "CELERY_")):
            del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="outbox-chaos-"))
    os.chdir(folder)  # away from any .env
    click.echo(f"Logs and data are in {folder}", err=True)
    options = Options(kinds=kinds, **values)
    try:
        with interruptible():
            result = run(options, folder, lambda line: click.echo(line, err=True))
    except OutboxError as error:
        raise click.ClickException(str(error)) from None
    problems = check(result.evidence)
    click.echo(f"\n{table(result, problems)}\n")
    for name, found in problems.items():
        for problem in found[:_SHOWN]:
            click.echo(f"{name}: {problem}", err=True)
    if any(problems.values()):
        (folder / "faults.txt").write_text("".join(f"{s}\n" for s in result.evidence.strikes))
        raise click.ClickException(f"a promise was broken: see {folder}")
    click.echo("Every promise held.", err=True)
    if not keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
