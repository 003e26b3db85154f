"""Asks a server for everything that it shows: each listing with each filter, and every page."""

import re
from itertools import combinations
from urllib.parse import parse_qsl, quote, urldefrag, urljoin, urlsplit

from bs4 import BeautifulSoup
from celery import Celery

from outbox import Outbox

SOURCE_SECRET = "whsec_" + "S3cr3tSource".ljust(32, "7")

_IDS = re.compile(r"[0-9a-f]{24,}|(?<=/events/)[^/]+")


def path_values(db, admin, event_id, delivery):
    """What `read_api` needs to fill in every path. It adds an event type, a source and a task."""
    admin.event_types.put("order.paid", "An order was paid.")
    if not admin.sources.list().items:
        admin.sources.add("stripe", "stripe", SOURCE_SECRET)
    with Celery(broker="memory://", set_as_current=False) as app:
        task_id = Outbox(db).enqueue(app.signature("shop.invoice"))
    return {
        "sources/{name}": "stripe",
        "tasks/{id}": task_id,
        "deliveries/{id}": delivery.id,
        "endpoints/{name}": delivery.endpoint,
        "event-documents/{ref}": admin.events.get(event_id).ref,
        "event-types/{routingKey}": "order.paid",
        "events/{eventId}": event_id,
        "exchanges/{name}": "events",
        "tenants/{name}": "default",
    }


def read_api(client, values):
    """Yield the answers of every GET operation, for no filter, each filter and each pair.

    `values` maps a parameter's name, or `SEGMENT/{name}` for one in a path, to the values to try.
    """
    document = client.get("openapi.json").json()
    for template, operations in document["paths"].items():
        if "get" not in operations:
            continue
        path = re.sub(
            r"([\w-]+)/\{\w+\}", lambda at: f"{at[1]}/{quote(values[at[0]], safe='')}", template
        )
        parameters = operations["get"].get("parameters", ())
        names = {one["name"] for one in parameters if one["in"] == "query"}
        filters = [(name, value) for name in sorted(names) for value in values.get(name, ())]
        pairs = [(a, b) for a, b in combinations(filters, 2) if a[0] != b[0]]
        for query in [(), *((one,) for one in filters), *pairs]:
            yield template, client.get(path, params=dict(query))
        cursor = "cursor" in names and client.get(path, params={"limit": 1}).json()["nextCursor"]
        if cursor:
            yield template, client.get(path, params={"limit": 1, "cursor": cursor})


def read_pages(session, *starts):
    """Yield `starts`, and one page of each shape that their links and filter forms lead to."""
    waiting, seen = list(starts), set()
    while waiting:
        url = urlsplit(waiting.pop(0))
        query = [(k, v if k in ("status", "tenant") else "") for k, v in parse_qsl(url.query)]
        shape = (_IDS.sub("", url.path), *sorted(query))
        key = url if url.geturl() in starts else shape
        if key in seen or url.netloc != urlsplit(starts[0]).netloc:
            continue
        seen |= {key, shape}
        response = session.get(url.geturl(), timeout=60)
        yield response
        if response.headers.get("content-type", "").startswith("text/html"):
            waiting += (urldefrag(urljoin(response.url, to)).url for to in _links(response.text))


def _links(html):
    page = BeautifulSoup(html, "html.parser")
    yield from (link["href"] for link in page.select("a[href]"))
    for form in page.select("form:not([method=post])"):
        for choice in form.select("select[name] option[value]"):
            name = choice.find_parent("select")["name"]
            yield f"{form.get('action', '')}?{name}={quote(choice['value'])}"
