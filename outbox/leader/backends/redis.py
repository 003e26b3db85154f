"""Leases in Redis: one hash for each name, changed only by scripts, on the server's clock."""

import json
import math
import re
from typing import TYPE_CHECKING, Any

from outbox.errors import InvalidInput
from outbox.leader.backend import MAX_CANDIDATES, Candidate, Grant, Holder
from outbox.leader.backends.stored import read_candidates, read_holder, read_time
from outbox.leader.options import Duration, checked_label, positive_seconds

if TYPE_CHECKING:
    from redis import Redis

# Each script takes one key and one JSON argument, and answers in JSON.
_PRELUDE = """
local key, given = KEYS[1], cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function read(field)
  local stored = redis.call('HGET', key, field)
  return stored and cjson.decode(stored)
end
local function write(field, value) redis.call('HSET', key, field, cjson.encode(value)) end
local function prolong(slot, held)
  held.renewedAt, held.expiresAt = now, math.max(held.expiresAt, now + given.duration)
  write('slot:' .. slot, held)
  return held
end
local function own()
  local held = read('slot:' .. given.slot)
  return held and held.owner == given.owner and held.fencingNumber == given.fencingNumber and held
end
"""
_ACQUIRE = """
local chosen, previous
for slot = 0, given.slots - 1 do
  local held = read('slot:' .. slot)
  if not held or held.expiresAt <= now then
    if not chosen then chosen, previous = slot, held end
  elseif held.owner == given.owner and not held.released then
    return cjson.encode({slot, prolong(slot, held), false})
  end
end
if not chosen then return 'null' end
local taken = {
  owner = given.owner, node = given.node,
  fencingNumber = redis.call('HINCRBY', key, 'fencingNumber', 1),
  acquiredAt = now, renewedAt = now, expiresAt = now + given.duration, released = false,
}
write('slot:' .. chosen, taken)
return cjson.encode({chosen, taken, previous})
"""
_RENEW = """
local held = own()
if not held or held.released or held.expiresAt <= now then return 'false' end
prolong(given.slot, held)
return 'true'
"""
_RELEASE = """
local held = own()
if not held then return 'false' end
held.released, held.expiresAt = true, math.max(now, held.acquiredAt + given.duration)
write('slot:' .. given.slot, held)
return 'true'
"""
_READ = "return cjson.encode({now, redis.call('HGETALL', key)})"
_CANDIDATES = """
local live, entry = {}, nil
for _, each in ipairs(read('candidates') or {}) do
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
if given.node or given.leaving then
  if #live > 0 then write('candidates', live) else redis.call('HDEL', key, 'candidates') end
end
return cjson.encode({now, live})
"""


class RedisLeases:
    """Leases that last as long as Redis keeps its data: a failover or a wipe can lose them.

    Give a URL, and `timeout` bounds each exchange with the server. A client keeps its own
    timeouts. The constructor opens no connection.
    """

    def __init__(
        self, redis: "str | Redis", *, key_prefix: str = "outbox:lease:", timeout: Duration = 5
    ) -> None:
        self._client = _client(redis, positive_seconds("timeout", timeout))
        self._key_prefix = checked_label("key_prefix", key_prefix)
        self._scripts = {
            body: self._client.register_script(_PRELUDE + body)
            for body in (_ACQUIRE, _RENEW, _RELEASE, _READ, _CANDIDATES)
        }

    def acquire(
        self, name: str, *, slots: int, owner: str, node: str, lease_time: float
    ) -> Grant | None:
        answer = self._run(_ACQUIRE, name, lease_time, slots=slots, owner=owner, node=node)
        if answer is None:
            return None
        slot, taken, previous = answer
        return Grant(
            holder=read_holder(name, slot, taken),
            previous=read_holder(name, slot, previous) if previous else None,
        )

    def renew(self, holder: Holder, *, lease_time: float) -> bool:
        return self._change(_RENEW, holder, lease_time)

    def release(self, holder: Holder, *, min_hold: float) -> bool:
        return self._change(_RELEASE, holder, min_hold)

    def snapshot(self, prefix: str = "") -> list[Holder]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._key_prefix + prefix) + "*"
        keys = set(self._client.scan_iter(match=pattern, count=1000, _type="hash"))
        holders: list[Holder] = []
        for key in (key.decode() if isinstance(key, bytes) else key for key in keys):
            name = key.removeprefix(self._key_prefix)
            now, flat = self._run(_READ, name)
            stored = [
                read_holder(name, field.removeprefix("slot:"), json.loads(value))
                for field, value in zip(list(flat)[::2], list(flat)[1::2], strict=True)
                if field.startswith("slot:")
            ]
            holders += (holder for holder in stored if holder.expires_at > read_time(now))
        return sorted(holders, key=lambda holder: (holder.name, holder.slot))

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        figure = succeeded is not None and ("successes" if succeeded else "failures")
        now, live = self._run(
            _CANDIDATES, name, candidate_time, node=node, figure=figure, limit=MAX_CANDIDATES
        )
        return read_candidates(live, read_time(now))

    def withdraw(self, name: str, *, node: str) -> None:
        self._run(_CANDIDATES, name, leaving=node)

    def candidates(self, name: str) -> list[Candidate]:
        now, live = self._run(_CANDIDATES, name)
        return read_candidates(live, read_time(now))

    def _change(self, script: str, holder: Holder, seconds: float) -> bool:
        match = {"slot": holder.slot, "owner": holder.owner, "fencingNumber": holder.fencing_number}
        return bool(self._run(script, holder.name, seconds, **match))

    def _run(self, script: str, name: str, seconds: float = 0, /, **given: object) -> Any:
        argument = json.dumps({"duration": math.ceil(seconds * 1000), **given})
        return json.loads(self._scripts[script](keys=[self._key_prefix + name], args=[argument]))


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
