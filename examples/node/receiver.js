// Verifies each webhook, and prints its body. It reads WEBHOOK_SECRET and PORT.
import { createServer } from "node:http";

import { Webhook, WebhookVerificationError } from "standardwebhooks";

const MAX_BODY = 1024 * 1024;
const webhook = new Webhook(process.env.WEBHOOK_SECRET);

async function receive(request) {
  const chunks = [];
  let size = 0;
  for await (const chunk of request) {
    if ((size += chunk.length) > MAX_BODY) return 413;
    chunks.push(chunk);
  }
  // The signature covers the bytes as they were sent, so verify before any parsing.
  const body = Buffer.concat(chunks).toString();
  webhook.verify(body, request.headers);
  console.log("verified", request.headers["webhook-id"], body);
  return 204;
}

createServer(async (request, response) => {
  const refuse = (error) => (error instanceof WebhookVerificationError ? 401 : 400);
  response.writeHead(await receive(request).catch(refuse)).end();
}).listen(process.env.PORT, "127.0.0.1", () => console.log("listening"));
