import re
import shlex
from pathlib import Path

import pytest
from pymongo.errors import AutoReconnect

from outbox import Forbidden
from outbox.manage.bindings import Bindings
from outbox.store import clock

SECRET = "whsec_" + "QUJD" * 8
ENV = {"SHOP_SECRET": SECRET, "SHOP_TOKEN": "hunter2"}
FILE = """\
[exchanges.orders]
type = "fanout"

[endpoints.shop]
url = "http://127.0.0.1:9/hook"
keys = ["order.*", "refund.*"]
secret = { env = "SHOP_SECRET" }
headers.Authorization = { env = "SHOP_TOKEN" }
rate_limit = 5

[endpoints.jobs]
kind = "celery"
broker_url = "redis://127.0.0.1:9/0"
task = "app.run"

[[bindings]]
key = "order.#"
exchange = "orders"

[[bindings]]
source = "orders"
key = ""
endpoint = "jobs"
"""


@pytest.fixture
def apply(outbox, tmp_path):
    def run(text, *options, env=ENV, code=0, encoding="utf-8"):
        (tmp_path / "outbox.toml").write_text(text, encoding, newline="")
        argv = ("apply", tmp_path / "outbox.toml", *options)
        if code:
            return outbox(*argv, env=env, code=code).stderr
        changes = outbox.json(*argv, env=env)["changes"]
        return [
            " ".join([one["action"], one["name"], *one["fields"]])
            for one in changes
            if one["action"] != "unchanged"
        ]

    return run


@pytest.fixture
def stored(store, db):
    names = ("endpoints", "exchanges", "bindings", "meta")
    return lambda: {name: list(db[f"outbox_{name}"].find()) for name in names}


def test_a_dry_run_says_what_the_real_one_does_and_a_repeat_does_nothing(
    apply, outbox, stored, monkeypatch
):
    monkeypatch.setattr(clock, "_RESYNC_AFTER_SECONDS", 0)
    before = stored()
    planned = apply(FILE, "--dry-run")
    assert stored() == before
    assert apply(FILE) == planned
    assert planned == [
        "create orders",
        "create shop",
        "create jobs",
        "create events -> shop (order.*)",
        "create events -> shop (refund.*)",
        "create events -> exchange orders (order.#)",
        "create orders -> jobs ()",
    ]
    assert outbox.json("endpoint", "secret", "shop")["secret"] == SECRET
    after = stored()
    assert apply(FILE.replace("\n", "\r\n\r\n"), encoding="utf-16") == []
    assert stored() == after


def test_it_updates_what_differs_even_where_that_is_masked(apply, outbox):
    apply(FILE)
    outbox("endpoint", "pause", "shop")
    env = {"SHOP_SECRET": "whsec_" + "REVG" * 8, "SHOP_TOKEN": "hunter3"}
    text = FILE.replace("rate_limit = 5", "").replace("redis://", "redis://:new@")
    assert apply(text, env=env) == ["update shop rate_limit headers secret", "update jobs url"]
    assert apply(text, env=env) == []
    shop = outbox.json("endpoint", "show", "shop")
    assert (shop["state"], shop["rateLimit"]) == ("paused", None)
    assert "overlapUntil" in shop["target"]
    assert "delete it first" in apply(FILE.replace("app.run", "app.walk"), code=1)


def test_only_prune_removes_bindings_and_only_to_what_is_declared(apply, outbox):
    apply(FILE)
    outbox("endpoint", "add", "other", "http://127.0.0.1:9/", "--key", "#")
    text = FILE.replace(', "refund.*"', "")
    assert apply(text) == ["undeclared events -> shop (refund.*)"]
    assert apply(text, "--prune") == ["delete events -> shop (refund.*)"]
    keys = [one["key"] for one in outbox.json("exchange", "bindings", "events")["items"]]
    assert keys == ["#", "order.#", "order.*"]


def test_a_mistake_is_named_by_its_line_and_nothing_is_applied(apply, stored):
    mistakes = [
        ('"fanout"', "fanout", "line 2, column 8"),
        (
            "url = ",
            "ulr = ",
            "line 5: endpoints.shop.ulr: this is not a field here: did you mean url",
        ),
        ("SHOP_TOKEN", "UNSET", "line 8: endpoints.shop.headers.Authorization: the environment"),
        ("rate_limit = 5", 'rate_limit = "5"', "line 9: endpoints.shop.rate_limit: input should"),
        (
            "rate_limit = 5",
            "rate_limit = -5",
            "line 9: endpoints.shop.rate_limit: the rate limit must",
        ),
        ("redis://", "nonsense://", "line 13: endpoints.jobs.broker_url: the broker URL must"),
        ('endpoint = "jobs"', 'endpoint = "job"', "line 20: bindings[2]: there is no endpoint"),
        (
            "[exchanges.orders]",
            "[[exchanges]]",
            "line 1: exchanges: write each as [exchanges.NAME]",
        ),
    ]
    before = stored()
    for right, wrong, said in mistakes:
        error = apply(FILE.replace(right, wrong, 1), code=2)
        assert said in error
        assert "hunter2" not in error
    assert stored() == before


