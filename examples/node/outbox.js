// All that a Node service needs in order to publish: a model of the outbox's collection.
import mongoose from "mongoose";

const eventSchema = new mongoose.Schema(
  {
    eventId: String,
    routingKey: { type: String, required: true },
    orderingKey: String,
    payload: mongoose.Schema.Types.Mixed,
    // MongoDB replaces an empty timestamp with its own clock, which orders all producers.
    seq: {
      type: mongoose.Schema.Types.Mixed,
      default: () => new mongoose.mongo.Timestamp({ t: 0, i: 0 }),
    },
  },
  {
    collection: "outbox_events",
    minimize: false, // Mongoose would otherwise drop every empty object from the payload.
    autoCreate: false, // `outbox init` creates the collection and its indexes.
    autoIndex: false,
    versionKey: false,
  },
);
const OutboxEvent = mongoose.model("OutboxEvent", eventSchema);

export async function publish(event, session) {
  await new OutboxEvent(event).save({ session });
}
