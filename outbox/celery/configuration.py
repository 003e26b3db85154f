"""The Celery settings that the deployment puts on top of ours, for every connection alike."""

import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outbox.errors import ConfigurationError

_CHECKOUT_FILE = Path(__file__).parents[2] / "celeryconfig.py"
_overrides: Mapping[str, Any] | None = None


def use(overrides: Mapping[str, Any]) -> None:
    """Take these Celery settings for the rest of this process, and read no module."""
    global _overrides
    _overrides = overrides


def celery_overrides() -> Mapping[str, Any]:
    """Read CELERY_CONFIG_MODULE, else the checkout's celeryconfig.py, but never a stray one."""
    global _overrides
    if _overrides is None:
        _overrides = {name: value for name, value in _read().items() if not name.startswith("_")}
    return _overrides


def _read() -> Mapping[str, Any]:
    if module := os.environ.get("CELERY_CONFIG_MODULE"):
        from celery.utils.imports import import_from_cwd

        try:
            return dict(vars(import_from_cwd(module)))
        except ImportError as error:
            raise ConfigurationError(
                f"CELERY_CONFIG_MODULE names {module!r}, which cannot be imported ({error}): "
                "put it on PYTHONPATH, or unset the variable"
            ) from None
    return runpy.run_path(str(_CHECKOUT_FILE)) if _CHECKOUT_FILE.is_file() else {}
