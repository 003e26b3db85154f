"""`python -m recovery` runs one pass, and prints its counts as JSON."""

import sys

from outbox.celery.recover_once import main

sys.exit(main())
