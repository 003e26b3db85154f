"""The settings that the user chose."""

import difflib
import logging
import os

from outbox.settings.files import read_env_files
from outbox.settings.table import DEFAULTS, PREFIX, Settings, variable

log = logging.getLogger(__package__)


def load_settings(**overrides: object) -> Settings:
    """The environment wins over `.env`, and `overrides` over both. An empty value is left out."""
    chosen = read_env_files() | {name.upper(): text for name, text in os.environ.items() if text}
    known = {variable(name): name for name in DEFAULTS}
    for name in sorted(chosen.keys() - known.keys()):
        if name.startswith(PREFIX) and (close := difflib.get_close_matches(name, known, 1, 0.85)):
            log.warning("%s is not a setting and is ignored: did you mean %s?", name, close[0])
    values = {known[name]: text for name, text in chosen.items() if name in known}
    return Settings(**(values | overrides))
