import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from outbox import Conflict, InvalidInput, NotFound
from outbox.store.catalog.configuration import BindingCatalog
from tests.manage.helpers import URL, everything


def test_an_event_follows_exchanges_to_an_endpoint_once(admin, drain, receiver):
    admin.exchanges.add("fan", "fanout")
    admin.endpoints.add("a", receiver.url(), keys=["order.*", "#"])
    admin.bindings.add("events", "order.#", exchange="fan")
    admin.bindings.add("fan", "", exchange="events")
    admin.bindings.add("fan", "", endpoint="a")
    admin.events.publish("order.paid")
    drain()
    assert len(receiver.requests) == 1
    assert len(everything(admin.bindings.list, limit=2)) == 5
    assert [one.key for one in admin.bindings.list(source="events", endpoint="a")] == [
        "#",
        "order.*",
    ]
    admin.exchanges.delete("fan")
    assert {one.source for one in admin.bindings.list()} == {"events"}
    assert {one.exchange for one in admin.bindings.list()} == {None}


def test_a_repeat_finishes_what_a_crashed_call_began(admin, db):
    def version():
        return db.outbox_meta.find_one({"_id": "routing:default"})["version"]

    admin.endpoints.add("a", URL, keys="k")
    admin.exchanges.add("x")
    before = version()
    admin.bindings.add("events", "k", endpoint="a")
    assert version() != before
    for repeat in (
        lambda: admin.exchanges.add("x"),
        lambda: admin.endpoints.add("a", URL, keys="k"),
        lambda: admin.bindings.remove("events", "gone", endpoint="a"),
        lambda: admin.exchanges.delete("gone"),
    ):
        before = version()
        with pytest.raises((Conflict, NotFound)):
            repeat()
        assert version() != before


def test_built_in_exchanges_keep_their_roles(admin):
    for name in ("events", "outbox.system"):
        with pytest.raises(Conflict, match="built in"):
            admin.exchanges.delete(name)
        with pytest.raises(Conflict, match="exists"):
            admin.exchanges.add(name, "direct")
    with pytest.raises(InvalidInput, match="only the outbox publishes"):
        admin.bindings.add("events", "#", exchange="outbox.system")
    with pytest.raises(InvalidInput, match="only the outbox publishes"):
        admin.events.publish("k", exchange="outbox.system")
    with pytest.raises(NotFound, match="nowhere"):
        admin.events.publish("k", exchange="nowhere")
    assert not admin.events.list().items


def test_a_chain_of_exchanges_is_limited(admin):
    names = [admin.exchanges.add(f"x{number}").name for number in range(12)]
    *allowed, (source, last) = pairwise(names)
    for one, other in allowed:
        admin.bindings.add(one, "#", exchange=other)
    with pytest.raises(InvalidInput, match="depth limit of 10"):
        admin.bindings.add(source, "#", exchange=last)
    assert len(admin.bindings.list().items) == 10


def test_a_binding_that_races_with_a_deletion_does_not_outlive_it(admin, db, monkeypatch):
    admin.exchanges.add("x")
    add = BindingCatalog.add

    def delete_first(*arguments, **options):
        admin.exchanges.delete("x")
        return add(*arguments, **options)

    monkeypatch.setattr(BindingCatalog, "add", delete_first)
    with pytest.raises(NotFound):
        admin.endpoints.add("a", URL, source="x", keys="#")
    assert db.outbox_bindings.count_documents({}) == db.outbox_endpoints.count_documents({}) == 0


def test_concurrent_binds_make_one_endpoint_for_each_link(admin):
    admin.queues.add("q")

    def bind(number):
        admin.queues.bind(
            "q", f"{URL}/{number % 2}", source="events", key=str(number), method="POST"
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(bind, range(16)))
    assert [one.name for one in admin.endpoints.list()] == ["q", "q.2"]
    assert len(admin.bindings.list().items) == 16
    admin.queues.delete("q")
    assert admin.endpoints.list().items == admin.bindings.list().items == ()


def test_of_two_edits_of_the_keys_at_once_one_wins_whole(admin, receiver):
    admin.endpoints.add("hook", receiver.url())
    start = threading.Barrier(2)

    def edit(key):
        start.wait()
        admin.endpoints.update("hook", keys=[key], description=key)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            admin.endpoints.update("hook", keys=["a", "b"])
            list(pool.map(edit, "ab"))
            keys = [one.key for one in admin.bindings.list(endpoint="hook")]
            assert keys == [admin.endpoints.get("hook").description]
