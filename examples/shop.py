"""A small shop: checkout publishes, a handler keeps the books, a warehouse gets webhooks.

OUTBOX_HANDLERS=examples.shop outbox dev
python examples/shop.py MONGO_URL    # in a second terminal, with the URL that `dev` printed
"""

import sys
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pymongo import MongoClient

from outbox import Admin, BadSignature, Inbox, Outbox, handler

PRICE = 1990


class SoldOut(Exception):
    pass


def checkout(db, outbox, order_id, count):
    """The order, the stock and the event are stored together, or none of them is."""

    def transaction(session):
        order = {"_id": order_id, "count": count, "cents": count * PRICE}
        db.orders.insert_one(order, session=session)
        outbox.publish("order.paid", order, session=session, event_id=f"paid-{order_id}")
        enough = {"_id": "mug", "left": {"$gte": count}}
        if not db.stock.update_one(
            enough, {"$inc": {"left": -count}}, session=session
        ).matched_count:
            raise SoldOut

    with db.client.start_session() as session:
        session.with_transaction(transaction)


@handler("ledger", keys=["order.paid"], transactional=True)
def book(event, session):
    """Runs in a worker. The sum rises exactly once for each order, whatever crashes."""
    books = session.client.get_default_database().books
    update = {"$inc": {"cents": event.json()["cents"]}}
    books.update_one({"_id": "revenue"}, update, upsert=True, session=session)


@contextmanager
def warehouse(db):
    """Another company's server, in real life. It ships once for each webhook-id."""

    def ship(message, session):
        db.shipments.insert_one({"order": message.json()["_id"]}, session=session)

    class Requests(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            try:
                inbox.receive(body, dict(self.headers), ship)
                self.send_response(204)
            except BadSignature:
                self.send_response(401)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Requests) as server, Admin.connect() as admin:
        name = f"warehouse-{server.server_port}"
        admin.endpoints.add(name, f"http://127.0.0.1:{server.server_port}/", keys=["order.*"])
        inbox = Inbox(db, "shop", keys=admin.endpoints.secret(name))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()
            admin.endpoints.delete(name)


def main(mongo_url):
    db = MongoClient(mongo_url).get_default_database()
    outbox = Outbox(db)
    db.stock.replace_one({"_id": "mug"}, {"left": 5}, upsert=True)
    with warehouse(db):
        for count in (2, 4, 3):
            try:
                checkout(db, outbox, uuid.uuid4().hex, count)
                print(f"sold {count}")
            except SoldOut:
                print(f"cannot sell {count}: no order, and no event")
        while db.outbox_events.find_one({"status": {"$in": ["PENDING", "CLAIMED", "ROUTED"]}}):
            time.sleep(0.1)
    revenue = db.books.find_one({"_id": "revenue"})["cents"]
    print(f"revenue {revenue} cents, {db.shipments.count_documents({})} shipments")


if __name__ == "__main__":
    main(sys.argv[1])
