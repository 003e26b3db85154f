"""Each option through each interface, and what the plain ones do to a delivery."""

import json
import threading

import pytest

from outbox import Conflict, Forbidden, InvalidInput, NotFound
from outbox.endpoints.options import ALL_OPTIONS, camel
from tests.cli.conftest import Command
from tests.dashboard.visitor import Visitor
from tests.support.wire import local_tls
from tests.web.server import ADMIN_TOKEN, Server

URL = "http://127.0.0.1:9/"
TEXTS = {
    "max_concurrency": "7",
    "rate_limit": "2.5",
    "filter": '{"a.b": {"$in": [1, "é"]}}',
    "transform": "{{ payload | json }}\n!",
    "timeout": "30s",
    "retry_schedule": "1m, 1h",
    "description": "For billing",
    "metadata": '{"$team": "a.b"}',
    "success_statuses": "404, 409",
}


@pytest.fixture
def values(tmp_path):
    values = {
        "max_concurrency": 7,
        "rate_limit": 2.5,
        "block_on_failure": True,
        "filter": {"a.b": {"$in": [1, "é"]}},
        "transform": "{{ payload | json }}\n!",
        "timeout": "30s",
        "retry_schedule": ["1m", "1h"],
        "description": "For billing",
        "metadata": {"$team": "a.b"},
        "portal": True,
        "batch": {"size": 100, "wait": "1s", "bytes": 4096},
        "success_statuses": [404, 409],
        "oauth2": {
            "token_url": URL,
            "client_id": "shop",
            "client_secret": "hunter2",
            "params": {"resource": "urn:a"},
        },
        "tls": {"ca": local_tls(tmp_path, "a.test")[0].read_text()},
        "legacy_signature": {
            "header": "X-Sig",
            "secret": "hunter2",
            "encoding": "base64",
            "prefix": "v1 ",
        },
    }
    assert list(values) == [one.name for one in ALL_OPTIONS]
    return values


@pytest.fixture
def server(settings):
    server = Server(settings.changed(api_token=ADMIN_TOKEN))
    yield server
    server.stop()


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}" = {toml(item)}' for name, item in value.items()) + "}"
    return json.dumps(value)


def test_every_interface_sets_and_removes_every_option(admin, values, server, outbox_env, tmp_path):
    def options_of(name):
        found = admin.endpoints.get(name)
        return {one.name: getattr(found, one.name) for one in ALL_OPTIONS}

    api, command = server.client(ADMIN_TOKEN), Command(outbox_env)
    visitor = Visitor(api.url).sign_in(ADMIN_TOKEN)
    tables = {one.name: values[one.name] for one in ALL_OPTIONS if one.parts}
    parts = {(name, part): text for name, table in tables.items() for part, text in table.items()}
    parts["oauth2", "params"] = json.dumps(parts["oauth2", "params"])
    admin.endpoints.add("python", URL, **values)
    expected = options_of("python")
    assert {
        name: value for name, value in values.items() if name not in tables
    }.items() <= expected.items()

    body = values | {
        name: {camel(k): v for k, v in table.items()} for name, table in tables.items()
    }
    body = {camel(name): value for name, value in body.items()}
    created = api.post("endpoints", json=body | {"name": "api", "url": URL})
    assert created.json()["oauth2"] == body["oauth2"] | {"clientSecret": "***"}

    flags = TEXTS | {"_".join(place): text for place, text in parts.items()}
    flags["tls_ca"] = f"@{tmp_path / 'ca.pem'}"
    flags = [f"--{name.replace('_', '-')}={text}" for name, text in flags.items()]
    command("endpoint", "add", "cli", URL, "--key=#", "--block-on-failure", "--portal", *flags)
    shown = command("endpoint", "show", "cli").stdout
    assert ("1m, 1h" in shown, "CN=test CA" in shown, "hunter2" in shown) == (True, True, False)

    file = tmp_path / "outbox.toml"
    bare = f'[endpoints.toml]\nurl = "{URL}"\n'
    lines = "".join(f"{name} = {toml(value)}\n" for name, value in values.items())
    file.write_text(bare + lines.replace('"hunter2"', '{ env = "HUSH" }'))
    runs = [
        command.json("apply", file, env={"HUSH": text})["changes"][0] for text in ("a", "a", "b")
    ]
    assert [run["action"] for run in runs] == ["create", "unchanged", "update"]
    assert runs[2]["fields"] == ["oauth2", "legacy_signature"]

    typed = TEXTS | {".".join(place): text for place, text in parts.items()}
    form = visitor.open("/ui/endpoints/new")
    form.press(
        "Add the endpoint", name="form", url=URL, block_on_failure="on", portal="on", **typed
    )
    editing = visitor.open("/ui/endpoints/default/form/edit")
    assert "hunter2" not in editing.response.text
    editing.press("Save")
    for name in ("api", "cli", "toml", "form"):
        assert options_of(name) == expected, name

    removable = [one.name for one in ALL_OPTIONS if one.default is None]
    admin.endpoints.update("python", **dict.fromkeys(removable))
    api.patch("endpoints/api", json=dict.fromkeys(map(camel, removable)))
    command("endpoint", "update", "cli", *(f"--no-{name.replace('_', '-')}" for name in removable))
    file.write_text(bare)
    command("apply", file)
    visitor.open("/ui/endpoints/default/form/edit").press("Save", **dict.fromkeys(typed, ""))
    for name in ("python", "api", "cli", "toml", "form"):
        assert {options_of(name)[option] for option in removable} == {None}, name


