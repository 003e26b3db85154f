"""`outbox dev`: the whole stack on loopback, until it is interrupted."""

import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from outbox.local.lifetime import check_running, require_broker, supervising
from outbox.local.nodes import Nodes
from outbox.local.process import Process
from outbox.local.servers import Mongod, Redis
from outbox.local.workspace import Workspace, open_workspace
from outbox.migration import migrate
from outbox.settings import DEFAULTS, DEV_ENV_FILE, Settings, load_settings
from outbox.store import Store

LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1/128")
_GUIDE = """
The outbox is running. Ctrl-C stops it; data and logs stay in .outbox/.

  Dashboard and API  {api}  (token: OUTBOX_API_TOKEN in {token_source})
  Flower             {flower}
  MongoDB            {mongo}
  Broker             {broker}

In another terminal, in this folder, say where events go:

  outbox endpoint add shop http://127.0.0.1:9000/hook --key 'order.*'

Then publish one from Python:

  from pymongo import MongoClient
  from outbox import Outbox

  client = MongoClient({client})
  db = client[{database!r}]
  with client.start_session() as session, session.start_transaction():
      db.orders.insert_one({{"total": 1990}}, session=session)
      Outbox(db{prefix}).publish("order.paid", {{"total": 1990}}, session=session)

Or from any language, by an insert:

  db.{events}.insertOne({{routingKey: "order.paid", payload: '{{"total": 1990}}'}})

The worker's log follows.
"""


def run(*, api_port: int | None, flower_port: int | None) -> None:
    with suppress(KeyboardInterrupt), supervising() as running:
        workspace = running.enter_context(open_workspace())
        # With last run's file gone, whatever is set has been set by the user.
        DEV_ENV_FILE.unlink(missing_ok=True)
        theirs = load_settings()
        api_port = workspace.port("api", api_port)
        flower_port = workspace.port("flower", flower_port)
        print("Starting ...", flush=True)
        servers = _own_servers(workspace, theirs)
        ours = _own_settings(workspace, theirs, servers)
        workspace.share(ours)
        settings = load_settings(**ours, handler_path=theirs.handler_path or Path.cwd())

        for server in servers.values():
            running.callback(server.stop)
            server.start()
        require_broker(settings)
        with closing(Store.connect(settings)) as store:
            migrate(store, settings)

        nodes = Nodes(workspace.folder, settings)
        running.callback(nodes.kill)
        running.callback(nodes.stop, settings.shutdown_timeout + 5)
        worker = nodes.worker("worker")
        nodes.beat("beat")
        flower, api = nodes.flower(flower_port), nodes.api(api_port)
        nodes.wait_until_ready()
        print(_guide(settings, ours, api=api, flower=flower), flush=True)
        running.callback(_say_stopping)
        _follow(worker, [*servers.values(), *nodes.processes])


def _own_servers(workspace: Workspace, theirs: Settings) -> dict[str, Process]:
    def is_ours(name: str) -> bool:
        # A user who copied our URL into .env still means our server.
        url = getattr(theirs, f"{name}_url").get_secret_value()
        return f"{name}_url" not in theirs.given or url == workspace.url(name)

    return {
        name: server(workspace.folder, port=workspace.port(name))
        for name, server in (("mongo", Mongod), ("broker", Redis))
        if is_ours(name)
    }


def _own_settings(
    workspace: Workspace, theirs: Settings, servers: dict[str, Process]
) -> dict[str, Any]:
    ours = {f"{name}_url": str(workspace.url(name)) for name in servers}
    ours["allow_networks"] = ",".join([*map(str, theirs.allow_networks), *LOOPBACK_NETWORKS])
    if theirs.secret_key is None:
        ours["secret_key"] = workspace.saved.secret_key
    if theirs.api_token is None:
        ours["api_token"] = workspace.saved.api_token
    return ours


def _guide(settings: Settings, ours: dict[str, str], **urls: str) -> str:
    # The user's own URLs may hold passwords.
    mongo = ours.get("mongo_url")
    prefix = settings.collection_prefix
    is_default = prefix == DEFAULTS["collection_prefix"]
    return _GUIDE.format(
        **urls,
        mongo=mongo or "the one in OUTBOX_MONGO_URL",
        broker=ours.get("broker_url", "the one in OUTBOX_BROKER_URL"),
        token_source=DEV_ENV_FILE if "api_token" in ours else "your settings",
        client=repr(mongo) if mongo else "YOUR_MONGO_URL",
        database=settings.database_name,
        prefix="" if is_default else f", collection_prefix={prefix!r}",
        events=f"{prefix}events",
    )


def _follow(worker: Process, everything: list[Process]) -> None:
    with worker.log_path.open(errors="replace") as log:
        while True:
            sys.stdout.write(log.read())
            sys.stdout.flush()
            check_running(everything)
            time.sleep(0.2)


def _say_stopping() -> None:
    with suppress(OSError):  # The terminal may be what went away.
        print("\nStopping. Press Ctrl-C again to stop at once.", flush=True)
