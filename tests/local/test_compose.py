"""No container runs here: the file is validated, and its command lines run as local processes."""

import json
import os
import subprocess

import pytest
import requests

from outbox.local.binaries import Program, fetch, locate
from outbox.local.ports import free_port, is_listening
from tests.support.stack import READY, ROOT
from tests.support.waiting import wait_for

COMPOSE = Program("docker-compose", "docker-compose", ">=2.20")
SECRETS = {"OUTBOX_SECRET_KEY": "k" * 32, "OUTBOX_API_TOKEN": "t" * 32, "FLOWER_PASSWORD": "pw"}
USERS = ("10001", "mongodb", "redis")


@pytest.fixture(scope="module")
def config():
    program = locate(COMPOSE)
    version = subprocess.run([program, "version", "--short"], capture_output=True, text=True)
    if version.stdout.startswith("1."):
        program = fetch(COMPOSE)

    def config(env):
        argv = [program, "--env-file", os.devnull, "config", "--format", "json"]
        return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)

    return config


@pytest.fixture(scope="module")
def services(config):
    done = config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(config, missing):
    done = config(SECRETS | {missing: ""})
    assert done.returncode != 0
    assert missing in done.stderr


def test_ports_are_on_loopback_and_nothing_runs_as_root(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    image_user = (ROOT / "Dockerfile").read_text().rpartition("\nUSER ")[2].split()[0]
    for service in services.values():
        assert (image_user if "build" in service else service["user"]) in USERS


def test_the_command_lines_deliver_and_the_health_checks_tell(services, stack, db, receiver):
    api, flower = free_port(), free_port()
    here = {
        "mongodb://mongo:27017/outbox?replicaSet=rs0": stack.env["OUTBOX_MONGO_URL"],
        "redis://redis:6379/0": stack.env["OUTBOX_BROKER_URL"],
        "0.0.0.0": "127.0.0.1",
        ":8000/": f":{api}/",
        ":5555/": f":{flower}/",
        "$$": "$",
    }
    stack.env = {}

    def local(text):
        for there, replacement in here.items():
            text = text.replace(there, replacement)
        return {"8000": api, "5555": flower}.get(text, text)

    def run(name, argv):
        env = {key: local(value) for key, value in services[name]["environment"].items()}
        return stack.run(*map(local, argv), **env | {"OUTBOX_ALLOW_NETWORKS": "127.0.0.1"})

    def is_healthy(name):
        form, *argv = services[name]["healthcheck"]["test"]
        return run(name, ["sh", "-c", *argv] if form == "CMD-SHELL" else argv).wait() == 0

    assert not is_healthy("flower")
    assert not is_healthy("beat")
    started = {
        name: [run(name, service["command"]) for _ in range(_replicas(service))]
        for name, service in services.items()
        if "build" in service
    }
    assert len(started["worker"]) == 2
    for worker in started["worker"]:
        worker.wait_for_log(READY)
    wait_for(lambda: is_listening(api) and is_listening(flower))
    for name in started:
        wait_for(lambda name=name: is_healthy(name), message=f"{name} to be healthy")

    assert requests.get(f"http://127.0.0.1:{flower}").status_code == 401
    assert requests.get(f"http://127.0.0.1:{flower}", auth=("admin", "pw")).status_code == 200
    add = ["outbox", "endpoint", "add", "shop", receiver.url(), "--key", "#"]
    assert run("serve", add).wait() == 0
    db.outbox_events.insert_one({"routingKey": "order.paid", "payload": "{}"})
    assert receiver.wait_for(1)[0].body == b"{}"


def _replicas(service):
    return service.get("deploy", {}).get("replicas", 1)
