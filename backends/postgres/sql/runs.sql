CREATE OR REPLACE FUNCTION @schema@.get(_id text) RETURNS text LANGUAGE plpgsql STABLE @planning@ AS $$
BEGIN
    RETURN (SELECT @schema@.describe(r) FROM @schema@.runs r WHERE id = _id AND NOT deleted);
END $$;

CREATE OR REPLACE FUNCTION @schema@.get_by_uid(_uid text) RETURNS text LANGUAGE plpgsql STABLE @planning@ AS $$
BEGIN
    RETURN (SELECT @schema@.describe(r) FROM @schema@.runs r WHERE number = @schema@.number_of(_uid) AND uid = _uid);
END $$;

-- Returns a row for each member: 'new' with its uid, 'exists' with the run that has the id, or a
-- refusal.
CREATE OR REPLACE FUNCTION @schema@.create_runs(_news jsonb, _parents text[], _payloads bytea)
RETURNS TABLE (_member integer, _outcome text, _detail text, _now bigint) LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _parent_lengths jsonb := '{}';
    _made boolean[] := array_fill(false, ARRAY[jsonb_array_length(_news)]);
    _new jsonb;
    _length bigint;
BEGIN
    IF cardinality(_parents) > 0 THEN
        SELECT coalesce(jsonb_object_agg(uid, last_seq) FILTER (WHERE NOT deleted), '{}') INTO _parent_lengths
        FROM (
            SELECT uid, last_seq, deleted FROM @schema@.runs
            WHERE number = ANY (ARRAY(SELECT @schema@.number_of(unnest(_parents)))) ORDER BY number FOR UPDATE
        ) locked;
    END IF;
    _now := @schema@.now_ms();

    FOR _member, _detail IN
        -- Numbers are drawn in the group's order, before the sort by id. Known ids are left out
        -- here because ON CONFLICT would wait for whoever is writing to those runs, against the
        -- order of locks.
        WITH asked AS MATERIALIZED (
            SELECT n.*, nextval('@schema@.run_numbers') AS number
            FROM jsonb_to_recordset(_news) n (
                member integer, salt text, id text, definition text, status text, labels jsonb, lease_ms bigint,
                created_at bigint, parent_uid text, parent_seq bigint, key text, digest text, start integer, size integer
            )
            WHERE (SELECT true FROM @schema@.runs r WHERE r.id = n.id AND NOT r.deleted) IS NULL
                AND (n.parent_uid IS NULL OR n.parent_seq <= (_parent_lengths -> n.parent_uid)::bigint)
        ), made AS (
            INSERT INTO @schema@.runs (
                number, uid, id, definition, status, labels, parent_uid, parent_seq, created_at, updated_at,
                inbox_length, token, held, due_at
            )
            SELECT number, salt || lpad(to_hex(number), 12, '0'), id, definition, status, labels, parent_uid, parent_seq,
                coalesce(created_at, _now), _now, (key IS NOT NULL)::integer, (lease_ms IS NOT NULL)::integer,
                lease_ms IS NOT NULL, coalesce(_now + lease_ms, CASE WHEN key IS NOT NULL THEN _now END)
            FROM asked ORDER BY id COLLATE "C"
            ON CONFLICT (id) WHERE NOT deleted DO NOTHING
            RETURNING number, uid
        ), stored AS (
            SELECT * FROM asked JOIN made USING (number)
        ), first_messages AS (
            INSERT INTO @schema@.messages (run, position, key, digest, payload)
            SELECT @schema@.key_of(number), 1, key, digest, substr(_payloads, start + 1, size) FROM stored WHERE key IS NOT NULL
        )
        SELECT member, uid FROM stored
    LOOP
        _made[_member + 1] := true;
        _new := _news -> _member;
        IF _new ? 'parent_uid' THEN
            UPDATE @schema@.runs SET forks = forks + 1 WHERE number = @schema@.number_of(_new ->> 'parent_uid');
        END IF;
        IF _new ? 'hint' THEN
            PERFORM @schema@.hint(_new ->> 'hint');
        END IF;
        _outcome := 'new';
        RETURN NEXT;
    END LOOP;

    FOR _index IN 1 .. cardinality(_made) LOOP
        CONTINUE WHEN _made[_index];
        _member := _index - 1;
        _new := _news -> _member;
        _length := _parent_lengths -> (_new ->> 'parent_uid');
        SELECT @schema@.get(_new ->> 'id') INTO _detail;
        _outcome := CASE
            WHEN _detail IS NOT NULL THEN 'exists'
            WHEN _new ? 'parent_uid' AND _length IS NULL THEN 'no_parent'
            WHEN (_new -> 'parent_seq')::bigint > _length THEN 'past_parent'
            ELSE 'again'
        END;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.delete_run(_uid text, _hint text) RETURNS void LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
    _chain bigint[] := '{}';
    _next text := _uid;
    _run @schema@.runs;
BEGIN
    -- A purge climbs from fork to parent, against the order of locks, so the whole line is locked
    -- beforehand.
    WHILE _next IS NOT NULL LOOP
        _chain := _chain || @schema@.number_of(_next);
        SELECT parent_uid INTO _next FROM @schema@.runs WHERE number = @schema@.number_of(_next) AND uid = _next;
    END LOOP;
    PERFORM FROM @schema@.runs WHERE number = ANY (_chain) ORDER BY number FOR UPDATE;

    SELECT * INTO _run FROM @schema@.runs WHERE number = _number AND uid = _uid;
    IF NOT FOUND OR _run.deleted THEN
        RETURN;
    END IF;
    UPDATE @schema@.runs SET deleted = true, held = false, due_at = NULL WHERE number = _number RETURNING * INTO _run;
    DELETE FROM @schema@.messages WHERE run = @schema@.key_of(_number);

    WHILE _run.deleted AND _run.forks = 0 LOOP
        DELETE FROM @schema@.events WHERE run = @schema@.key_of(_run.number);
        DELETE FROM @schema@.chunks WHERE run = @schema@.key_of(_run.number);
        DELETE FROM @schema@.streams WHERE run = _run.number;
        DELETE FROM @schema@.dropped_streams WHERE run = _run.number;
        DELETE FROM @schema@.runs WHERE number = _run.number;
        EXIT WHEN _run.parent_uid IS NULL;
        UPDATE @schema@.runs SET forks = forks - 1 WHERE number = @schema@.number_of(_run.parent_uid)
        RETURNING * INTO _run;
    END LOOP;
    PERFORM @schema@.hint(_hint);
END $$;
