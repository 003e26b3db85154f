"""How long the dashboard, the API, /metrics and `outbox status` take on a full database."""

import os
import re
import time

import requests

from outbox.local.ports import free_port, is_listening
from outbox.ops.status import overview


def _milliseconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - began) * 1000


def answer_times(database):
    """Yields the time of every page, again and again."""
    rig, port = database.rig, free_port()
    http = requests.Session()
    http.trust_env = False

    def get(path):
        response = http.get(f"http://127.0.0.1:{port}{path}", timeout=60)
        response.raise_for_status()
        return response.text

    def run_status():
        with rig.process("-m", "outbox", "status", env=database.env) as command:
            # `wait` alone looks only every 50 ms.
            os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)
            if command.wait():
                raise RuntimeError(command.log)

    with rig.process("-m", "outbox", "serve", "--port", port, env=database.env) as server:
        server.wait_until(lambda: is_listening(port), "listen")
        failed = database.db.outbox_deliveries.find_one({"status": "FAILED"})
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
                "status, its queries": _milliseconds(overview, database.store, database.settings),
                "status, the whole command": _milliseconds(run_status),
            }
