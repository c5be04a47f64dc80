CREATE OR REPLACE FUNCTION @schema@.is_dropped(_number bigint, _name text)
RETURNS boolean LANGUAGE plpgsql STABLE @planning@ AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.dropped_streams WHERE run = _number AND name = _name);
END $$;

-- Members are sorted by number. Payload p is the bytes from _bounds[p] to _bounds[p + 1].
-- Returns a row for each member, in order: its refusal, or NULL.
CREATE OR REPLACE FUNCTION @schema@.write_streams(_writes jsonb, _bounds integer[], _payloads bytea)
RETURNS TABLE (_refusal text) LANGUAGE plpgsql @planning@ AS $$
DECLARE
    w record;
    _number bigint;
    _stream @schema@.streams;
BEGIN
    FOR w IN
        SELECT * FROM jsonb_to_recordset(_writes)
            AS (uid text, token bigint, name text, after bigint, first integer, count integer, hint text)
    LOOP
        _number := @schema@.number_of(w.uid);
        _refusal := NULL;
        IF NOT @schema@.fence(w.uid, w.token) THEN
            _refusal := 'lease_lost';
        ELSE
            SELECT * INTO _stream FROM @schema@.streams WHERE run = _number AND name = w.name;
            _refusal := CASE
                WHEN NOT FOUND AND @schema@.is_dropped(_number, w.name) THEN 'dropped'
                WHEN _stream.closed THEN 'closed'
                WHEN coalesce(_stream.length, 0) <> w.after THEN 'wrong_position'
            END;
        END IF;
        IF _refusal IS NULL THEN
            INSERT INTO @schema@.streams (run, name, length, closed) VALUES (_number, w.name, w.after + w.count, false)
            ON CONFLICT (run, name) DO UPDATE SET length = excluded.length;
            INSERT INTO @schema@.chunks (run, name, position, token, payload)
            SELECT @schema@.key_of(_number), w.name, w.after + p - w.first + 1, w.token,
                substr(_payloads, _bounds[p] + 1, _bounds[p + 1] - _bounds[p])
            FROM generate_series(w.first, w.first + w.count - 1) p;
            PERFORM @schema@.hint(w.hint);
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- The first row holds the stream's state.
CREATE OR REPLACE FUNCTION @schema@.read_stream(_uid text, _name text, _after bigint, _limit bigint)
RETURNS TABLE (_position bigint, _token bigint, _payload bytea, _state text) LANGUAGE plpgsql STABLE @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
    _ended boolean;
BEGIN
    IF EXISTS (SELECT FROM @schema@.runs WHERE number = _number AND uid = _uid) THEN
        SELECT closed AND length <= _after + _limit INTO _ended FROM @schema@.streams
        WHERE run = _number AND name = _name;
        _state := CASE
            WHEN NOT FOUND AND @schema@.is_dropped(_number, _name) THEN 'dropped'
            WHEN _ended THEN 'ended'
            ELSE 'open'
        END;
        RETURN NEXT;
        RETURN QUERY SELECT position, token, payload, NULL FROM @schema@.chunks
        WHERE run = @schema@.key_of(_number) AND name = _name AND position > _after AND position <= _after + _limit ORDER BY position;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.close_stream(_uid text, _token bigint, _name text, _hint text)
RETURNS text LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
BEGIN
    IF NOT @schema@.fence(_uid, _token) THEN
        RETURN 'lease_lost';
    END IF;
    IF @schema@.is_dropped(_number, _name) THEN
        RETURN 'dropped';
    END IF;
    INSERT INTO @schema@.streams (run, name, length, closed) VALUES (_number, _name, 0, true)
    ON CONFLICT (run, name) DO UPDATE SET closed = true;
    PERFORM @schema@.hint(_hint);
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION @schema@.drop_stream(_uid text, _token bigint, _name text, _hint text)
RETURNS text LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
BEGIN
    IF NOT @schema@.fence(_uid, _token) THEN
        RETURN 'lease_lost';
    END IF;
    INSERT INTO @schema@.dropped_streams (run, name) VALUES (_number, _name) ON CONFLICT DO NOTHING;
    DELETE FROM @schema@.streams WHERE run = _number AND name = _name;
    DELETE FROM @schema@.chunks WHERE run = @schema@.key_of(_number) AND name = _name;
    PERFORM @schema@.hint(_hint);
    RETURN NULL;
END $$;
