"""Settings, read from the environment and `.env`, and checked before anything starts.

Not with Pydantic: importing it would take a third of the time of `outbox status`, and every
producer would pay for it too.
"""

from outbox.settings.files import DEV_ENV_FILE, decode_text, read_env_files
from outbox.settings.loading import load_settings
from outbox.settings.table import DEFAULTS, Settings
from outbox.settings.values import Secret

__all__ = [
    "DEFAULTS",
    "DEV_ENV_FILE",
    "Secret",
    "Settings",
    "decode_text",
    "load_settings",
    "read_env_files",
]
