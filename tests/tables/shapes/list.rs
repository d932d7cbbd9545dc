//! Outbox tables as frameworks and applications make them.

/// In every row, the key is `k`, the type is `Paid`, and the payload is `{"n": 1}`.
pub(super) struct Shape {
    pub table: &'static str,
    pub columns: &'static str,
    pub rows: &'static str,
    /// What the set-up's question must suggest, if it asks one.
    pub answer: Option<&'static str>,
    /// Each field with its column, once any question is answered.
    pub fields: &'static str,
}

pub(super) const SHAPES: &[Shape] = &[
    Shape {
        table: "debezium",
        columns: "id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload
            jsonb, tracingspancontext text",
        rows: r#"(gen_random_uuid(), 'order', 'k', 'Paid', '{"n": 1}', NULL)"#,
        answer: None,
        fields: "id=id aggregate=aggregatetype key=aggregateid type=type payload=payload
            traceparent=tracingspancontext",
    },
    Shape {
        table: "ef_core_content",
        columns: r#""Id" uuid PRIMARY KEY, "CreatedUtc" timestamptz, "Type" text, "Content" text"#,
        rows: r#"(gen_random_uuid(), now(), 'Paid', '{"n": 1}')"#,
        answer: None,
        fields: "id=Id type=Type payload=Content created_at=CreatedUtc",
    },
    Shape {
        table: "ef_core_snake_case",
        columns: "id uuid PRIMARY KEY, type text, content jsonb, occurred_on_utc timestamptz,
            processed_on_utc timestamptz, error text",
        rows: r#"(gen_random_uuid(), 'Paid', '{"n": 1}', now(), NULL, NULL)"#,
        answer: None,
        fields: "id=id type=type payload=content created_at=occurred_on_utc
            published_at=processed_on_utc",
    },
    Shape {
        table: "ef_core_data",
        columns: r#""Id" uuid PRIMARY KEY, "RecordId" serial, "EventType" text, "EventData" text,
            "AggregateId" text, "CreationDate" timestamp, "ProcessedDate" timestamp"#,
        rows: r#"(gen_random_uuid(), 1, 'Paid', '{"n": 1}', 'k', now(), NULL)"#,
        answer: None,
        fields: "id=Id key=AggregateId type=EventType payload=EventData created_at=CreationDate
            published_at=ProcessedDate",
    },
    Shape {
        table: "ef_core_routing_key",
        columns: r#""Id" uuid PRIMARY KEY, "RoutingKey" varchar(99), "Payload" text,
            "CorrelationId" uuid, "NextAttemptAt" timestamptz"#,
        rows: r#"(gen_random_uuid(), 'Paid', '{"n": 1}', gen_random_uuid(), now())"#,
        answer: None,
        fields: "id=Id type=RoutingKey payload=Payload correlation_id=CorrelationId",
    },
    Shape {
        table: "masstransit",
        columns: r#""SequenceNumber" bigserial PRIMARY KEY, "EnqueueTime" timestamptz, "SentTime"
            timestamptz NOT NULL, "Headers" text, "Properties" text, "InboxMessageId"
            uuid, "InboxConsumerId" uuid, "OutboxId" uuid, "MessageId" uuid, "ContentType"
            text, "MessageType" text, "Body" text, "ConversationId" uuid, "CorrelationId"
            uuid, "InitiatorId" uuid, "RequestId" uuid, "DestinationAddress" text, UNIQUE
            ("OutboxId", "SequenceNumber")"#,
        rows: r#"(1, NULL, now(), NULL, NULL, NULL, NULL, gen_random_uuid(), gen_random_uuid(),
            'application/json', 'Paid', '{"n": 1}', gen_random_uuid(), NULL, NULL, NULL,
            'exchange:paid')"#,
        answer: None,
        fields: "id=MessageId type=MessageType payload=Body correlation_id=CorrelationId
            headers=Headers created_at=SentTime",
    },
    Shape {
        table: "cap",
        columns: r#""Id" bigint PRIMARY KEY, "Version" varchar(20), "Name" varchar(200), "Content"
            text, "Retries" int, "Added" timestamp, "ExpiresAt" timestamp, "StatusName"
            varchar(50)"#,
        rows: r#"(1, 'v1', 'Paid', '{"n": 1}', 0, now(), NULL, 'Scheduled')"#,
        answer: None,
        fields: "id=Id type=Name payload=Content version=Version created_at=Added",
    },
    Shape {
        table: "prisma",
        columns: r#"id text PRIMARY KEY, "eventName" text, "aggregateId" text, payload text,
            status progress, "occurredAt" timestamp(3), "publishedAt" timestamp(3)"#,
        rows: r#"('c1', 'Paid', 'k', '{"n": 1}', 'pending', now(), NULL)"#,
        answer: None,
        fields: "id=id key=aggregateId type=eventName payload=payload created_at=occurredAt
            published_at=publishedAt",
    },
    Shape {
        table: "prisma_topic",
        columns: r#"id text PRIMARY KEY, topic text, key text, "aggregateId" text, "eventType"
            text, payload jsonb, headers jsonb, "sentAt" timestamp(3)"#,
        rows: r#"('c1', 'orders', 'k', NULL, 'Paid', '{"n": 1}', '{}', NULL)"#,
        answer: None,
        fields: "id=id key=key type=eventType payload=payload headers=headers
            published_at=sentAt",
    },
    Shape {
        table: "prisma_order",
        columns: r#"id uuid PRIMARY KEY, "dedupeKey" text UNIQUE, topic text, payload jsonb,
            "orderId" text"#,
        rows: r#"(gen_random_uuid(), 'd', 'Paid', '{"n": 1}', 'k')"#,
        answer: Some(r#"key = "orderId""#),
        fields: "id=id key=orderId type=topic payload=payload",
    },
    Shape {
        table: "typeorm",
        columns: r#""eventId" uuid PRIMARY KEY, "aggregateType" varchar, "aggregateId" varchar,
            "eventType" varchar, payload jsonb, published boolean, "createdAt" timestamp"#,
        rows: r#"(gen_random_uuid(), 'order', 'k', 'Paid', '{"n": 1}', false, now())"#,
        answer: None,
        fields: "id=eventId aggregate=aggregateType key=aggregateId type=eventType
            payload=payload created_at=createdAt",
    },
    Shape {
        table: "typeorm_entity",
        columns: "id serial PRIMARY KEY, entity_type varchar, entity_id varchar, name varchar,
            data json",
        rows: r#"(1, 'order', 'k', 'Paid', '{"n": 1}')"#,
        answer: None,
        fields: "id=id aggregate=entity_type key=entity_id type=name payload=data",
    },
    Shape {
        table: "rails",
        columns: "id bigserial PRIMARY KEY, identifier uuid, event varchar, payload jsonb,
            aggregate varchar, aggregate_identifier varchar, created_at timestamp,
            updated_at timestamp",
        rows: r#"(1, gen_random_uuid(), 'Paid', '{"n": 1}', 'Order', 'k', now(), now())"#,
        answer: None,
        fields: "id=id key=aggregate_identifier type=event payload=payload
            created_at=created_at",
    },
    Shape {
        table: "rails_binary",
        columns: "id bigserial PRIMARY KEY, correlation_id varchar, queue varchar, app_id
            varchar, payload bytea, headers bytea, published_at timestamp, processed_at
            timestamp",
        rows: r#"(1, 'c', 'Paid', 'shop', '{"n": 1}', '{"region": "eu"}', NULL, NULL)"#,
        answer: Some(r#"type = "queue""#),
        fields: "id=id type=queue payload=payload correlation_id=correlation_id headers=headers
            published_at=published_at",
    },
    Shape {
        table: "rails_event_store",
        columns: "id bigserial PRIMARY KEY, event_id uuid UNIQUE, event_type varchar, metadata
            bytea, data bytea",
        rows: r#"(1, gen_random_uuid(), 'Paid', '--- :yaml: true', '{"n": 1}')"#,
        answer: None,
        fields: "id=event_id type=event_type payload=data",
    },
    Shape {
        table: "django_destination",
        columns: "id uuid PRIMARY KEY, version varchar(100), destination varchar(255), body
            jsonb, added timestamptz, expires_at timestamptz, retry int, status int",
        rows: r#"(gen_random_uuid(), NULL, 'Paid', '{"n": 1}', now(), now(), 0, 1)"#,
        answer: Some(r#"type = "destination""#),
        fields: "id=id type=destination payload=body version=version created_at=added",
    },
    Shape {
        table: "django_binary",
        columns: "id bigserial PRIMARY KEY, message bytea, signature bytea, event_name
            varchar(99), stream_id varchar(99), sent_at timestamptz",
        rows: r#"(1, '{"n": 1}', 'sig', 'Paid', 'k', NULL)"#,
        answer: None,
        fields: "id=id key=stream_id type=event_name payload=message published_at=sent_at",
    },
    Shape {
        table: "laravel",
        columns: "id bigserial PRIMARY KEY, type varchar(255), aggregate_type varchar(255),
            aggregate_id varchar(255), payload_json json, attempts int, next_retry_at
            timestamp(0), last_error text",
        rows: r#"(1, 'Paid', 'order', 'k', '{"n": 1}', 0, NULL, NULL)"#,
        answer: None,
        fields: "id=id aggregate=aggregate_type key=aggregate_id type=type payload=payload_json",
    },
    Shape {
        table: "laravel_two_ids",
        columns: "id char(26) PRIMARY KEY, event_id char(26) UNIQUE, event_type text, exchange
            text, routing_key text, aggregate_id text, aggregate_version bigint, payload
            json, headers json",
        rows: r#"('a', 'b', 'Paid', 'shop', 'order.paid', 'k', 31, '{"n": 1}', '[]')"#,
        answer: None,
        fields: "id=event_id key=aggregate_id type=event_type payload=payload headers=headers",
    },
    Shape {
        table: "laravel_two_types",
        columns: "id uuid PRIMARY KEY, type text, aggregate_id text, message_type text, payload
            text",
        rows: r#"(gen_random_uuid(), 'event', 'k', 'Paid', '{"n": 1}')"#,
        answer: Some(r#"type = "message_type""#),
        fields: "id=id key=aggregate_id type=message_type payload=payload",
    },
    Shape {
        table: "symfony_messenger",
        columns: "id bigserial PRIMARY KEY, body text, headers text, queue_name varchar(190),
            created_at timestamp(0), available_at timestamp(0), delivered_at timestamp(0)",
        rows: r#"(1, '{"n": 1}', '[]', 'Paid', now(), now(), NULL)"#,
        answer: Some(r#"type = "queue_name""#),
        fields: "id=id type=queue_name payload=body headers=headers created_at=created_at
            published_at=delivered_at",
    },
    Shape {
        table: "symfony_domain_events",
        columns: "id uuid PRIMARY KEY, aggregate_id text, name varchar(255), body json,
            occurred_on timestamp(0)",
        rows: r#"(gen_random_uuid(), 'k', 'Paid', '{"n": 1}', now())"#,
        answer: None,
        fields: "id=id key=aggregate_id type=name payload=body created_at=occurred_on",
    },
    Shape {
        table: "spring_modulith",
        columns: "id uuid PRIMARY KEY, listener_id text, event_type text, serialized_event text,
            publication_date timestamptz, completion_date timestamptz",
        rows: r#"(gen_random_uuid(), 'billing.on', 'Paid', '{"n": 1}', now(), NULL)"#,
        answer: None,
        fields: "id=id type=event_type payload=serialized_event created_at=publication_date
            published_at=completion_date",
    },
    Shape {
        table: "spring_kafka",
        columns: "id bigserial PRIMARY KEY, topic varchar(255), message_key varchar(255),
            message_payload text, retry_count int, error_message text",
        rows: r#"(1, 'Paid', 'k', '{"n": 1}', 0, NULL)"#,
        answer: None,
        fields: "id=id key=message_key type=topic payload=message_payload",
    },
    Shape {
        table: "spring_locking",
        columns: "id uuid PRIMARY KEY, aggregate_id text, type text, payload jsonb, version int",
        rows: r#"(gen_random_uuid(), 'k', 'Paid', '{"n": 1}', 0)"#,
        answer: Some(r#"version = """#),
        fields: "id=id key=aggregate_id type=type payload=payload",
    },
    Shape {
        table: "go_topic_and_key",
        columns: "id bigserial PRIMARY KEY, topic text, key text, payload jsonb, status text",
        rows: r#"(1, 'Paid', 'k', '{"n": 1}', 'new')"#,
        answer: None,
        fields: "id=id key=key type=topic payload=payload",
    },
    Shape {
        table: "go_event_name",
        columns: "id bigserial PRIMARY KEY, aggregate_id text, event_name text, payload jsonb",
        rows: r#"(1, 'k', 'Paid', '{"n": 1}')"#,
        answer: None,
        fields: "id=id key=aggregate_id type=event_name payload=payload",
    },
    Shape {
        table: "go_customer",
        columns: "id bigserial PRIMARY KEY, customer_id text, event_type text, payload jsonb",
        rows: r#"(1, 'k', 'Paid', '{"n": 1}')"#,
        answer: Some(r#"key = "customer_id""#),
        fields: "id=id key=customer_id type=event_type payload=payload",
    },
    Shape {
        table: "go_idempotency_key",
        columns: "key text PRIMARY KEY, kind text, data bytea, metadata text",
        rows: r#"('once', 'Paid', '{"n": 1}', 'v2')"#,
        answer: None,
        fields: "type=kind payload=data",
    },
    Shape {
        table: "watermill",
        columns: r#""offset" serial PRIMARY KEY, uuid varchar(36), created_at timestamp, payload
            json, metadata json, transaction_id xid8"#,
        rows: r#"(1, gen_random_uuid(), now(), '{"n": 1}', '{}', pg_current_xact_id())"#,
        answer: None,
        fields: "id=uuid payload=payload headers=metadata created_at=created_at",
    },
    Shape {
        table: "custom_headers",
        columns: "message_id text PRIMARY KEY, message_type text, partition_key text,
            custom_headers text, payload text, sent_at timestamp NOT NULL",
        rows: r#"('m', 'Paid', 'k', '{"region": "eu"}', '{"n": 1}', now())"#,
        answer: None,
        fields: "id=message_id key=partition_key type=message_type payload=payload
            headers=custom_headers",
    },
    Shape {
        table: "event_store",
        columns: "aggregate_id text, version int, type text, event jsonb, PRIMARY KEY
            (aggregate_id, version)",
        rows: r#"('k', 1, 'Paid', '{"n": 1}')"#,
        answer: Some(r#"version = """#),
        fields: "key=aggregate_id type=type payload=event",
    },
    Shape {
        table: "counted_version",
        columns: "id serial PRIMARY KEY, aggregate_id text, version int, type text, payload
            jsonb",
        rows: r#"(1, 'k', 1, 'Paid', '{"n": 1}'), (2, 'k', 2, 'Paid', '{"n": 1}')"#,
        answer: Some(r#"version = """#),
        fields: "id=id key=aggregate_id type=type payload=payload",
    },
    Shape {
        table: "schema_version",
        columns: "id serial PRIMARY KEY, aggregate_id text, version int, schema_version int,
            type text, payload jsonb",
        rows: r#"(1, 'k', 17, 2, 'Paid', '{"n": 1}')"#,
        answer: None,
        fields: "id=id key=aggregate_id type=type payload=payload version=schema_version",
    },
    Shape {
        table: "one_event_to_many",
        columns: "id serial PRIMARY KEY, event_id int, event_type text, payload jsonb",
        rows: r#"(1, 9, 'Paid', '{"n": 1}'), (2, 9, 'Paid', '{"n": 1}')"#,
        answer: None,
        fields: "id=id type=event_type payload=payload",
    },
    Shape {
        table: "unknown_names",
        columns: "id serial PRIMARY KEY, note text, account_id text, action text, details jsonb",
        rows: r#"(1, 'private', 'k', 'Paid', '{"n": 1}')"#,
        answer: Some(r#"key = "account_id", type = "action", payload = "details""#),
        fields: "id=id key=account_id type=action payload=details",
    },
];
