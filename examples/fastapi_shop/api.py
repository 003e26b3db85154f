from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from models import Order, connect
from pydantic import BaseModel

from outbox import AsyncOutbox
from tasks import send_receipt

LIMIT = 1_000_000


class Payment(BaseModel):
    customer: str
    cents: int  # a refund is negative


@asynccontextmanager
async def lifespan(app):
    async with await connect() as client:
        yield {"client": client, "outbox": AsyncOutbox(client.get_default_database())}


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def pay(payment: Payment, request: Request):
    outbox = request.state.outbox

    async def place(session):
        order = await Order(**payment.model_dump()).insert(session=session)
        await outbox.publish("order.paid", order, session=session)
        task_id = await outbox.enqueue(send_receipt.s(str(order.id)), session=session)
        if order.cents > LIMIT:
            raise HTTPException(402, "over the limit: no order, no event and no receipt")
        return {"order": str(order.id), "receipt_task": task_id}

    async with request.state.client.start_session() as session:
        return await session.with_transaction(place)
