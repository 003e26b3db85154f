// Places and pays an order, and tries a second one that fails. It reads OUTBOX_MONGO_URL.
import mongoose from "mongoose";

import { publish } from "./outbox.js";

const Order = mongoose.model("Order", new mongoose.Schema({ _id: Number, state: String }));

async function setState(id, state, payload) {
  await mongoose.connection.transaction(async (session) => {
    await Order.updateOne({ _id: id }, { state }, { session, upsert: true });
    await publish(
      { eventId: `order-${id}-${state}`, routingKey: `order.${state}`, orderingKey: `order-${id}`, payload },
      session,
    );
    if (payload.total < 0) throw new RangeError(`order ${id} has a negative total`);
  });
}

await mongoose.connect(process.env.OUTBOX_MONGO_URL);
await Order.init();

// A BigInt is stored as a 64-bit integer. A plain number is exact only up to 2^53.
await setState(1, "placed", { total: 1990, options: {}, placedAt: 1798212470169 });
await setState(1, "paid", { paymentId: 9007199254740993n });
await setState(2, "placed", { total: -5 }).catch((error) => console.log(`aborted: ${error.message}`));

await mongoose.disconnect();
