"""Three workers share the accounts by slot. Any further worker stands by for a free slot.

OUTBOX_MONGO_URL=mongodb://127.0.0.1:27017/shop python examples/partitioned_worker.py
"""

import asyncio
import os
from contextlib import suppress

from pymongo import AsyncMongoClient, MongoClient
from pymongo.asynchronous.collection import AsyncCollection

from outbox.leader import Election, Failed, MongoLeases, current_lease

PARTITIONS = 3


async def settle(accounts: AsyncCollection) -> None:
    """Work on one partition until cancelled, as happens when the lease is lost."""
    lease = current_lease()
    print(f"working on partition {lease.slot}", flush=True)
    # An account that a later leader has written to refuses this one.
    mine = {
        "_id": {"$mod": [PARTITIONS, lease.slot]},
        "fence": {"$not": {"$gt": lease.fencing_number}},
    }
    settlement = {
        "balance": {"$add": ["$balance", "$pending"]},
        "pending": 0,
        "fence": lease.fencing_number,
    }
    while True:
        await accounts.update_many(mine | {"pending": {"$ne": 0}}, [{"$set": settlement}])
        await asyncio.sleep(0.2)


async def main() -> None:
    url = os.environ["OUTBOX_MONGO_URL"]
    accounts = AsyncMongoClient(url).get_default_database("shop").accounts
    leases = MongoLeases(MongoClient(url).get_default_database("shop"))
    election = Election(leases, "settlement", slots=PARTITIONS, wait_time="1m")
    while True:
        result = await election.run_async(lambda: settle(accounts))
        if isinstance(result, Failed):
            print(f"stepped down: {result.error}", flush=True)
            await asyncio.sleep(1)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
