"""Leases in Kubernetes: one coordination.k8s.io Lease object for each name.

Kubernetes neither stamps nor expires a Lease. Its own controllers time a holder from the moment
they first see it, but then a short-lived process could never replace a dead holder. So the time
here is the Date header of the API server's answer, and no node's clock plays a part. That header
counts whole seconds, so a slot stays taken for one second after its lease has expired.

An annotation holds the record. The object's `spec` repeats the first holder for `kubectl get`.
"""

import hashlib
import json
import math
import os
import re
from typing import Any

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader.backends.clients import (
    HTTP_DATE_RESOLUTION_MS,
    PerProcess,
    importing_extra,
    server_time,
)
from outbox.leader.backends.record import Document, Record, RecordLeases
from outbox.leader.outcomes import BackendError
from outbox.model.durations import Duration

_GROUP = "coordination.k8s.io"
_MANAGED_BY = ("app.kubernetes.io/managed-by", "celery-mongo-outbox")
_NAME = "celery-mongo-outbox/name"
_RECORD = "celery-mongo-outbox/record"
_MICRO_TIME = "%Y-%m-%dT%H:%M:%S.%fZ"
_MAX_INT32 = 2**31 - 1


class KubernetesLeases(RecordLeases):
    """Leases in one namespace. The account needs get, list, create and update on `leases`.

    It uses `kubeconfig`, or else $KUBECONFIG, or else the pod's service account, or else
    ~/.kube/config. `timeout` bounds each request. The constructor opens no connection.
    """

    def __init__(
        self,
        namespace: str,
        *,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        timeout: Duration = 5,
    ) -> None:
        super().__init__(timeout)
        if not isinstance(namespace, str) or not re.fullmatch(
            r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace
        ):
            raise InvalidInput(
                f"namespace is {namespace!r}: give up to 63 lower-case letters, digits and dashes"
            )
        with importing_extra("kubernetes", "KubernetesLeases"):
            from kubernetes.client import ApiClient, CustomObjectsApi

        self._namespace = namespace
        configuration = _configuration(kubeconfig, context)
        # This API passes objects as dictionaries, so fields that we do not know survive an update.
        self._api = PerProcess(lambda: CustomObjectsApi(ApiClient(configuration)))

    def _read(self, name: str) -> Record:
        lease, now = self._request("get", _object_name(name), tolerated=404)
        return _record(name, lease, now)

    def _read_all(self, prefix: str) -> list[Record]:
        listing, now = self._request("list", label_selector="=".join(_MANAGED_BY))
        named = ((_annotations(lease).get(_NAME), lease) for lease in listing["items"])
        return [_record(name, lease, now) for name, lease in named if name]

    def _write_if_unchanged(self, record: Record) -> bool:
        object_name = _object_name(record.name)
        metadata = record.version or {"name": object_name, "labels": dict([_MANAGED_BY])}
        annotations = {_NAME: record.name, _RECORD: json.dumps(record.stored)}
        lease = {
            "apiVersion": f"{_GROUP}/v1",
            "kind": "Lease",
            "metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations},
            "spec": _spec(record),
        }
        # The metadata carries the resourceVersion. The server answers 409 if that is out of date.
        request = ("replace", object_name) if record.version else ("create",)
        return self._request(*request, body=lease, tolerated=409)[0] is not None

    def _request(
        self, verb: str, *object_name: str, tolerated: int | None = None, **options: object
    ) -> tuple[Any, int]:
        """Return the answer, or None for the tolerated status, and the server's time."""
        from kubernetes.client.exceptions import ApiException

        call = getattr(self._api.get(), f"{verb}_namespaced_custom_object_with_http_info")
        path = (_GROUP, "v1", self._namespace, "leases", *object_name)
        try:
            answer, _, headers = call(*path, **options, _request_timeout=(self._timeout,) * 2)
        except ApiException as error:
            if error.status and error.status == tolerated:
                return None, server_time(error.headers)
            raise BackendError(
                f"Kubernetes answered {error.status} for a Lease in {self._namespace!r}: check "
                "that the namespace exists, and that a Role allows get, list, create and update "
                f"on leases ({str(error.body or error.reason).strip()[:500]})"
            ) from error
        return answer, server_time(headers)


def _configuration(kubeconfig: str | os.PathLike[str] | None, context: str | None) -> Any:
    from kubernetes import client, config

    configuration = client.Configuration()
    path = os.environ.get("KUBECONFIG") or None if kubeconfig is None else os.fspath(kubeconfig)
    in_pod = path is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ
    path = "~/.kube/config" if path is None else path
    try:
        if in_pod:
            config.load_incluster_config(configuration)
        else:
            config.load_kube_config(path, context, configuration, persist_config=False)
    except Exception as error:  # The loader lets the errors of YAML and of files through.
        source = "the pod's service account" if in_pod else f"the kubeconfig {path!r}"
        # A YAML error quotes the line, which may hold a token.
        cause = error if isinstance(error, config.ConfigException) else type(error).__name__
        raise ConfigurationError(
            f"KubernetesLeases cannot use {source} ({cause}): pass a valid kubeconfig, "
            "or run in a pod that mounts its service account's token"
        ) from None
    configuration.retries = 0  # The election retries, and knows how long it may take.
    return configuration


def _object_name(name: str) -> str:
    """Make a valid object name. The hash keeps apart the names that look alike in it."""
    words = re.findall(r"[a-z0-9]+", name[:40].lower())
    return "-".join(["outbox", *words, hashlib.sha256(name.encode()).hexdigest()[:16]])


def _annotations(lease: Document) -> dict[str, str]:
    return lease["metadata"].get("annotations") or {}


def _record(name: str, lease: Document | None, now: int) -> Record:
    return Record(
        name=name,
        now=now,
        stored=json.loads(_annotations(lease).get(_RECORD, "{}")) if lease else {},
        version=lease["metadata"] if lease else None,
        resolution_ms=HTTP_DATE_RESOLUTION_MS,
    )


def _spec(record: Record) -> Document:
    holder = next((each for each in record.holders() if not each.released), None)
    if holder is None:
        return {}
    seconds = math.ceil((holder.expires_at - holder.renewed_at).total_seconds())
    return {
        "holderIdentity": holder.node,
        "leaseDurationSeconds": min(seconds, _MAX_INT32),
        "acquireTime": holder.acquired_at.strftime(_MICRO_TIME),
        "renewTime": holder.renewed_at.strftime(_MICRO_TIME),
    }
