-- The backfills that have begun and not finished. Their rows are in line 0 of the spool, under the name
-- `backfill ID` in place of a slot's.
CREATE TABLE postrider.backfills (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot       text NOT NULL,
    -- The tables and the flags that choose its rows and messages. A command with the same ones resumes it.
    tables     text[] NOT NULL,
    flags      text NOT NULL,
    -- Raised by each command that takes it up. A save with an older one changes nothing.
    epoch      bigint NOT NULL DEFAULT 0,
    -- How many rows it has, and the WAL location before which they take their positions. NULL during the copy.
    total      bigint,
    start_lsn  pg_lsn,
    -- How many rows are before its watermark, and what is settled after that.
    sent       bigint NOT NULL DEFAULT 0,
    ahead      jsonb NOT NULL DEFAULT '{}',
    started_at timestamptz NOT NULL DEFAULT now()
);

-- A letter for only some routes or one queue does not stand for its event, which others may still lack.
CREATE OR REPLACE TRIGGER note_discard AFTER DELETE ON postrider.dead_letters FOR EACH ROW
    WHEN (OLD.request = 'discard' AND OLD.relation NOT LIKE '%"backfill":{"%')
    EXECUTE FUNCTION postrider.note_discard();
