"""The app that `celery -A outbox` runs, with the settings of the environment."""

import os
import sys

from outbox.celery.application import OutboxApp
from outbox.errors import ConfigurationError
from outbox.settings import load_settings

# Flower would otherwise show everything, without a login, on every interface.
os.environ.setdefault("FLOWER_ADDRESS", "127.0.0.1")
os.environ.setdefault("FLOWER_MAX_TASKS", "20000")

try:
    app = OutboxApp(load_settings())
except ConfigurationError as error:
    print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(2) from None
