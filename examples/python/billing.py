"""Writes exactly one invoice for each order. Put your own handler here, and keep the other modules.

DATABASE_URL=postgres://app@localhost/shop AMQP_URL=amqp://localhost python billing.py
"""

import asyncio
import json
import logging
import os

from consumer import Consumer


async def write_invoice(database, message):
    """Runs inside the transaction that claims the message. To fail, raise an exception."""
    order = json.loads(message.body)
    await database.execute(
        "INSERT INTO invoices (order_id, customer, total_cents) VALUES (%s, %s, %s)",
        [order["order_id"], order["customer"], order["total_cents"]],
    )


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    consumer = Consumer(
        amqp_url=os.environ["AMQP_URL"],
        database_url=os.environ["DATABASE_URL"],
        queue="billing",
        handler=write_invoice,
        retry_seconds=float(os.environ.get("RETRY_SECONDS", "1")),
    )
    asyncio.run(consumer.run())
