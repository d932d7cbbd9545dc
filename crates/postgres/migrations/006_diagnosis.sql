-- What each relay, apart from standbys, last said of itself. A row is current only while its session
-- holds an advisory lock. The table is unlogged, so it can be written while commits wait for a
-- standby, no publication carries it, and no answer outlives a crash or a failover.
CREATE UNLOGGED TABLE postrider.relay_states (
    -- The server process of the session that wrote the row.
    pid         integer PRIMARY KEY,
    slot        text NOT NULL,
    -- The server process through which the relay last held the slot.
    reader_pid  integer,
    state       text NOT NULL,
    fault_class text,
    -- UTF-8, which any database encoding can hold as bytes.
    reason      bytea,
    fix         bytea,
    recorded_at timestamptz NOT NULL DEFAULT now()
);
