"""`outbox demo`: a scratch stack, a story told on it, and a check of what arrived."""

import os
import secrets
import tempfile
from contextlib import ExitStack, chdir, closing, suppress
from pathlib import Path

from pymongo import timeout
from pymongo.errors import PyMongoError
from rich.console import Console

from outbox.celery.transport.connection import connect
from outbox.errors import ConfigurationError, OutboxError
from outbox.local.demo.receiver import MAX_ATTEMPTS, Receiver
from outbox.local.demo.story import Story
from outbox.local.lifetime import require_broker, supervising
from outbox.local.nodes import Nodes
from outbox.local.servers import Mongod, Redis
from outbox.manage import Admin
from outbox.settings import DEFAULTS, Settings, load_settings
from outbox.store import Store

_SHORT_INTERVALS = {
    "poll_interval": 0.3,
    "lease_time": 3,
    "max_attempts": MAX_ATTEMPTS,
    "retry_initial": 0.7,
    "retry_max": 2,
    "mongo_timeout": 10,
}


def run() -> None:
    console = Console(highlight=False, markup=False)
    with supervising() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="outbox-demo-")))
        console.print("Starting MongoDB, Redis, three nodes and Flower ...")
        settings = _scratch_settings(running, folder)
        require_broker(settings)
        running.callback(_remove_queues, settings)
        store = running.enter_context(closing(Store.connect(settings)))
        if store.schema.is_standalone():
            raise ConfigurationError(
                "the demo publishes in transactions, which a standalone MongoDB lacks: "
                "name a replica set in OUTBOX_MONGO_URL, or unset it"
            )
        running.callback(_drop_collections, store)
        store.prepare()

        receiver = running.enter_context(Receiver())
        endpoints = Admin.from_store(store, settings).endpoints
        endpoints.add("shop", receiver.url, secret=receiver.secret, keys=["order.*"])
        nodes = Nodes(folder, settings)
        running.callback(nodes.kill)
        problems = Story(console, settings, store, nodes, receiver).tell()
    if problems:
        raise OutboxError("the demo went wrong: " + "; ".join(problems))
    console.print(
        "Checked: every committed event arrived as often as it should, signed and unchanged, "
        "and the aborted one never did.",
        style="bold green",
    )
    console.print("Next: `outbox dev` keeps a stack running for your own events.")


def _scratch_settings(running: ExitStack, folder: Path) -> Settings:
    """Only the servers' URLs come from outside. Fresh names keep clear of what is on them."""
    name = f"demo_{secrets.token_hex(4)}"
    chosen = {
        "mongo_url": os.environ.get("OUTBOX_MONGO_URL")
        or running.enter_context(Mongod(folder)).url,
        "broker_url": os.environ.get("OUTBOX_BROKER_URL")
        or running.enter_context(Redis(folder)).url,
        "environment": name,
        "collection_prefix": f"{name}_",
        "secret_key": secrets.token_hex(32),
        "allow_networks": "127.0.0.1/32",
    }
    with chdir(folder):
        return load_settings(**(DEFAULTS | _SHORT_INTERVALS | chosen))


def _drop_collections(store: Store) -> None:
    db, prefix = store.collections.db, store.collections.prefix
    # A server that has gone must not hide the error that says so.
    with suppress(PyMongoError), timeout(10):
        for name in db.list_collection_names():
            if name.startswith(prefix):
                db.drop_collection(name)


def _remove_queues(settings: Settings) -> None:
    # A broker that has gone must not hide the error that says so.
    with suppress(Exception), connect(settings) as broker:
        channel = broker.channel()
        for task in ("poll", "deliver", "recover"):
            channel.queue_delete(settings.queue_name(task))
