-- Events that wait for their `deliver_at`. Deleting a row before it is due cancels its event.
CREATE TABLE postrider.scheduled (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot           text NOT NULL,
    due_at         timestamptz NOT NULL CHECK (due_at > 'epoch' AND isfinite(due_at)),
    event_id       text NOT NULL,
    aggregate      text,
    key            text,
    type           text,
    -- The record, as in `dead_letters`.
    lsn            pg_lsn NOT NULL,
    ordinal        bigint NOT NULL,
    relation       text NOT NULL,
    tuple          bytea NOT NULL,
    -- The routes that have the event already. It is NULL until the first does.
    settled_routes text[]
);
CREATE INDEX scheduled_due ON postrider.scheduled (slot, due_at, id);
CREATE INDEX scheduled_partly_settled ON postrider.scheduled (lsn, ordinal) WHERE settled_routes IS NOT NULL;

-- A cancelled event counts as discarded, so that no recovery brings it back. The relay sets the variable
-- when it deletes events that it has dealt with.
CREATE TRIGGER note_cancelled AFTER DELETE ON postrider.scheduled
    FOR EACH ROW WHEN (current_setting('postrider.is_settling', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION postrider.note_discard();

-- A time as the relay reads it, whatever the caller's session has set.
CREATE FUNCTION postrider.time_value(value timestamptz) RETURNS bytea
LANGUAGE sql STABLE SET DateStyle = 'ISO' SET TimeZone = 'UTC'
RETURN postrider.tuple_value(value::text);

-- A function can't gain an argument, so `emit` is made anew and gets the old one's owner and grants.
ALTER FUNCTION postrider.emit RENAME TO emit_at_once;

CREATE FUNCTION postrider.emit(
    aggregate text DEFAULT NULL, key text DEFAULT NULL, type text DEFAULT NULL,
    payload anycompatible DEFAULT NULL::text, id text DEFAULT NULL, version integer DEFAULT NULL,
    correlation_id text DEFAULT NULL, causation_id text DEFAULT NULL, traceparent text DEFAULT NULL,
    headers jsonb DEFAULT NULL, slot text DEFAULT NULL, deliver_at timestamptz DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relay postrider.emit_keys := postrider.emit_key(slot);
    event_id text := coalesce(id, gen_random_uuid()::text);
    tuple bytea;
    written pg_lsn;
BEGIN
    -- Casting any other type could run its owner's code with this function's rights.
    IF pg_typeof(payload) NOT IN ('text'::regtype, 'varchar'::regtype, 'json'::regtype, 'jsonb'::regtype) THEN
        RAISE EXCEPTION 'the payload must be text, json or jsonb, not %', pg_typeof(payload)
            USING ERRCODE = 'datatype_mismatch';
    END IF;
    tuple := postrider.event_tuple(event_id, aggregate, key, type, version, correlation_id, causation_id,
        traceparent, headers, payload::text);
    IF deliver_at IS NOT NULL THEN
        -- A tuple begins with the number of its values.
        tuple := overlay(tuple PLACING int2send(11::smallint) FROM 1) || postrider.time_value(deliver_at);
    END IF;
    IF octet_length(tuple) > 16777216 THEN
        RAISE EXCEPTION 'the event has % bytes, and the limit is 16 MiB', octet_length(tuple)
            USING ERRCODE = 'program_limit_exceeded', HINT = 'Store the data elsewhere and emit a reference to it.';
    END IF;
    -- Format 1: the byte 1, a 16-byte proof, the tuple. The proof covers the transaction's id, so a
    -- copy of the message is worthless in any other transaction.
    written := pg_logical_emit_message(true, 'postrider:' || relay.slot, '\x01'::bytea || substr(
        sha256(relay.secret || xidsend(pg_current_xact_id()::xid) || sha256(tuple)), 1, 16) || tuple);
    RETURN event_id;
END
$$;
REVOKE ALL ON FUNCTION postrider.emit FROM PUBLIC;

DO $$
DECLARE
    old pg_proc := (SELECT p FROM pg_proc p WHERE oid = 'postrider.emit_at_once'::regproc);
    granted record;
BEGIN
    EXECUTE format('ALTER FUNCTION postrider.emit OWNER TO %s', old.proowner::regrole);
    EXECUTE format('ALTER FUNCTION postrider.time_value OWNER TO %s', old.proowner::regrole);
    FOR granted IN SELECT * FROM aclexplode(old.proacl) WHERE grantee <> old.proowner LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION postrider.emit TO %s %s',
            CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END,
            CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
    BEGIN
        DROP FUNCTION postrider.emit_at_once;
    EXCEPTION WHEN dependent_objects_still_exist THEN
        -- A user's rule or SQL-standard function is bound to it, and goes on calling it.
        NULL;
    END;
END
$$;
