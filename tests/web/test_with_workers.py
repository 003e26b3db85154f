import gzip
import re
import subprocess
from collections import Counter

import bson
from standardwebhooks import Webhook

from outbox.security import SecretBox
from tests.support.stack import ROOT
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, ok


def start(stack, workers=1):
    for _ in range(workers):
        stack.worker()
    stack.beat()
    stack.wait_until_ready()


def blocks(page, language="sh"):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run(script, api, url):
    variables = (
        f"set -e; OUTBOX={api.url}; TOKEN={ADMIN_TOKEN}; RECEIVER={url}; export no_proxy='*'"
    )
    command = ["bash", "-c", f"{variables}\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_curl_walks_in_the_docs_and_a_binary_message(api, stack, receiver):
    start(stack)
    walk, take_down = blocks("reference/webhooq.md")
    promised = re.compile(r"# (\d{3})$", re.MULTILINE)
    assert run(walk, api, receiver.url("/wq")).split() == promised.findall(walk)
    (request,) = receiver.wait_for(1, path="/wq")
    assert (request.body, request.webhook_id) == (b'{"total": 19.90}', "order-42")

    body = gzip.compress(bytes(range(256))) + bytes(range(256)) * 100
    headers = {
        "content-type": "application/x-protobuf; v=2",
        "content-encoding": "gzip",
        "x-name": "Größe 😀".encode().decode("latin-1"),
        "x-empty": "",
        "x-wq-rkey": "order.sent",
        "x-wq-msg-id": "binary",
    }
    for _ in range(2):
        ok(api.post("/exchange/shop", data=body, headers=headers), 202)
    wait_for(lambda: ok(api.get("events/binary"))["status"] == "DONE")
    _, request = receiver.requests
    assert request.body == body
    assert {name: request.headers[name] for name in headers} == headers
    assert ADMIN_TOKEN not in str(request.headers)

    function = walk.splitlines()[0]
    assert run(f"{function}\n{take_down}", api, "").split() == promised.findall(take_down)

    (example,) = blocks("reference/api.md")
    secret = re.search(r"whsec_[^\"]+", run(example, api, receiver.url("/api")))[0]
    (request,) = receiver.wait_for(1, path="/api")
    assert request.body == b'{"total": 19.90}'
    Webhook(secret).verify(request.body, dict(request.headers))


def test_the_python_example_in_the_docs(outbox_env, monkeypatch, capsys):
    for name, value in outbox_env.items():
        monkeypatch.setenv(name, value)
    (example,) = blocks("reference/management.md", "python")
    exec(example.replace("https://example.com", "http://127.0.0.1:9"), {})
    assert capsys.readouterr().out == "PENDING\n"


def test_a_binding_routes_the_very_next_event_whichever_node_leads(serve, db, stack, receiver):
    binder, publisher = serve(), serve()
    ok(binder.post("endpoints", json={"name": "a", "url": receiver.url()}), 201)
    start(stack, workers=2)

    def rounds(numbers):
        for key in map(str, numbers):
            ok(binder.post("bindings", json={"key": key, "endpoint": "a"}), 201)
            ok(publisher.post("events", json={"routingKey": key, "eventId": key}), 202)
            wait_for(lambda key=key: ok(publisher.get(f"events/{key}"))["finishedAt"])
            ok(binder.delete("bindings", params={"key": key, "endpoint": "a"}), 204)
            ok(publisher.post("events", json={"routingKey": key}), 202)
        wait_for(lambda: not db.outbox_events.find_one({"finishedAt": None}))

    rounds(range(8))
    next(worker for worker in stack.workers if "elected: holds" in worker.log).stop()
    rounds(range(8, 16))
    assert [request.webhook_id for request in receiver.requests] == list(map(str, range(16)))
    assert Counter(e["status"] for e in db.outbox_events.find()) == {"DONE": 16, "UNROUTED": 16}


def test_fan_out_to_a_thousand_endpoints_stores_the_body_once(
    api, admin, db, settings, stack, receiver
):
    stack.worker(OUTBOX_WORKER_SLOTS=50)  # the receiver needs a thread for each
    stack.beat()
    admin.exchanges.add("all", "fanout")
    admin.endpoints.add("first", receiver.url("/0"), source="all", keys="")
    # Copies of the first, since a thousand calls would each wait for the disk.
    endpoint, binding = db.outbox_endpoints.find_one(), db.outbox_bindings.find_one({}, {"_id": 0})
    box, copies = SecretBox.from_settings(settings), []
    secret = box.open(endpoint["_id"], endpoint["sealed"])
    for number in range(1, 1000):
        id_ = f"{number:024x}"
        sealed = box.seal(id_, secret | {"url": receiver.url(f"/{number}")})
        copies.append(endpoint | {"_id": id_, "name": id_, "sealed": sealed})
    db.outbox_endpoints.insert_many(copies)
    db.outbox_bindings.insert_many(binding | {"endpoint": copy["_id"]} for copy in copies)
    admin.bindings.add("all", "", endpoint="first")
    body = b"the one and only body" + b"." * 5000
    ok(api.post("/exchange/all", data=body, headers={"x-wq-rkey": "", "x-wq-msg-id": "e"}), 202)
    wait_for(lambda: ok(api.get("events/e"))["status"] == "DONE", timeout=120)
    arrived = Counter((request.path, request.body) for request in receiver.requests)
    assert arrived == {(f"/{number}", body): 1 for number in range(1000)}
    stored = (bson.encode(row) for name in db.list_collection_names() for row in db[name].find())
    assert sum(document.count(body[:21]) for document in stored) == 1
