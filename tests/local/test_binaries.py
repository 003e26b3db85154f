import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import rattler

from outbox.errors import ConfigurationError
from outbox.local.binaries import MONGOD, locate


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_program_on_path_is_used(tmp_path):
    (tmp_path / "mongod").touch(0o755)
    assert locate(MONGOD) == tmp_path / "mongod"


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(ConfigurationError, match=r"install mongodb, or .*outbox\[local\]"):
        locate(MONGOD)


def test_a_broken_download_is_redone_once_however_many_ask(monkeypatch):
    installs = []

    async def solve(*_, **__):
        return []

    async def install(records, prefix, **_):
        installs.append(prefix)
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin/mongod").touch()
        if len(installs) == 1:
            raise RuntimeError("connection reset")

    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    with pytest.raises(ConfigurationError, match=r"connection reset.*check the network"):
        locate(MONGOD)
    with ThreadPoolExecutor(4) as pool:
        (found,) = set(pool.map(locate, [MONGOD] * 4))
    assert found.exists()
    assert len(installs) == 2
