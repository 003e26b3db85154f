"""No pod runs here: a real API server takes the manifests, and their commands run as processes."""

import json
import os
import subprocess
import tomllib

import pytest
import requests
import yaml

from outbox.local.binaries import fetch
from outbox.local.ports import free_port, is_listening
from outbox.model.durations import to_seconds
from tests.leader.fixtures import kubernetes_server  # noqa: F401
from tests.leader.servers import KUBECTL
from tests.support.stack import READY, ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.compat
MANIFESTS = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def objects():
    argv = [fetch(KUBECTL), f"--kubeconfig={os.devnull}", "kustomize", MANIFESTS]
    return list(yaml.safe_load_all(subprocess.run(argv, capture_output=True, check=True).stdout))


@pytest.fixture(scope="module")
def pods(objects):
    deployments = [each for each in objects if each["kind"] == "Deployment"]
    return {each["metadata"]["name"]: each["spec"]["template"] for each in deployments}


def test_the_api_server_accepts_them_under_the_restricted_standard(kubernetes_server, pods):  # noqa: F811
    def kubectl(*args, **options):
        return kubernetes_server.kubectl("-n", "outbox", *args, **options)

    kubectl("create", "namespace", "outbox")
    kubectl("label", "namespace", "outbox", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default")
    applied = kubectl("apply", "-k", MANIFESTS, "--validate=strict", "--warnings-as-errors")
    assert applied.stdout.count(" created\n") == 10
    for name, template in pods.items():
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": template["spec"],
        }
        kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
    unrestricted = kubectl("run", "root", "--image=none", "--dry-run=server", check=False)
    assert "violates PodSecurity" in unrestricted.stderr


def test_selectors_users_and_the_grace_period_fit(objects, pods):
    [settings] = [each["data"] for each in objects if each["kind"] == "ConfigMap"]
    for template in pods.values():
        user = template["spec"]["securityContext"]["runAsUser"]
        assert f"\nUSER {user}\n" in (ROOT / "Dockerfile").read_text()
        grace = template["spec"]["terminationGracePeriodSeconds"]
        assert grace > to_seconds(settings["OUTBOX_SHUTDOWN_TIMEOUT"])
    for each in objects:
        if selector := each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            matched = [
                name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()
            ]
            assert matched == [each["metadata"]["name"]]


def test_the_image_is_this_version(pods):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    images = {each["image"] for pod in pods.values() for each in pod["spec"]["containers"]}
    assert images == {f"celery-mongo-outbox:{version}"}


def test_the_commands_deliver_and_the_probes_tell(pods, stack, db, receiver):
    secret = stack.env | {"OUTBOX_API_TOKEN": "t" * 32, "FLOWER_BASIC_AUTH": "admin:pw"}
    ports = {"8000": free_port(), "5555": free_port()}
    local = {"0.0.0.0": "127.0.0.1"} | {there: str(here) for there, here in ports.items()}
    containers = {name: pod["spec"]["containers"][0] for name, pod in pods.items()}
    stack.env = {"OUTBOX_ALLOW_NETWORKS": "127.0.0.1"}

    def run(name, argv):
        env = {
            each["name"]: local.get(each["value"], each["value"])
            if "value" in each
            else secret[each["valueFrom"]["secretKeyRef"]["key"]]
            for each in containers[name]["env"]
        }
        return stack.run(*[local.get(word, word) for word in argv], **env)

    def passes(name, probe):
        if "exec" in probe:
            return run(name, probe["exec"]["command"]).wait() == 0
        port = ports[str(containers[name]["ports"][0]["containerPort"])]
        url = f"http://127.0.0.1:{port}{probe['httpGet']['path']}"
        return is_listening(port) and requests.get(url).ok

    assert not passes("outbox-beat", containers["outbox-beat"]["readinessProbe"])
    started = {name: run(name, container["command"]) for name, container in containers.items()}
    started["outbox-worker"].wait_for_log(READY)
    for name, container in containers.items():
        for probe in [container[key] for key in container if key.endswith("Probe")]:
            wait_for(lambda name=name, probe=probe: passes(name, probe), message=f"{name}: {probe}")

    assert requests.get(f"http://127.0.0.1:{ports['5555']}").status_code == 401
    add = ["outbox", "endpoint", "add", "shop", receiver.url(), "--key", "#"]
    assert run("outbox-api", add).wait() == 0
    db.outbox_events.insert_one({"routingKey": "order.paid", "payload": "{}"})
    assert receiver.wait_for(1)[0].body == b"{}"
    assert started["outbox-worker"].stop(60) == 0
    assert not passes("outbox-worker", containers["outbox-worker"]["livenessProbe"])
