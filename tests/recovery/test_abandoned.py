import pytest
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from chaos.replica_set import ReplicaSet
from outbox.store.collections import Collections
from outbox.store.deliveries.abandoned import end_transactions, handler_app_name
from tests.support.waiting import wait_for


@pytest.mark.processes
def test_a_dead_workers_transaction_is_ended_whatever_reads_the_url_asks_for(tmp_path):
    options = "readPreference=secondaryPreferred&readConcernLevel=majority"
    with (
        ReplicaSet(tmp_path, size=2) as servers,
        MongoClient(servers.url, appname=handler_app_name("dead")) as dead,
        MongoClient(f"{servers.url}/?{options}") as recovering,
        dead.start_session() as session,
    ):
        wait_for(lambda: recovering.secondaries)
        session.start_transaction()
        dead.shop.accounts.insert_one({}, session=session)

        end_transactions(Collections(recovering.shop, "outbox_"), ["dead"])

        with pytest.raises(OperationFailure, match="NoSuchTransaction"):
            session.commit_transaction()
