"""How long the dashboard, the API, /metrics and `outbox status` take on a full database."""

import os
import re
import time

import requests

from outbox.local.ports import free_port, is_listening


def _milliseconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - began) * 1000


def answer_times(site):
    """Yield the time of every page, again and again."""
    port = free_port()
    http = requests.Session()
    http.trust_env = False

    def get(path):
        response = http.get(f"http://127.0.0.1:{port}{path}", timeout=60)
        response.raise_for_status()
        return response.text

    def run_status():
        command = site.run("-m", "outbox", "status")
        os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)  # `wait` looks only every 50 ms.
        if command.wait():
            raise RuntimeError(command.log)

    server, admin = site.run("-m", "outbox", "serve", "--port", port), site.admin("*")
    server.wait_until(lambda: is_listening(port), "listen")
    failed = site.db.outbox_deliveries.find_one({"status": "FAILED"})
    event_page = re.search(r'href="(/ui/events/\w[^"]*)"', get("/ui/events?status=FAILED"))[1]
    paths = {
        "search": f"/ui/search?q={failed['eventId']}",
        "an event": event_page,
        "a delivery": f"/ui/deliveries/{failed['_id']}",
        "an endpoint": "/ui/endpoints/default/endpoint-0",
    }
    for path in (
        "/",
        "/?period=48h",
        "/?tenant=default",
        "/ui/search?q=absent",
        "/ui/replay?status=FAILED",
        "/ui/deliveries?endpoint=default/endpoint-0",
        "/ui/events",
        "/ui/events?status=FAILED",
        "/ui/events?status=PENDING",
        "/ui/events?routing_key=order.7",
        "/ui/deliveries",
        "/ui/deliveries?status=FAILED",
        "/ui/deliveries?status=PENDING",
        "/ui/endpoints",
        "/api/v1/events",
        "/metrics",
    ):
        paths[path] = path
    while True:
        yield {name: _milliseconds(get, path) for name, path in paths.items()} | {
            "status, its queries": _milliseconds(admin.status.overview),
            "status, the whole command": _milliseconds(run_status),
        }