def test_it_takes_over_a_binding_between_exchanges_that_a_token_made(apply, admin):
    admin.exchanges.add("orders", "fanout")
    admin.restricted().bindings.add("events", "order.#", exchange="orders")
    apply(FILE)
    assert not any(one.by_tenant for one in admin.bindings.list())
    assert apply(FILE) == []


def test_it_locks_an_option_that_the_customer_had_set_to_the_same_value(apply, admin):
    admin.endpoints.add("shop", "http://127.0.0.1:9/", portal=True)
    link = admin.tokens.create_portal_link(base_url="http://127.0.0.1:9/")
    portal = admin.acting_for(admin.tokens.verify(link.token), "portal")
    portal.endpoints.update("shop", rate_limit=5)
    file = '[endpoints.shop]\nurl = "http://127.0.0.1:9/"\nportal = true\nrate_limit = 5'
    assert (apply(file), apply(file)) == (["update shop rate_limit"], [])
    with pytest.raises(Forbidden):
        portal.endpoints.update("shop", rate_limit=None)


def test_an_event_type_that_is_declared_twice_is_refused(apply):
    table = '[[event_types]]\nkey = "order.paid"\n'
    assert "line 4: event_types[2].key: 'order.paid' is declared twice" in apply(table * 2, code=2)


def test_an_outage_half_way_leaves_nothing(apply, stored, monkeypatch):
    def gone(*_, **__):
        raise AutoReconnect("gone")

    before = stored()
    monkeypatch.setattr(Bindings, "add", gone)
    apply(FILE, code=3)
    assert stored() == before


def test_the_tenant_and_secrets_from_a_dot_env(apply, outbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in ENV.items()))
    text = 'tenant = "bank"\n' + FILE
    assert "is for the tenant 'bank'" in apply(text, "--tenant", "shop", env={}, code=2)
    apply(text, env={})
    assert outbox.json("endpoint", "secret", "shop", "--tenant", "bank")["secret"] == SECRET


def test_the_manuals_commands_and_files_work(apply, outbox, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
    manual = manual.replace("https://shop.example", "http://127.0.0.1:9").replace("\\\n", " ")
    blocks = re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUTBOX_PUBLIC_URL", "http://127.0.0.1:9")
    (tmp_path / "events.jsonl").write_text(dict(blocks)["json"])
    (tmp_path / "order-paid.json").write_text('{"required": ["total"]}')
    (tmp_path / "invoice.pdf").write_bytes(b"%PDF\xff")
    lines = [line for kind, text in blocks if kind == "sh" for line in text.splitlines()]
    need_a_worker = ("outbox tail", "outbox endpoint test", "outbox discard")
    for line in sorted(lines, key=lambda line: "publish" not in line):
        if not line.startswith(need_a_worker):
            outbox(*shlex.split(line)[1:])
    env = ENV | {"JOBS_BROKER_URL": "redis://127.0.0.1:9"}
    assert "create jobs" in apply(dict(blocks)["toml"], env=env)


def test_event_types_are_declared(apply):
    text = '[[event_types]]\nkey = "order.paid"\nexample = { id = 1 }\nschema.required = ["id"]\n'
    assert [apply(text), apply(text)] == [["create order.paid"], []]
    assert apply(text.replace("= 1", "= 2")) == ["update order.paid"]
    assert "line 1: event_types[1]: the example" in apply(text.replace("{ id", "{ no"), code=2)


def test_a_file_for_every_tenant_leaves_each_tenants_own_alone(apply):
    text = '[endpoints.feed]\nurl = "http://127.0.0.1:9/"\nkeys = ["a"]\nfilter.paid = 1\n'
    apply(text.replace('["a"]', '["a", "b"]'))
    assert apply(text, "--tenant", "*", "--prune") == ["create feed", "create events -> feed (a)"]
    assert apply(text.replace("= 1", "= true"), "--tenant", "*") == ["update feed filter"]


def test_credentials_that_leave_the_file_leave_the_endpoint(apply, outbox):
    queue = """
[endpoints.orders]
kind = "sqs"
queue_url = "https://sqs.eu-west-1.amazonaws.com/123456789012/orders"
"""
    apply(queue + 'access_key_id = "AKIA"\nsecret_access_key = "hunter2"\n')
    assert apply(queue) == ["update orders access_key_id secret_access_key"]
    assert "accessKeyId" not in outbox.json("endpoint", "show", "orders")["target"]
    assert apply(queue) == []
