-- Each operation is one call of one function, and so one round trip and one transaction. They keep
-- these rules:
--
-- 1. A write locks its run's row first. Under READ COMMITTED each later statement then sees all
--    that the lock's earlier holders wrote, which a single statement would not.
-- 2. Rows are locked in the order of their numbers, and new ids are inserted after that, in their
--    own order.
-- 3. A session keeps a function's plans, which may date from empty tables. So no statement joins a
--    table, each condition fits one index only, and the settings in schema.py leave the planner no
--    scan but that index's.
-- 4. A refusal is returned, not raised, as it must not undo its neighbours. 'again' means that the
--    run changed between two looks at it, and nothing was written.

CREATE OR REPLACE FUNCTION @schema@.now_ms() RETURNS bigint LANGUAGE sql AS $$
    SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

CREATE OR REPLACE FUNCTION @schema@.number_of(uid text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT ('x' || right(uid, 12))::bit(48)::bigint
$$;

CREATE OR REPLACE FUNCTION @schema@.hint(_hint text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _hint IS NOT NULL THEN
        PERFORM pg_notify('@schema@', _hint);
    END IF;
END $$;

-- Locks the run if the lease stands.
CREATE OR REPLACE FUNCTION @schema@.fence(_uid text, _token bigint) RETURNS boolean LANGUAGE plpgsql @planning@ AS $$
BEGIN
    PERFORM FROM @schema@.runs
    WHERE number = @schema@.number_of(_uid) AND uid = _uid AND held AND token = _token FOR UPDATE;
    RETURN FOUND;
END $$;

-- Returns the fields of world.Run, in order. Being STABLE, it reads the streams in its caller's
-- snapshot.
CREATE OR REPLACE FUNCTION @schema@.describe(r @schema@.runs) RETURNS text LANGUAGE plpgsql STABLE @planning@ AS $$
BEGIN
    RETURN json_build_array(
        r.id, r.uid, r.definition, r.status, r.labels,
        CASE WHEN r.parent_uid IS NOT NULL THEN json_build_array(r.parent_uid, r.parent_seq) END,
        r.created_at, r.updated_at, r.last_seq,
        (SELECT coalesce(json_object_agg(name, length), '{}') FROM @schema@.streams WHERE run = r.number),
        r.inbox_length, r.acknowledged, r.token, r.held, r.due_at, r.deleted
    );
END $$;
