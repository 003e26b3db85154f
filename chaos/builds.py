"""The build under test: this checkout, or a commit that is installed into the user's cache."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from outbox.errors import ConfigurationError

ROOT = Path(__file__).parents[1]
_CLOCK = "time-machine"  # chaos.launch needs this package in every build.
# An installed package starts from cached bytecode, so a checkout must be able to as well.
_NOT_INHERITED = ("OUTBOX_", "CELERY_", "PYTHONDONTWRITEBYTECODE")


class Build(NamedTuple):
    name: str
    python: str

    def environment(self, folder: Path) -> dict[str, str]:
        """Return variables for default settings, with which the build can import these tools."""
        inherited = {n: v for n, v in os.environ.items() if not n.startswith(_NOT_INHERITED)}
        if self == CHECKOUT:
            return inherited | {"PYTHONPATH": str(ROOT)}
        # The checkout's root would bring the checkout's own `outbox` along.
        tools = folder / "tools"
        if not tools.exists():
            tools.mkdir()
            for package in ("benchmarks", "chaos"):
                (tools / package).symlink_to(ROOT / package)
        return inherited | {"PYTHONPATH": str(tools)}


CHECKOUT = Build("checkout", sys.executable)


def install(commit: str) -> Build:
    """Give the commit a virtual environment with the versions that it pinned, unless it has one."""
    revision = _run("git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    home = cache / "celery-mongo-outbox" / "builds" / revision
    source, python, complete = home / "source", home / "venv/bin/python", home / ".complete"
    source.mkdir(parents=True, exist_ok=True)
    with (home / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Installing {commit} into {home} ...", file=sys.stderr)
            _run("git", "archive", f"--output={home / 'source.tar'}", revision)
            _run("tar", "-xf", home / "source.tar", "-C", source)
            _run(sys.executable, "-m", "venv", "--clear", home / "venv")
            _run(python, "-m", "pip", "install", "-c", source / "constraints.txt", source, _CLOCK)
            complete.touch()
    return Build(revision[:7], str(python))


def _run(*argv: str | Path) -> str:
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        command = " ".join(map(str, argv))
        raise ConfigurationError(f"cannot install the commit: `{command}` said {done.stderr}")
    return done.stdout.strip()
