"""Leases in Redis: one hash for each name, changed only by scripts, on the server's clock.

A write is conditional only on the slot that it changes, so a renewal never loses a race against
another slot. Candidates are changed inside the server, since hundreds may register at once.
"""

import json
import re
from typing import TYPE_CHECKING, Any

from outbox.errors import InvalidInput
from outbox.leader.backend import MAX_CANDIDATES, Candidate
from outbox.leader.backends.record import Record, RecordLeases, to_milliseconds
from outbox.leader.options import checked_label
from outbox.model.durations import Duration

if TYPE_CHECKING:
    from redis import Redis

# Each script takes one key and one JSON argument, and answers in JSON.
_PRELUDE = """
local key, given = KEYS[1], cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
"""

_READ = """
local flat, fields = redis.call('HGETALL', key), {}
for at = 1, #flat, 2 do fields[flat[at]] = flat[at + 1] end
return cjson.encode({now, fields})
"""

_WRITE_IF_UNCHANGED = """
for field, text in pairs(given.old) do
  if (redis.call('HGET', key, field) or '') ~= text then return 'false' end
end
for field, text in pairs(given.new) do redis.call('HSET', key, field, text) end
return 'true'
"""

_CHANGE_CANDIDATES = """
local live, entry = {}, nil
for _, each in ipairs(cjson.decode(redis.call('HGET', key, 'candidates') or '[]')) do
  if each.expiresAt > now and each.node ~= given.leaving then
    table.insert(live, each)
    if each.node == given.node then entry = each end
  end
end
if given.node and not entry and #live < given.limit then
  entry = {node = given.node, registeredAt = now, idleSince = now, successes = 0, failures = 0}
  table.insert(live, entry)
end
if entry then
  entry.expiresAt = now + given.duration
  if given.figure then entry[given.figure], entry.idleSince = entry[given.figure] + 1, now end
end
if #live > 0 then redis.call('HSET', key, 'candidates', cjson.encode(live))
else redis.call('HDEL', key, 'candidates') end
"""


class RedisLeases(RecordLeases):
    """Leases that last as long as Redis keeps its data: a failover or a wipe can lose them.

    Give a URL, and `timeout` bounds each exchange with the server. A client keeps its own
    timeouts. The constructor opens no connection.
    """

    def __init__(
        self, redis: "str | Redis", *, key_prefix: str = "outbox:lease:", timeout: Duration = 5
    ) -> None:
        super().__init__(timeout)
        self._client = _client(redis, self._timeout)
        self._key_prefix = checked_label("key_prefix", key_prefix)
        self._scripts = {
            body: self._client.register_script(_PRELUDE + body)
            for body in (_READ, _WRITE_IF_UNCHANGED, _CHANGE_CANDIDATES + _READ)
        }

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        figure = succeeded is not None and ("successes" if succeeded else "failures")
        entry = {"node": node, "figure": figure, "duration": to_milliseconds(candidate_time)}
        answer = self._run(_CHANGE_CANDIDATES + _READ, name, **entry, limit=MAX_CANDIDATES)
        return _record(name, *answer).candidates()

    def withdraw(self, name: str, *, node: str) -> None:
        self._run(_CHANGE_CANDIDATES + _READ, name, leaving=node)

    def _read(self, name: str) -> Record:
        return _record(name, *self._run(_READ, name))

    def _read_all(self, prefix: str) -> list[Record]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._key_prefix + prefix) + "*"
        found = self._client.scan_iter(match=pattern, count=1000, _type="hash")
        keys = {key.decode() if isinstance(key, bytes) else key for key in found}
        return [self._read(key.removeprefix(self._key_prefix)) for key in keys]

    def _write_if_unchanged(self, record: Record) -> bool:
        assert record.changed_slot, "candidates are changed inside the server"
        slot, seen = record.changed_slot[0], record.version
        new = {f"slot:{slot}": json.dumps(record.without_free_at(slot))}
        if (number := str(record.stored["fencingNumber"])) != seen.get("fencingNumber"):
            new["fencingNumber"] = number  # This is a new grant.
        old = {field: seen.get(field, "") for field in new}
        return bool(self._run(_WRITE_IF_UNCHANGED, record.name, old=old, new=new))

    def _run(self, script: str, name: str, /, **given: object) -> Any:
        keys, arguments = [self._key_prefix + name], [json.dumps(given)]
        return json.loads(self._scripts[script](keys=keys, args=arguments))


def _record(name: str, now: int, fields: dict[str, str]) -> Record:
    stored = {field: json.loads(text) for field, text in fields.items()}
    slots = {
        field.partition(":")[2]: stored.pop(field) for field in fields if field.startswith("slot:")
    }
    return Record(name=name, now=now, stored=stored | {"slots": slots}, version=fields)


def _client(given: "str | Redis", timeout: float) -> "Redis":
    from redis import Redis
    from redis.backoff import NoBackoff
    from redis.exceptions import ConnectionError as Disconnected
    from redis.retry import Retry

    if isinstance(given, Redis):
        return given
    if not isinstance(given, str) or not given.startswith(("redis://", "rediss://", "unix://")):
        raise InvalidInput(
            "RedisLeases needs a redis://, rediss:// or unix:// URL, or a blocking redis.Redis"
        )
    return Redis.from_url(
        given,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 1, supported_errors=(Disconnected,)),
    )
