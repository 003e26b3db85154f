"""What MongoDB's profiler saw while each page was served."""

from collections import Counter

from celery import Celery
from starlette.routing import compile_path

from outbox import Outbox
from outbox.model.delivery import attempt_id
from outbox.web.dashboard.routes import PAGES
from tests.dashboard.visitor import Visitor
from tests.manage.history import fill, time_of

STORED = 20_000
# For all of a page's queries together. Reading one tenant's share of a collection is far more.
MOST_EXAMINED = 6500
LARGE = ("outbox_events", "outbox_deliveries", "outbox_attempts")
ADMINISTRATORS = [
    f"/ui/{name}"
    for name in (
        "tenants",
        "tasks",
        "sources",
        "sources/default/shop",
        "endpoints/acme/main/secret",
        "audit-log",
        "tokens",
        "portal-links",
        "limits",
        "event-types",
        "discard",
    )
] + ["/ui/events?tenant=absent"]


def paths_over(db):
    mine = {"tenant": "acme"}
    failed = db.outbox_deliveries.find_one(mine | {"status": "FAILED"})
    behind = db.outbox_events.find_one(mine | {"status": "ROUTED", "orderingKey": "line"})
    line = {"line": "x:acme:line", "waitingIn": "x:acme:line"}
    db.outbox_deliveries.update_one({"event": behind["_id"]}, {"$set": line})
    period = f"since={time_of(5000):%FT%T}&until={time_of(15_000):%FT%T}"
    statuses = ("PENDING", "CLAIMED", "DONE", "FAILED")
    return [
        *("/", "/ui", "/?period=48h", "/ui/events", "/ui/deliveries", "/ui/endpoints"),
        "/ui/endpoints?health=unwell",
        *(f"/ui/search?q={text}" for text in (failed["eventId"], "common", "line", "absent")),
        *(f"/ui/events?status={status}" for status in (*statuses, "ROUTED", "UNROUTED")),
        *(f"/ui/events?{one}" for one in ("routing_key=rare", "ordering_key=line", period)),
        *(f"/ui/events/{ref}" for ref in (behind["_id"], f"{failed['event']}/payload")),
        *(f"/ui/deliveries?status={status}" for status in statuses),
        *(f"/ui/deliveries?{one}" for one in ("endpoint=acme/rare", period)),
        f"/ui/deliveries/{failed['_id']}",
        *(f"/ui/replay?status={status}" for status in ("FAILED", "UNROUTED")),
        *(f"/ui/endpoints/{end}" for end in ("new", "acme/main", "acme/rare", "acme/main/edit")),
    ]


def test_no_page_reads_more_than_a_few_entries_of_an_index(site, operator, admin, db):
    fill(admin, db, STORED)
    admin.sources.add("shop", "github", "a secret of the provider")
    db.outbox_attempts.insert_many(
        {"_id": attempt_id(row["_id"], 1), "outcome": "succeeded"}
        for row in db.outbox_deliveries.find({}, {"_id": 1})
    )
    tenant = Visitor(site).sign_in(admin.for_tenant("acme").tokens.create().token)
    with Celery(set_as_current=False) as app:
        task = f"/ui/tasks/{Outbox(db).enqueue(app.signature('charge'))}"
    paths, profiled, served = paths_over(db), set(), set()
    db.create_collection("system.profile", capped=True, size=64 * 1024 * 1024)
    db.command("profile", 2, filter={"ns": {"$in": [f"{db.name}.{name}" for name in LARGE]}})
    seen = 0
    for visitor in (operator, tenant):
        for path in paths + [*ADMINISTRATORS, task] * (visitor is operator):
            answer = visitor.http.get(site + path, timeout=60)
            assert answer.status_code == 200, path
            queries = list(db.system.profile.find({"planSummary": {"$exists": True}}).skip(seen))
            seen += len(queries)
            examined = Counter()
            for query in queries:
                if query["ns"].endswith(LARGE):
                    profiled.add(query["ns"].partition(".")[2])
                    assert "COLLSCAN" not in query["planSummary"], (path, query["command"])
                    assert not query.get("hasSortStage"), (path, query["command"])
                    cost = max(query["keysExamined"], query["docsExamined"])
                    examined[query["planSummary"]] += cost
            assert examined.total() <= MOST_EXAMINED, (path, examined)
            served |= {page for page in PAGES if compile_path(page)[0].match(path.split("?")[0])}
    db.command("profile", 0, filter="unset")
    assert profiled == set(LARGE)
    assert served == set(PAGES)
