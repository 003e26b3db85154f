"""A start-up gate: one node migrates, the others wait, and none serves an old schema.

OUTBOX_MONGO_URL=mongodb://127.0.0.1:27017/shop python examples/migration_gate.py
"""

import os
import sys

from pymongo import MongoClient
from pymongo.database import Database

from outbox.leader import Election, Lease, MongoLeases


def add_currency(db: Database) -> None:
    db.orders.update_many({"currency": {"$exists": False}}, {"$set": {"currency": "EUR"}})


def index_customers(db: Database) -> None:
    db.orders.create_index("customer")


# A node may die between a step and its record, so each step is safe to repeat.
MIGRATIONS = [add_currency, index_customers]


def migrate(db: Database, lease: Lease) -> None:
    for step in MIGRATIONS:
        if db.migrations.find_one({"_id": step.__name__}) is None:
            lease.check()
            step(db)
            db.migrations.insert_one({"_id": step.__name__, "by": lease.node})
            print(f"applied {step.__name__}")


def main() -> None:
    with MongoClient(os.environ["OUTBOX_MONGO_URL"]) as client:
        db = client.get_default_database("shop")
        # Every node takes its turn. Those that come later find nothing left to do.
        with Election(MongoLeases(db), "migrations", wait_time="10m").hold() as lease:
            if lease is None:
                sys.exit("another node is still migrating")
            migrate(db, lease)
        print("ready to serve")


if __name__ == "__main__":
    main()
