CREATE TABLE orders (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer    text NOT NULL,
    total_cents bigint NOT NULL
);

-- Nothing here stops a second invoice for an order. The inbox does that.
CREATE TABLE invoices (
    number      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    order_id    bigint NOT NULL,
    customer    text NOT NULL,
    total_cents bigint NOT NULL
);
