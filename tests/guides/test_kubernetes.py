import json
import os

import pytest

from outbox.local.binaries import fetch
from tests.leader.servers import KUBECTL, Etcd, KubeApiServer


@pytest.mark.compat
def test_the_overlay_is_accepted(guide, tmp_path):
    with Etcd(tmp_path) as etcd, KubeApiServer(tmp_path, etcd) as server:
        env = {
            "KUBECONFIG": str(server.kubeconfig),
            "KUBECACHEDIR": str(tmp_path / "cache"),
            "PATH": f"{fetch(KUBECTL).parent}:{os.environ['PATH']}",
        }
        page = guide("kubernetes")
        page.skip("docker build")  # There is no Docker engine.
        page.skip("rollout status")  # There is no node to run pods.
        for command in ("cp -r", "create secret", "apply -k .", "lease-role"):
            page.run(command, **env)
        page.finish()

        def get(*args):
            return json.loads(server.kubectl("-n", "outbox", "get", *args, "-o", "json").stdout)

        deployments, keys = get("deployments")["items"], get("secret", "outbox")["data"]
        assert [each["spec"]["replicas"] for each in deployments] == [2, 2, 1, 3]
        [settings] = get("configmaps")["items"]
        assert set(settings["data"]) == {"OUTBOX_ENVIRONMENT", "OUTBOX_SHUTDOWN_TIMEOUT"}
        for deployment in deployments:
            [container] = deployment["spec"]["template"]["spec"]["containers"]
            assert container["image"] == "registry.example.com/outbox:0.3.0"
            assert container["envFrom"] == [
                {"configMapRef": {"name": settings["metadata"]["name"]}}
            ]
            assert {each["name"] for each in container["env"] if "valueFrom" in each} <= set(keys)
