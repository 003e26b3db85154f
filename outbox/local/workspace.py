"""The folder `.outbox`, where `outbox dev` keeps its data, ports and secrets between runs."""

import fcntl
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from outbox.errors import ConfigurationError, Conflict
from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.settings import DEV_ENV_FILE

_USUAL_PORTS = {"api": 8000, "flower": 5555}


class SavedState(BaseModel):
    secret_key: str = Field(default_factory=lambda: secrets.token_hex(32))
    api_token: str = Field(default_factory=lambda: secrets.token_hex(24))
    ports: dict[str, int] = {}


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "state.json"
        try:
            self.saved = SavedState.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            self.saved = SavedState()
        except ValidationError:
            raise ConfigurationError(
                f"{self._path} is damaged: restore it, or remove it and add the endpoints again"
            ) from None

    def port(self, name: str, wanted: int | None = None) -> int:
        """Return the wanted port, or else the last run's, or else any free one."""
        port = wanted or free_port(self.saved.ports.get(name) or _USUAL_PORTS.get(name))
        if wanted and is_listening(wanted):
            raise ConfigurationError(f"port {wanted} is in use: choose another one for {name}")
        self.saved.ports[name] = port
        _write_private(self._path, self.saved.model_dump_json(indent=2))
        return port

    def url(self, name: str) -> str | None:
        """Where our own server of this name runs, or last ran."""
        scheme, database = {"mongo": ("mongodb", "outbox"), "broker": ("redis", "0")}[name]
        port = self.saved.ports.get(name)
        return f"{scheme}://{LOOPBACK}:{port}/{database}" if port else None

    def share(self, values: Mapping[str, str]) -> None:
        """Let other commands in the user's folder find the stack."""
        lines = [f"OUTBOX_{name.upper()}={value}\n" for name, value in values.items()]
        header = "# Rewritten by `outbox dev`. The environment and .env win over this file.\n"
        _write_private(self.folder / DEV_ENV_FILE.name, header + "".join(lines))


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    folder = DEV_ENV_FILE.parent.absolute()
    with ExitStack() as held:
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
            lock = held.enter_context((folder / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                "`outbox dev` already runs in this folder: use that one, or stop it first"
            ) from None
        except OSError as error:
            raise ConfigurationError(
                f"cannot keep data in {folder} ({error.strerror}): run this in another folder"
            ) from None
        for log in folder.glob("*.log"):
            log.unlink()
        yield Workspace(folder)


def _write_private(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
