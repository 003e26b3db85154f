"""docs/reference/cli.md names every command, and no command or option that does not exist."""

import re
import shlex
from pathlib import Path

import click

from outbox.cli import cli

MANUAL = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()


def commands(group=cli, path=()):
    for name, command in group.commands.items():
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def options(command):
    return {name for one in command.params for name in (*one.opts, *one.secondary_opts)}


def test_every_command_is_in_the_manual_and_has_help():
    quoted = re.findall(r"`([^`\n]+)`", MANUAL) + re.findall(r"^outbox .*", MANUAL, re.MULTILINE)
    starts = {tuple(text.removeprefix("outbox ").split()[:n]) for text in quoted for n in (1, 2)}
    for path, command in commands():
        assert command.name == path[-1]
        assert command.help, path
        assert path in starts or path[-1:] in starts, path


def test_every_option_in_the_manual_exists():
    known = {"--help"}.union(*(options(command) for _, command in commands()))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", MANUAL)) - known == set()


def test_every_example_parses():
    by_path = dict(commands())
    examples = re.findall(r"^outbox (.*)", MANUAL.replace("\\\n", " "), re.MULTILINE)
    assert len(examples) > 10
    for example in examples:
        words = shlex.split(example, comments=True)
        depth = 2 if isinstance(by_path[(words[0],)], click.Group) else 1
        by_path[tuple(words[:depth])].make_context(example, words[depth:])
