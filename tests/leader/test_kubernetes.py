"""Every client here is given a kubeconfig, or a pod's files, for the test's own API server."""

import json

import pytest
import time_machine

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader import Elected, Election, KubernetesLeases, Skipped
from outbox.leader.backends.record import Record
from outbox.leader.lease import monotonic
from tests.support.waiting import wait_for


def test_a_clock_that_counts_whole_seconds_never_frees_a_slot_early():
    def record(now, stored):
        return Record(name="job", now=now, stored=stored, resolution_ms=1000)

    # The stamp 10 s may stand for 10.999 s, so a lease of 2 s may be in use until 12.999 s.
    first = record(10_000, {})
    first.acquire(1, "a", "a", 2)
    assert record(12_000, first.stored).acquire(1, "b", "b", 2) is None
    assert record(13_000, first.stored).acquire(1, "b", "b", 2).holder.fencing_number == 2


@pytest.mark.parametrize("namespace", ["", None, "Shop", "a/b", "x" * 64])
def test_a_bad_namespace_is_named(namespace, tmp_path):
    with pytest.raises(InvalidInput, match="namespace"):
        KubernetesLeases(namespace, kubeconfig=tmp_path / "none")


@pytest.mark.parametrize("content", [None, "", "users: [{token: secret", "clusters: []"])
def test_an_unusable_kubeconfig_is_named_without_its_token(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigurationError, match="cannot use the kubeconfig") as refusal:
        KubernetesLeases("default", kubeconfig=tmp_path / "config")
    assert "secret" not in str(refusal.value)


@pytest.mark.compat
def test_a_new_process_replaces_a_dead_holder_by_the_servers_clock(kubernetes_server, name):
    def election(name):
        backend = KubernetesLeases("default", kubeconfig=kubernetes_server.kubeconfig, timeout=60)
        return Election(backend, name, lease_time=600)

    with election(f"{name}-live").hold(), time_machine.travel("2027-06-01"):
        assert election(f"{name}-live").run(pytest.fail) == Skipped()
    dead, asked_at = (
        KubernetesLeases("default", kubeconfig=kubernetes_server.kubeconfig),
        monotonic(),
    )
    dead.acquire(name, slots=1, owner="a", node="a", lease_time=1.5)
    wait_for(lambda: election(name).run(int) == Elected(0))
    assert monotonic() - asked_at >= 1.5


@pytest.mark.compat
def test_a_pod_needs_the_role_and_nothing_more(kubernetes_server, tmp_path, monkeypatch, request):
    kubectl = kubernetes_server.kubectl
    role = request.config.rootpath / "deploy/kubernetes/lease-role"
    kubectl("create", "namespace", "shop")
    kubectl("-n", "shop", "apply", "-k", role)
    token = kubectl("-n", "shop", "create", "token", "outbox-leader").stdout.strip()
    (tmp_path / "token").write_text(token)
    files = "kubernetes.config.incluster_config"
    monkeypatch.setattr(f"{files}.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(f"{files}.SERVICE_CERT_FILENAME", str(kubernetes_server.ca_file))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubernetes_server.port))

    refused = Election(KubernetesLeases("default", timeout=60), "job").run(pytest.fail)
    assert "answered 403" in str(refused.error)
    assert "a Role allows" in str(refused.error)

    backend = KubernetesLeases("shop", timeout=60)
    election = Election(backend, "prod:Nightly job", node="pod-1", lease_time=600, wait_time=30)
    with election.hold() as lease:
        kubectl("-n", "shop", "annotate", "leases", "--all", "team=billing")
        lease.extend()
        [stored] = json.loads(kubectl("-n", "shop", "get", "leases", "-o", "json").stdout)["items"]
        assert [holder.node for holder in backend.snapshot()] == ["pod-1"]
    assert stored["metadata"]["name"].startswith("outbox-prod-nightly-job-")
    assert stored["metadata"]["annotations"]["team"] == "billing"
    assert (stored["spec"]["holderIdentity"], stored["spec"]["leaseDurationSeconds"]) == (
        "pod-1",
        600,
    )


@pytest.mark.compat
def test_a_missing_namespace_is_an_error(kubernetes_server, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes_server.kubeconfig))
    result = Election(KubernetesLeases("nowhere", timeout=60), "job").run(pytest.fail)
    assert "that the namespace exists" in str(result.error)
