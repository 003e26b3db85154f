"""Settings, read from the environment and `.env`, and checked before anything starts."""

from outbox.settings.loading import DEV_ENV_FILE, load_settings, read_env_files
from outbox.settings.model import DEFAULTS, Settings

__all__ = ["DEFAULTS", "DEV_ENV_FILE", "Settings", "load_settings", "read_env_files"]
