"""Leases in etcd, through its HTTP gateway. etcd's own timers decide when a slot is free.

Each name has a record that is never deleted. A grant or a renewal also writes a timer: a key
under the slot that is attached to an etcd lease, and that etcd deletes when its time is up. A slot
is taken while it has a timer. The times in the record come from the server's Date header. They
inform, and measure minimum holds and candidacies, but they never end a lease.
"""

import json
import math
import os
import threading
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from outbox.errors import InvalidInput
from outbox.leader.backends.clients import (
    HTTP_DATE_RESOLUTION_MS,
    PerProcess,
    importing_extra,
    server_time,
)
from outbox.leader.backends.record import Document, Record, RecordLeases
from outbox.leader.options import checked_label
from outbox.leader.outcomes import BackendError, T
from outbox.model.durations import Duration

File = str | os.PathLike[str]

_NEEDS_SIGN_IN = ("user name is empty", "invalid auth token", "revision of auth store is old")
# The keys are words of etcd's answer.
_ADVICE = {
    "CommonName": "with authentication on, its HTTP gateway refuses a client certificate that has "
    "a common name, so use one without, and put a user and password in the URL",
    "404 page not found": "its HTTP gateway is off, so set enable-grpc-gateway: true in its "
    "configuration file",
    "": "check that it is reachable, has a quorum and admits this user",
}
_record = partial(Record, resolution_ms=HTTP_DATE_RESOLUTION_MS)


class EtcdLeases(RecordLeases):
    """Leases in etcd 3.4 or later. `url` names one member, or several with commas between them.

    A user and password go in the URL. `timeout` bounds each request. The constructor opens no
    connection.
    """

    def __init__(
        self,
        url: str,
        *,
        key_prefix: str = "outbox/leases/",
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        timeout: Duration = 5,
    ) -> None:
        super().__init__(timeout)
        self._key_prefix = quote(checked_label("key_prefix", key_prefix), safe="/:")
        if (cert_file is None) != (key_file is None):
            raise InvalidInput("a client certificate needs both cert_file and key_file")
        files = {"ca_cert": ca_file, "cert_cert": cert_file, "cert_key": key_file}
        tls = {option: os.fspath(path) for option, path in files.items() if path is not None}
        addresses = _addresses(url)
        with importing_extra("etcd", "EtcdLeases"):
            self._members = PerProcess(lambda: [_Member(a, tls, self._timeout) for a in addresses])
        self._current = 0

    def _read(self, name: str) -> Record:
        records, now = self._read_keys(self._key(name) + "/")
        return records[0] if records else _record(name, now, timed_slots=set())

    def _read_all(self, prefix: str) -> list[Record]:
        return self._read_keys(self._key(prefix))[0]

    def _write_if_unchanged(self, record: Record) -> bool:
        member, root = self._members.get()[self._current], self._key(record.name)
        key = _base64(f"{root}/record")
        steps: list[Document] = [
            {"request_put": {"key": key, "value": _base64(json.dumps(record.stored))}}
        ]
        if record.changed_slot:
            slot, milliseconds = record.changed_slot
            timers = f"{root}/slots/{slot}"
            released = record.slots[str(slot)]["released"]
            if released:
                # ':' follows the digits. etcd refuses a put inside a range that is being deleted,
                # so the timer of a minimum hold has a name outside it.
                numbered = {"key": _base64(f"{timers}/"), "range_end": _base64(f"{timers}/:")}
                steps.append({"request_delete_range": numbered})
            if milliseconds:
                ttl = math.ceil(milliseconds / 1000)
                lease_id = member.call(lambda client: client.lease(ttl).id)
                timer = f"{timers}/{'hold' if released else lease_id}"
                steps.append({"request_put": {"key": _base64(timer), "lease": lease_id}})
        unchanged = {"key": key, "target": "MOD", "mod_revision": record.version or 0}
        transaction = {"compare": [unchanged | {"result": "EQUAL"}], "success": steps}
        return bool(member.call(lambda client: client.transaction(transaction)).get("succeeded"))

    def _key(self, name: str) -> str:
        return self._key_prefix + quote(name, safe=":")

    def _read_keys(self, prefix: str) -> tuple[list[Record], int]:
        found, now = self._get_from_any_member(prefix)
        stored, timed_slots = {}, defaultdict(set)
        for value, metadata in found:
            name, _, rest = metadata["key"].decode().removeprefix(self._key_prefix).partition("/")
            if rest == "record":
                stored[name] = json.loads(value), metadata["mod_revision"]
            elif rest.startswith("slots/"):
                timed_slots[name].add(int(rest.split("/")[1]))
        records = [_record(unquote(n), now, *stored[n], timed_slots=timed_slots[n]) for n in stored]
        return records, now

    def _get_from_any_member(self, prefix: str) -> tuple[list[tuple[bytes, Document]], int]:
        members, first, errors = self._members.get(), self._current, []
        for offset in range(len(members)):
            index = (first + offset) % len(members)
            try:
                found = members[index].call(lambda client: client.get_prefix(prefix))
            except BackendError as error:
                errors.append(error)
            else:
                self._current = index
                return found, server_time(members[index].last_response.headers)
        raise BackendError("; ".join(map(str, errors))) from errors[-1]


class _Member:
    """The client for one member of the cluster. It signs in when etcd asks for that."""

    def __init__(self, address: SplitResult, tls: dict[str, str], timeout: float) -> None:
        from etcd3gw.client import Etcd3Client

        self._address = address
        self._client = Etcd3Client(
            host=address.hostname,
            port=address.port or 2379,
            protocol=address.scheme,
            api_path="/v3/",
            timeout=timeout,
            **tls,
        )
        # REQUESTS_CA_BUNDLE and HTTP_PROXY are meant for the internet, and would override `tls`.
        self._client.session.trust_env = False
        self._client.session.hooks["response"].append(self._remember_headers)
        self.last_response = threading.local()

    def call(self, request: Callable[[Any], T]) -> T:
        from etcd3gw.exceptions import Etcd3Exception

        try:
            try:
                return request(self._client)
            except Etcd3Exception as error:
                refused = any(text in (error.detail_text or "") for text in _NEEDS_SIGN_IN)
                if not (refused and self._address.username):
                    raise
            self._sign_in()
            return request(self._client)
        except Etcd3Exception as error:
            said = (error.detail_text or "").strip()
            advice = next(advice for words, advice in _ADVICE.items() if words in said)
            raise BackendError(
                f"etcd at {self._address.hostname}:{self._client.port} failed: {advice} ({said})"
            ) from error

    def _sign_in(self) -> None:
        user, password = self._address.username or "", self._address.password or ""
        answer = self._client.post(
            self._client.get_url("/auth/authenticate"),
            json={"name": unquote(user), "password": unquote(password)},
            headers={"Authorization": None},
        )
        self._client.session.headers["Authorization"] = answer["token"]

    def _remember_headers(self, response: Any, **_: object) -> None:
        self.last_response.headers = response.headers


def _addresses(url: object) -> list[SplitResult]:
    try:
        addresses = [urlsplit(part.strip()) for part in str(url).split(",")]
        if all(a.scheme in ("http", "https") and a.hostname and a.port != 0 for a in addresses):
            return addresses
    except ValueError:
        pass
    raise InvalidInput(
        "EtcdLeases needs an http:// or https:// URL, such as http://etcd:2379, or several with "
        "commas between them; percent-encode a password"
    )


def _base64(text: str) -> str:
    return b64encode(text.encode()).decode()
