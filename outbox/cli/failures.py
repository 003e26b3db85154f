"""Turns each error into one line and an exit code. docs/reference/cli.md lists the codes."""

from typing import Any

import click

from outbox.cli.output import note
from outbox.errors import ConfigurationError, InvalidInput, NotFound, OutboxError

FAILED = 1
BAD_INPUT = 2
NO_DATABASE = 3
NOT_FOUND = 4
INTERRUPTED = 130

_NO_SUCH_INDEX = "hint provided does not correspond to an existing index"


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as error:
            _leave(ctx, "interrupted", INTERRUPTED, error)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            _leave(ctx, *_explain(error), error)


def _leave(ctx: click.Context, message: str, code: int, error: BaseException) -> None:
    note(". ".join([f"Error: {message}", *getattr(error, "__notes__", ())]))
    ctx.exit(code)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, ConfigurationError | InvalidInput):
        return str(error), BAD_INPUT
    if isinstance(error, OutboxError):
        return str(error), NOT_FOUND if isinstance(error, NotFound) else FAILED

    from pymongo.errors import PyMongoError

    from outbox.logs import describe

    if not isinstance(error, PyMongoError):
        raise error
    if _NO_SUCH_INDEX in str(error):
        return "the database lacks an index: run `outbox init`", BAD_INPUT
    cause = describe(error).partition(" (configured timeouts")[0]
    return (
        f"cannot use MongoDB ({cause}): check OUTBOX_MONGO_URL, or run `outbox doctor`",
        NO_DATABASE,
    )
