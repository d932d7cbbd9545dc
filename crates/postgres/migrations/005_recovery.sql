ALTER TABLE postrider.checkpoints
    -- The events of every transaction with a lower id are settled, stored, or in a hole that is on record.
    ADD horizon           bigint,
    -- By table, the first transaction whose rows are marked or deleted once they are delivered.
    ADD cleaned_since     jsonb NOT NULL DEFAULT '{}',
    -- By oid, the horizon before a leader first passed over a row of a table that its config lacked.
    ADD passed_over       jsonb NOT NULL DEFAULT '{}',
    -- Set by `run --once` before it moves the slot past its own last write.
    ADD may_rest          boolean NOT NULL DEFAULT false,
    -- The number after that of the last row that was copied to go ahead of `start_lsn`.
    ADD existing_rows_end bigint NOT NULL DEFAULT 0;

-- Tells a database that was upgraded, whose rows keep their transaction ids, from one that was restored.
CREATE TABLE postrider.origins (
    slot       text PRIMARY KEY,
    -- This table's oid and this row's `xmin`, as they were when the row was written.
    table_oid  oid NOT NULL,
    written_by xid NOT NULL
);

-- Every hole that an operator or a relay has dealt with.
CREATE TABLE postrider.holes (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot            text NOT NULL,
    cause           text NOT NULL,
    -- From when events may have been missing, in the words of the report, and until when.
    since           text NOT NULL,
    until           timestamptz NOT NULL DEFAULT now(),
    state           text NOT NULL CHECK (state IN ('accepted', 'recovered', 'dismissed')),
    closed_at       timestamptz,
    -- The transactions whose rows an accepted hole may have missed. Without `from_xid`, all before `until_xid`.
    from_xid        bigint,
    until_xid       bigint,
    rows_sent       bigint,
    -- The kinds of event that no recovery can bring back.
    beyond_recovery text[] NOT NULL
);

-- The rows of discarded letters stay in their tables, unmarked. A recovery must not send them.
CREATE TABLE postrider.discarded_events (
    slot        text NOT NULL,
    -- What follows the `@` in the event's source.
    source_hash text NOT NULL,
    event_id    text NOT NULL,
    PRIMARY KEY (slot, source_hash, event_id)
);

CREATE FUNCTION postrider.note_discard() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The relation is not parsed, since a damaged letter can be discarded too.
    INSERT INTO postrider.discarded_events
    SELECT OLD.slot, source_hash, OLD.event_id FROM substring(OLD.relation FROM '@([0-9a-f]{8})"') source_hash
    WHERE source_hash IS NOT NULL ON CONFLICT DO NOTHING;
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION postrider.note_discard FROM PUBLIC;
CREATE TRIGGER note_discard AFTER DELETE ON postrider.dead_letters
    FOR EACH ROW WHEN (OLD.request = 'discard') EXECUTE FUNCTION postrider.note_discard();
