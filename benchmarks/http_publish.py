"""Publishing through the HTTP API, by many clients that each wait for their answer."""

import asyncio
import json
import time

import aiohttp
import uvloop

from benchmarks import data
from benchmarks.measures import percentiles
from benchmarks.rig import cpu_seconds
from outbox.local.ports import LOOPBACK, free_port, is_listening

_TOKEN = "a-token-for-the-benchmark-and-nothing-else"


def measure(site, seconds, clients=50):
    """No worker runs, so the server and MongoDB share the cores only with the clients."""
    port = free_port()
    server = site.run("-m", "outbox", "serve", "--port", port, api_token=_TOKEN)
    server.wait_until(lambda: is_listening(port), "listen")
    url = f"http://{LOOPBACK}:{port}/api/v1/events"
    warm_up = uvloop.run(_publish(url, 0, 1)) + uvloop.run(_publish(url, 1, clients))
    roles = {"server": server, "MongoDB": site.rig.mongod}
    before = {role: cpu_seconds(process) for role, process in roles.items()}
    began = time.monotonic()
    times = uvloop.run(_publish(url, seconds, clients))
    figures = {"requests_per_second": len(times) / (time.monotonic() - began)} | percentiles(times)
    for role, process in roles.items():
        figures[f"cpu_us {role}"] = (cpu_seconds(process) - before[role]) / len(times) * 1e6
    accepted, stored = len(warm_up) + len(times), site.db.outbox_events.count_documents({})
    if stored != accepted:
        raise RuntimeError(f"{accepted} events were accepted, but {stored} are stored")
    return figures


async def _publish(url, seconds, clients):
    """Return how long each request took."""
    times, end = [], time.monotonic() + seconds
    headers = {"Authorization": f"Bearer {_TOKEN}", "Content-Type": "application/json"}
    [event] = data.events(1)
    body = json.dumps({"routingKey": "order.0", "payload": json.loads(event["payload"])}).encode()

    async def client(http):
        while True:
            began = time.monotonic()
            async with http.post(url, data=body) as response:
                await response.read()
            times.append(time.monotonic() - began)
            if time.monotonic() > end:
                return

    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return times
