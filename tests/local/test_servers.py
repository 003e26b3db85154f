from pymongo import MongoClient

from outbox.local.servers import Mongod


def test_a_replica_set_keeps_its_data_when_it_has_to_change_port(tmp_path):
    with Mongod(tmp_path) as first, MongoClient(first.url) as client:
        client.shop.orders.insert_one({"_id": 1})
    with Mongod(tmp_path) as second, MongoClient(second.url) as client:
        assert second.port != first.port
        with client.start_session() as session, session.start_transaction():
            client.shop.orders.insert_one({"_id": 2}, session=session)
        assert client.shop.orders.distinct("_id") == [1, 2]
