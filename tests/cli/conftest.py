import json

import pytest
from click.testing import CliRunner

from outbox.cli import cli


class Command:
    """Runs `outbox` in this process, and checks its exit code unless `code` is None."""

    def __init__(self, env):
        self.env = env

    def __call__(self, *argv, code=0, env=None, input=None):
        result = CliRunner().invoke(
            cli, list(map(str, argv)), input, self.env | (env or {}), catch_exceptions=False
        )
        assert code in (None, result.exit_code), result.output
        return result

    def json(self, *argv, **options):
        return json.loads(self(*argv, "--json", **options).stdout)


@pytest.fixture
def outbox(outbox_env):
    return Command(outbox_env)
