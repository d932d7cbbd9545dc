"""Writes an order and its event in one transaction.

DATABASE_URL=postgres://app@localhost/shop python place_order.py CUSTOMER TOTAL_CENTS
"""

import argparse
import os

import psycopg
from psycopg.types.json import Jsonb

INSERT = "INSERT INTO orders (customer, total_cents) VALUES (%s, %s) RETURNING id"
EMIT = "SELECT postrider.emit(aggregate => 'order', key => %s, type => 'OrderPlaced', payload => %s)"


def place_order(database, customer, total_cents):
    with database.transaction():
        [order_id] = database.execute(INSERT, [customer, total_cents]).fetchone()
        payload = {"order_id": order_id, "customer": customer, "total_cents": total_cents}
        # The customer is the key, so each customer's events stay in order.
        database.execute(EMIT, [customer, Jsonb(payload)])
    return order_id


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("customer")
    parser.add_argument("total_cents", type=int)
    arguments = parser.parse_args()
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as database:
        print("placed order", place_order(database, arguments.customer, arguments.total_cents))
