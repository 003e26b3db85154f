import pytest
from pymongo import MongoClient
from pymongo.monitoring import CommandListener

from outbox import Outbox
from outbox.local.ports import free_port
from outbox.model.event import parse_event
from outbox.model.format import EVENT_ID_INDEX


class Commands(CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass


@pytest.fixture
def events(db):
    """The events collection, as a worker leaves it."""
    db.outbox_events.create_indexes([EVENT_ID_INDEX])
    return db.outbox_events


@pytest.fixture
def outbox(db, events):
    return Outbox(db)


@pytest.fixture
def stored(db):
    """The events as a worker would read them, in its order."""

    def read(collection=db.outbox_events):
        found = collection.find(sort=[("seq", 1), ("_id", 1)])
        return [parse_event(document, max_payload=2**24) for document in found]

    return read


@pytest.fixture
def transaction(mongo_client):
    """A session whose transaction is open. It is aborted unless the test commits it."""
    with mongo_client.start_session() as session:
        session.start_transaction()
        yield session


@pytest.fixture
def watched(mongo_url, events):
    """A database of a second client, and the list of the commands that it sends."""
    commands = Commands()
    with MongoClient(mongo_url, event_listeners=[commands], w=1) as client:
        yield client.get_default_database(), commands.sent


@pytest.fixture
def offline_db():
    """A database of a closed client, on which any command raises."""
    client = MongoClient("127.0.0.1", free_port(), connect=False)
    client.close()
    return client.shop