def test_backfill_preview_and_keys_from_the_api_and_the_cli(admin, server, outbox_env):
    api, command = server.client(ADMIN_TOKEN), Command(outbox_env)
    admin.endpoints.add("a", URL, keys=["a", "b"], filter={"n": 1})
    admin.bindings.add("outbox.system", "#", endpoint="a")
    assert api.patch("endpoints/a", json={"keys": ["b", "c"], "revision": 1}).status_code == 200
    assert [one.key for one in admin.bindings.list()] == ["b", "c", "#"]
    assert api.patch("endpoints/a", json={"keys": [], "revision": 1}).status_code == 409
    assert api.delete("endpoints/a?revision=1").status_code == 409
    command("endpoint", "update", "a", "--key", "d")
    assert [one.key for one in admin.bindings.list()] == ["d", "#"]
    started = api.post("endpoints/a/backfill", json={"since": "2020-01-01T00:00:00Z"})
    assert (started.status_code, started.json()["running"]) == (202, True)
    assert command.json("endpoint", "backfill", "a", "--since", "1h")["since"].startswith("2020")
    shown = api.post("endpoints/a/preview", json={"payload": {"n": 2}}).json()
    assert (shown["matches"], json.loads(shown["body"])) == (False, {"n": 2})
    said = command(
        "endpoint", "preview", "a", '--payload={"n": 1}', "--transform=n={{ payload.n }}"
    )
    assert said.stdout.splitlines()[-1] == "n=1"


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("timeout", 301, "0.1 to 300"),
        ("timeout", "soon", "not a duration"),
        ("retry_schedule", "1m", "a list"),
        ("retry_schedule", ["31d"], "30 days"),
        ("success_statuses", [99], "200 to 599"),
        ("description", "a\0", "control character"),
        ("metadata", {"a": "x" * 5000}, "4,096"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_value_is_refused_with_its_limit(option, value, said):
    with pytest.raises(InvalidInput, match=said) as caught:
        next(one for one in ALL_OPTIONS if one.name == option).checked(value)
    assert caught.value.field == option


def test_the_filter_timeout_schedule_and_statuses_decide_deliveries(
    admin, add_endpoint, drain, receiver
):
    release = threading.Event()
    statuses = {"/scheduled": 500, "/taken": 409, "/refusing": 400}
    receiver.respond = lambda r: (
        release.wait(60) and 200 if r.path == "/slow" else statuses.get(r.path, 200)
    )
    add_endpoint("filtered", filter={"n": {"$gt": 1}})
    add_endpoint("slow", timeout="100ms", retry_schedule=[])
    add_endpoint("scheduled", retry_schedule=[0, "1ms"])
    add_endpoint("taken", success_statuses=[409])
    add_endpoint("refusing", retry_schedule=[0] * 5)
    admin.events.publish("k", {"n": 1})
    try:
        drain(finish=True)
    finally:
        release.set()
    ended = {one.endpoint: (one.status, one.failures) for one in admin.deliveries.list()}
    assert ended == {
        "slow": ("FAILED", 1),
        "scheduled": ("FAILED", 3),
        "taken": ("DONE", 0),
        "refusing": ("FAILED", 6),
    }
    assert [one.last_error for one in admin.deliveries.list(endpoint="slow")] == [
        "timed out after 0.1s"
    ]
    assert [one.name for one in admin.endpoints.list(health="refusing")] == ["refusing"]
    assert [one.name for one in admin.endpoints.list(health="unwell", search="S")] == [
        "refusing",
        "scheduled",
        "slow",
    ]
    admin.endpoints.update("filtered", filter={"n": 1})
    admin.events.publish("k", {"n": 1}, event_id="second")
    admin.endpoints.send_test("filtered")
    drain()
    assert sum(request.path == "/filtered" for request in receiver.requests) == 2


def test_an_endpoint_for_every_tenant_is_the_administrators_alone(admin, server, drain, receiver):
    new = {"name": "audit", "url": receiver.url(), "keys": ["#"]}
    acme = admin.for_tenant("acme")
    assert (
        server.client(acme.tokens.create().token).post("endpoints?tenant=*", json=new).status_code
        == 403
    )
    assert server.client(ADMIN_TOKEN).post("endpoints?tenant=*", json=new).json()["tenant"] == "*"
    for tenant in (admin, acme):
        tenant.events.publish("k", event_id="e")
    drain()
    assert sorted(request.webhook_id for request in receiver.requests) == ["acme:e", "e"]
    assert acme.restricted().endpoints.list().items == ()
    with pytest.raises(NotFound):
        acme.restricted().endpoints.secret("audit")


def test_a_tenants_token_keeps_within_its_highest_cap(admin):
    admin.tenants.set_limits("default", max_concurrency=5)
    endpoints = admin.restricted().endpoints
    assert endpoints.add("a", URL).max_concurrency == 5
    with pytest.raises(Forbidden, match="at most 5"):
        endpoints.add("b", URL, max_concurrency=6)
    with pytest.raises(Forbidden, match="at most 5"):
        endpoints.update("a", max_concurrency=6)
    admin.endpoints.update("a", max_concurrency=9)
    assert endpoints.update("a", max_concurrency=9, description="kept").max_concurrency == 9


def test_changes_and_readings_of_a_secret_are_audited_without_values(admin, receiver, drain):
    endpoints = admin.endpoints
    admin.event_types.put("order.paid", example={"id": 1})
    endpoints.add("a", receiver.url())
    endpoints.update("a", headers={"X-Token": "hunter2"}, description="hunter2")
    endpoints.send_test("a", "order.paid")
    drain()
    assert [(r.json(), r.headers["outbox-example-of"]) for r in receiver.requests] == [
        ({"id": 1}, "order.paid")
    ]
    with pytest.raises(Conflict, match="changed since"):
        endpoints.delete("a", revision=1)
    for name in ("pause", "resume", "secret", "rotate_secret", "backfill", "delete"):
        getattr(endpoints, name)("a")
    entries = [one for one in admin.audit_log.list() if one.subject == "a"]
    actions = "created updated tested paused resumed secret_read secret_rotated backfilled deleted"
    assert sorted(one.action for one in entries) == sorted(f"endpoint.{a}" for a in actions.split())
    assert "hunter2" not in repr(entries)
