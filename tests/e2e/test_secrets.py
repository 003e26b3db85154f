"""Every secret gets a known value, and is then looked for wherever people or programs read."""

import base64
import json
from urllib.parse import quote

import bson
import pytest
import requests
from click.testing import CliRunner

from outbox import Admin, Outbox
from outbox.cli import cli
from outbox.local.ports import free_port, is_listening
from outbox.local.servers import Redis
from outbox.settings import Settings
from tests.dashboard.visitor import Visitor
from tests.support.touring import SOURCE_SECRET, path_values, read_api, read_pages
from tests.support.waiting import wait_for
from tests.web.server import Client

NAMES = [
    *("mongo", "broker", "spare_broker", "key", "old_key", "api_token"),
    *("login", "path", "query", "header", "oauth", "access_token", "legacy"),
    *("kombu", "spare_kombu", "event_header"),
]
SECRET = {name: f"S3cr3t{name.title().replace('_', '')}".ljust(36, "7") for name in NAMES}
SECRET["signing"] = base64.b64encode(b"a signing secret that nobody may see").decode()
SECRET["source"] = SOURCE_SECRET
COMMANDS = [
    *("status", "doctor", "events", "show paid", "endpoint list"),
    *(f"endpoint show {name}" for name in ("chat", "partner", "bus")),
]


@pytest.fixture
def env(stack, db, mongo_url, tmp_path):
    """The first broker of each failover list is down, so that errors about it are written too."""
    db.command("createUser", "outbox", pwd=SECRET["mongo"], roles=["dbOwner"])
    with Redis(tmp_path, args=["--requirepass", SECRET["broker"]]) as redis:
        stack.env |= {
            "OUTBOX_MONGO_URL": mongo_url.replace("://", f"://outbox:{SECRET['mongo']}@"),
            "OUTBOX_BROKER_URL": brokers(spare_broker=free_port(), broker=redis.port),
            "OUTBOX_SECRET_KEY": SECRET["key"],
            "OUTBOX_OLD_SECRET_KEYS": SECRET["old_key"],
            "OUTBOX_API_TOKEN": SECRET["api_token"],
            "OUTBOX_MAX_ATTEMPTS": "1",
            "OUTBOX_LOG_LEVEL": "DEBUG",
        }
        yield stack.env


def brokers(**ports):
    return ";".join(f"redis://:{SECRET[name]}@127.0.0.1:{port}/0" for name, port in ports.items())


def echo(request):
    if request.path == "/token":
        token = {"access_token": SECRET["access_token"], "token_type": "Bearer", "expires_in": 600}
        return 200, {"Content-Type": "application/json"}, json.dumps(token)
    return 500, {}, f"{request.target}\n{request.headers}"


def add_endpoints(admin, receiver):
    url = receiver.url(f"/services/{SECRET['path']}?token={SECRET['query']}")
    admin.endpoints.add(
        "chat",
        url.replace("://", f"://me:{SECRET['login']}@"),
        keys="order.*",
        secret=f"whsec_{SECRET['signing']}",
        headers={"X-Api-Key": SECRET["header"]},
        legacy_signature={"header": "X-Hub", "secret": SECRET["legacy"]},
    )
    oauth2 = {"token_url": receiver.url("/token"), "client_id": "me"}
    admin.endpoints.add(
        "partner",
        receiver.url("/partner"),
        keys="order.*",
        oauth2=oauth2 | {"client_secret": SECRET["oauth"]},
    )
    down = brokers(kombu=free_port(), spare_kombu=free_port())
    admin.endpoints.add_kombu("bus", down, "orders", keys="order.*")


def test_no_secret_shows_anywhere(env, stack, db, receiver):
    receiver.respond = echo
    flower = stack.flower(FLOWER_UNAUTHENTICATED_API="true")
    port = free_port()
    stack.run("outbox", "serve", "--port", port)
    stack.worker()
    stack.beat()
    settings = Settings(**{name[7:].lower(): text for name, text in env.items()})
    with Admin.connect(settings) as admin:
        add_endpoints(admin, receiver)
        headers = {"X-Shop-Token": SECRET["event_header"]}
        Outbox(db).publish("order.paid", {}, event_id="paid", headers=headers)
        wait_for(lambda: db.outbox_deliveries.count_documents({"lastError": {"$gt": ""}}) == 3)
        deliveries = admin.deliveries.list().items
        tours = [path_values(db, admin, "paid", delivery) for delivery in deliveries]
    sent = "".join(f"{request.target}{request.headers}" for request in receiver.requests)
    assert found_in(sent) >= {"path", "query", "header", "access_token", "event_header"}

    seen = {}
    for command in (*COMMANDS, *(f"{one} --json" for one in COMMANDS)):
        result = CliRunner().invoke(cli, command, env=env | {"COLUMNS": "999"})
        assert result.exit_code in (0, 1), result.output
        seen[command] = result.output

    wait_for(lambda: is_listening(port))
    api = Client(port, SECRET["api_token"])
    for values in tours:
        for template, response in read_api(api, values):
            if not template.endswith("/secret"):  # the one route that is asked for a secret
                seen[response.url] = response.text
    session = Visitor(api.url).sign_in(SECRET["api_token"]).http
    pages = ("/", "/metrics", "/healthz", *(f"/ui/deliveries/{one.id}" for one in deliveries))
    for page in read_pages(session, *(api.url + path for path in pages)):
        seen[page.url] = page.text

    def tasks():
        return requests.get(f"{flower.url}/api/tasks", {"taskname": "outbox.deliver"}).json()

    wait_for(tasks)
    workers = wait_for(lambda: requests.get(f"{flower.url}/api/workers?refresh=1").json())
    for path in (
        *("/", "/workers", "/broker", "/metrics", "/api/tasks", "/api/workers"),
        *(f"/worker/{name}" for name in workers),
        *(f"/task/{quote(task_id)}" for task_id in tasks()),
    ):
        seen[f"Flower's {path}"] = requests.get(flower.url + path).text
    seen |= {process.name: process.log for process in stack.processes}
    for name in db.list_collection_names():
        seen[name] = b"".join(map(bson.encode, db[name].find())).decode("latin-1")

    leaks = {(name, place) for place, text in seen.items() for name in found_in(text)}
    leaks.remove(("event_header", "outbox_events"))  # the document is as its producer wrote it
    assert not leaks, "\n".join(f"{name} shows in {place}" for name, place in sorted(leaks))


def found_in(text):
    login = base64.b64encode(f"me:{SECRET['login']}".encode()).decode()
    client = base64.b64encode(f"me:{SECRET['oauth']}".encode()).decode()
    forms = SECRET | {"encoded login": login, "encoded client": client}
    return {name for name, value in forms.items() if value in text}
