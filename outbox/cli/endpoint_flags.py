"""The flags of an endpoint's options, derived from the options model."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args, get_origin

import click

from outbox.cli import files, flags
from outbox.cli.flags import Decorator
from outbox.endpoints.options import Duration, JsonObject, Option
from outbox.endpoints.text import from_text

_METAVARS: dict[Any, str] = {
    JsonObject: "JSON",
    dict: "JSON",
    list[int]: "N,N",
    list[Duration]: "WAIT,WAIT",
}


def flags_of(options: Iterable[Option]) -> Decorator:
    """No flag has a default of its own, so that `update` can tell what was given."""
    decorators = []
    for one in options:
        decorators.append(click.argument(one.name) if one.required else _flag(one.name, one))
        decorators += [_flag(f"{one.name}_{part.name}", part) for part in one.parts]
    return flags.together(*decorators)


def removal_flags(names: Iterable[str]) -> Decorator:
    return flags.together(
        *(
            click.option(
                _dashed(f"no_{name}"), is_flag=True, help=f"Remove the {name.replace('_', ' ')}."
            )
            for name in names
        )
    )


def gathered(values: dict[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """The values that were given, with the flags of a table's parts joined into that table."""
    values = {name: value for name, value in values.items() if value is not None}
    for one in options:
        for part in one.parts:
            if (flag := f"{one.name}_{part.name}") in values:
                values[one.name] = (values.get(one.name) or {}) | {part.name: values.pop(flag)}
    return values


def _flag(name: str, option: Option) -> Decorator:
    flag, help_ = _dashed(name), option.help
    if option.type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=help_)
    if option.type == dict[str, str]:
        return flags.headers
    if option.default:
        help_ += f" By default {option.default}."
    if get_origin(option.type) is Literal:
        choices = click.Choice(get_args(option.type), case_sensitive=False)
        return click.option(flag, type=choices, help=help_)
    if option.type in (int, float):
        return click.option(flag, type=option.type, metavar="N", help=help_)
    metavar = _METAVARS.get(option.type, "TEXT") + ("|@FILE" if _takes_a_file(option) else "")
    return click.option(flag, callback=partial(_read, option), metavar=metavar, help=help_)


def _read(option: Option, _: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is not None and text.startswith("@") and _takes_a_file(option):
        text = files.read_text(text[1:])
    return None if text is None else from_text(option, text)


def _takes_a_file(option: Option) -> bool:
    return bool(option.lines or option.parts)


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")
