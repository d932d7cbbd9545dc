// Writes exactly one invoice for each order. Put your own handler here, and keep the other modules.
//
//     DATABASE_URL=postgres://app@localhost/shop AMQP_URL=amqp://localhost node billing.mjs

import { Consumer } from "./consumer.mjs";

// Runs inside the transaction that claims the message. To fail, throw an error.
async function writeInvoice(database, message) {
  const order = JSON.parse(message.content);
  await database.query("INSERT INTO invoices (order_id, customer, total_cents) VALUES ($1, $2, $3)", [
    order.order_id,
    order.customer,
    order.total_cents,
  ]);
}

const { AMQP_URL, DATABASE_URL, RETRY_SECONDS = 1 } = process.env;
if (!AMQP_URL || !DATABASE_URL) {
  throw new Error("set AMQP_URL and DATABASE_URL");
}
const consumer = new Consumer({
  amqpUrl: AMQP_URL,
  databaseUrl: DATABASE_URL,
  queue: "billing",
  handler: writeInvoice,
  retrySeconds: Number(RETRY_SECONDS),
});
await consumer.run();
