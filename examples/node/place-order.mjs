// Writes an order and its event in one transaction.
//
//     DATABASE_URL=postgres://app@localhost/shop node place-order.mjs CUSTOMER TOTAL_CENTS

import pg from "pg";

const INSERT = "INSERT INTO orders (customer, total_cents) VALUES ($1, $2) RETURNING id";
const EMIT = "SELECT postrider.emit(aggregate => 'order', key => $1, type => 'OrderPlaced', payload => $2)";

async function placeOrder(database, customer, totalCents) {
  await database.query("BEGIN");
  try {
    const { rows } = await database.query(INSERT, [customer, totalCents]);
    const orderId = Number(rows[0].id);
    // The customer is the key, so each customer's events stay in order.
    await database.query(EMIT, [customer, { order_id: orderId, customer, total_cents: totalCents }]);
    await database.query("COMMIT");
    return orderId;
  } catch (error) {
    await database.query("ROLLBACK");
    throw error;
  }
}

const [customer, totalCents] = process.argv.slice(2);
if (!/^\d{1,15}$/.test(totalCents)) {
  console.error("usage: node place-order.mjs CUSTOMER TOTAL_CENTS");
  process.exit(2);
}
const database = new pg.Client(process.env.DATABASE_URL);
await database.connect();
console.log(`placed order ${await placeOrder(database, customer, Number(totalCents))}`);
await database.end();
