ALTER TABLE postrider.checkpoints
    -- When the last event before the watermark committed.
    ADD complete_until    timestamptz,
    -- Events that commit before this have stream ids that follow their commit time, as version 2 gave them.
    -- It is NULL until the first leader of this version takes over, and sets it to the end of the WAL.
    ADD clock_ids_until   pg_lsn,
    -- For each table, the columns that have stood for each of the event's fields.
    ADD column_history    jsonb,
    -- The files and partitions that hold the tables' rows, and the snapshot in which the last save saw them.
    ADD storage           jsonb,
    ADD storage_snapshot  text,
    -- The dead letters that the leader has loaded to send. They can't be edited or discarded meanwhile.
    ADD sending           bigint[] NOT NULL DEFAULT '{}',
    -- Recently discarded letters, so that a replay that is being watched does not count them as delivered.
    ADD discarded         int8multirange NOT NULL DEFAULT '{}',
    ADD discarded_at      timestamptz;
ALTER TABLE postrider.checkpoints ALTER clock_ids_until SET DEFAULT '0/0';
ALTER TABLE postrider.checkpoints ALTER sending SET STORAGE EXTERNAL;
UPDATE postrider.checkpoints SET complete_until = to_timestamp(nullif(sequence, 0) / 1024000000);

-- Recognises `route` after the config has changed. From here on, `other_routes` holds such ids too.
ALTER TABLE postrider.dead_letters ADD route_id text;
CREATE INDEX dead_letters_with_bare_names ON postrider.dead_letters (slot) WHERE route_id IS NULL AND other_routes <> '{}';
CREATE INDEX dead_letters_to_discard ON postrider.dead_letters (slot, due_at, id) WHERE request = 'discard';
