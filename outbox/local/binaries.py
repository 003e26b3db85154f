"""Finds a server's program on PATH, or fetches it from conda-forge into the user's cache."""

import asyncio
import fcntl
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from outbox.errors import ConfigurationError


@dataclass(frozen=True)
class Program:
    """A program, the conda-forge package that holds it, and the versions that will do."""

    name: str
    package: str
    version: str


MONGOD = Program("mongod", "mongodb", "8.0.*")
REDIS_SERVER = Program("redis-server", "redis-server", ">=7")


def locate(program: Program) -> Path:
    found = shutil.which(program.name)
    return Path(found).absolute() if found else fetch(program)


def fetch(program: Program) -> Path:
    """Return conda-forge's build of the program, which is downloaded on first use."""
    prefix = _cache_folder() / f"{program.package}-{re.sub(r'[^0-9.]', '_', program.version)}"
    path = prefix / "bin" / program.name
    complete = prefix / ".complete"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with Path(f"{prefix}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (complete.exists() and path.exists()):
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_install(program, prefix))
                complete.touch()
    except OSError as error:
        raise ConfigurationError(
            f"cannot keep {program.name} in {prefix}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you may write to"
        ) from error
    return path


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home).absolute() / "celery-mongo-outbox"


async def _install(program: Program, prefix: Path) -> None:
    try:
        from rattler import VirtualPackage, install, solve
    except ImportError:
        raise ConfigurationError(
            f"{program.name} is not on PATH: install {program.package}, or run "
            "`pip install 'celery-mongo-outbox[local]'` to have it fetched for you"
        ) from None
    print(f"Fetching {program.package} from conda-forge into {prefix} ...", file=sys.stderr)
    try:
        records = await solve(
            ["conda-forge"],
            [f"{program.package} {program.version}"],
            virtual_packages=VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        print(f"  {len(records)} packages, {megabytes:.0f} MB", file=sys.stderr)
        await install(records, prefix, show_progress=True)
    except Exception as error:  # Rattler's errors share no base class.
        raise ConfigurationError(
            f"could not fetch {program.package} from conda-forge ({error}): check the network, "
            f"or install {program.package} so that {program.name} is on PATH"
        ) from error
