"""`python -m recovery` runs one pass, and prints its counts as JSON."""

import argparse
import json
import sys
from contextlib import closing, suppress

from pymongo.errors import PyMongoError

from outbox.celery.transport.publisher import KombuPublisher
from outbox.errors import ConfigurationError
from outbox.leader import Elected, Failed
from outbox.logs import configure, describe
from outbox.recovery.job import RecoveryJob
from outbox.settings import load_settings
from outbox.store import Store


def main() -> int:
    argparse.ArgumentParser(
        prog="python -m recovery",
        description="Run one recovery pass with the OUTBOX_ settings, and print its counts.",
        epilog="Exit codes: 0 done, or another node is at it; 1 errors; 2 bad settings.",
    ).parse_args()
    try:
        settings = load_settings()
        configure(settings.log_level, settings.log_format)
        with closing(Store.connect(settings)) as store:
            store.prepare()
            publisher = KombuPublisher(settings, store.delivery_queries.open_claims)
            election = RecoveryJob(store, publisher, settings).run(catch_up=False)
            with suppress(PyMongoError):
                store.stats.flush(store.clock.now())
    except ConfigurationError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except PyMongoError as error:
        election = Failed(error)
    if isinstance(election, Failed):
        print(f"Error: {describe(election.error)}. Check OUTBOX_MONGO_URL", file=sys.stderr)
        return 1
    if not isinstance(election, Elected):
        print(json.dumps({"elected": False}))
        return 0
    (result,) = election.value
    print(json.dumps({"elected": True, **result.counts()}))
    return 1 if result.error or result.failed else 0
