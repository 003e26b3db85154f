// Adds a pull endpoint, publishes three events and drains them, with types made from the API.
// Set OUTBOX to the server's URL, and TOKEN. Then: npm install && npm run generate && npm start
import createClient from "openapi-fetch";
import type { paths } from "./outbox.js";

function client(token: string | null | undefined) {
  const headers = { Authorization: `Bearer ${token}` };
  return createClient<paths>({ baseUrl: process.env.OUTBOX, headers });
}

async function answer<T>(request: Promise<{ data?: T; error?: { detail: string } }>): Promise<T> {
  const { data, error } = await request;
  if (data === undefined) throw new Error(error?.detail);
  return data;
}

const api = client(process.env.TOKEN);
const endpoint = await answer(
  api.POST("/api/v1/endpoints", { body: { name: "orders", kind: "pull", keys: ["order.*"] } }),
);
for (const state of ["placed", "paid", "shipped"]) {
  const body = { routingKey: `order.${state}`, orderingKey: "order-1", payload: { state } };
  await answer(api.POST("/api/v1/events", { body }));
}

const consumer = client(endpoint.secret);
const params = { path: { name: endpoint.name } };
for (let count = 0; count < 3; ) {
  const { messages } = await answer(
    consumer.POST("/api/v1/endpoints/{name}/receive", { params, body: { wait: 20 } }),
  );
  for (const message of messages) console.log(message.routingKey, message.payload);
  const body = { receipts: messages.map((message) => message.receipt) };
  count += (await answer(consumer.POST("/api/v1/endpoints/{name}/ack", { params, body }))).ended;
}
