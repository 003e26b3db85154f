import os

from beanie import Document, init_beanie
from pymongo import AsyncMongoClient

MONGO_URL = os.environ.get("MONGO_URL", "mongodb://127.0.0.1:27017/shop")


class Order(Document):
    customer: str
    cents: int
    receipt_sent: bool = False


class Account(Document):
    id: str
    cents: int = 0


async def connect():
    """An async client belongs to one event loop, so each process connects on its own."""
    client = AsyncMongoClient(MONGO_URL)
    await init_beanie(client.get_default_database(), document_models=[Order, Account])
    return client
