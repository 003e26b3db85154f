"""Every replica serves requests, and one of them also expires old carts.

OUTBOX_MONGO_URL=mongodb://127.0.0.1:27017/shop uvicorn fastapi_leader:app --app-dir examples
"""

import asyncio
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from pymongo import AsyncMongoClient, MongoClient

from outbox.leader import Election, MongoLeases, PrometheusCollector

URL = os.environ["OUTBOX_MONGO_URL"]

leases = MongoLeases(MongoClient(URL).get_default_database("shop"))
election = Election(leases, "expire-carts", lease_time=os.environ.get("LEASE_TIME", "15s"))
REGISTRY.register(PrometheusCollector())


async def expire_carts() -> None:
    """Run until cancelled, as happens when the lease is lost or the replica shuts down."""
    async with AsyncMongoClient(URL) as client:
        carts = client.get_default_database("shop").carts
        while True:
            await carts.delete_many({"expiresAt": {"$lt": datetime.now(UTC)}})
            await asyncio.sleep(1)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with election.campaign_async(expire_carts) as campaign:
        yield {"campaign": campaign}


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def health(request: Request) -> dict:
    """A replica that does not lead is healthy too, so the status is always 200."""
    campaign = request.state.campaign
    return {"leader": campaign.leading, "error": campaign.error and type(campaign.error).__name__}


@app.get("/metrics")
async def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
