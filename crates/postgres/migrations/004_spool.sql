-- The copy of existing rows becomes line 0 of the spool. Renaming keeps its rows and its grants.
ALTER TABLE postrider.existing_rows RENAME TO spool;
-- A chunk's place in its line. In line 0, it is the ordinal of the chunk's first row.
ALTER TABLE postrider.spool RENAME first_ordinal TO number;
ALTER TABLE postrider.spool RENAME row_count TO count;
-- A JSON array of the shapes of the chunk's rows.
ALTER TABLE postrider.spool RENAME relation TO relations;
ALTER TABLE postrider.spool RENAME read_at TO stored_at;

-- Rows in line 0 have not been routed yet, so they leave the other columns NULL.
-- A chunk of any other line has up to 64 messages, and bit n of a mask stands for message n.
ALTER TABLE postrider.spool
    DROP CONSTRAINT existing_rows_pkey,
    -- Of one key, a line with a higher number has the earlier messages.
    ADD line         bigint NOT NULL DEFAULT 0,
    -- What the line waits for, and in which sink. `destination` is a hash of the one that refuses.
    ADD cause        text,
    ADD sink         text,
    ADD destination  bigint,
    -- A hash of the config that routed the messages.
    ADD routing      bigint,
    -- The messages that are still to be sent, and those whose failure stands for several routes.
    ADD pending      bigint,
    ADD unrouted     bigint,
    -- The ids of the events' routes, and for each the mask of its messages.
    ADD routes       text[],
    ADD route_masks  bigint[],
    -- For each message, the hash of its key and any publishing id for a stream.
    ADD keys         bigint[],
    ADD sequences    bigint[],
    -- Covers LSN plus ordinal of each event that has other messages too, so that cleanup can find it.
    ADD shared_span  int8range,
    -- For each message, its position, commit time, relation and routes.
    ADD details      bytea,
    ADD bytes        bigint,
    ADD committed_at timestamptz,
    ADD PRIMARY KEY (slot, line, number);
ALTER TABLE postrider.spool
    ALTER details SET STORAGE EXTERNAL, ALTER relations SET STORAGE EXTERNAL,
    ALTER keys SET STORAGE PLAIN, ALTER sequences SET STORAGE PLAIN;
CREATE INDEX spool_shared_spans ON postrider.spool USING gist (shared_span) WHERE shared_span IS NOT NULL;
UPDATE postrider.spool SET relations = '[' || relations || ']';

ALTER TABLE postrider.checkpoints
    -- The highest publishing ids that streams have confirmed, and that have been spooled for them.
    ADD confirmed_sequence bigint NOT NULL DEFAULT 0,
    ADD spooled_sequence   bigint NOT NULL DEFAULT 0;

-- Whether the letter is known to stand for its own route alone. If not, it holds its key on all of its sink's.
ALTER TABLE postrider.dead_letters ADD is_for_one_route boolean NOT NULL DEFAULT false;
