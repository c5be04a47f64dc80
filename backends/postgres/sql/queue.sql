-- Returns the receipt, or no row if there is no such run.
CREATE OR REPLACE FUNCTION @schema@.send(_uid text, _key text, _new_digest text, _payload bytea, _hint text)
RETURNS TABLE (_position bigint, _digest text) LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
    _deleted boolean;
    _now bigint;
BEGIN
    SELECT deleted INTO _deleted FROM @schema@.runs WHERE number = _number AND uid = _uid FOR UPDATE;
    IF NOT FOUND OR _deleted THEN
        RETURN;
    END IF;
    SELECT position, digest INTO _position, _digest FROM @schema@.messages
    WHERE run::text || ' ' || key = @schema@.key_of(_number)::text || ' ' || _key;
    IF NOT FOUND THEN
        _now := @schema@.now_ms();
        _digest := _new_digest;
        UPDATE @schema@.runs SET
            inbox_length = inbox_length + 1,
            updated_at = greatest(updated_at, _now),
            due_at = CASE WHEN held THEN due_at ELSE least(due_at, _now) END
        WHERE number = _number RETURNING inbox_length INTO _position;
        INSERT INTO @schema@.messages (run, position, key, digest, payload)
        VALUES (@schema@.key_of(_number), _position, _key, _digest, _payload);
        PERFORM @schema@.hint(_hint);
    END IF;
    RETURN NEXT;
END $$;

-- The first row only says that the run exists.
CREATE OR REPLACE FUNCTION @schema@.read_inbox(_uid text, _after bigint, _limit bigint)
RETURNS TABLE (_position bigint, _key text, _digest text, _payload bytea) LANGUAGE plpgsql STABLE @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
BEGIN
    IF (SELECT NOT deleted FROM @schema@.runs WHERE number = _number AND uid = _uid) THEN
        RETURN NEXT;
        RETURN QUERY SELECT position, key, digest, payload FROM @schema@.messages
        WHERE run = @schema@.key_of(_number) AND position > _after AND position <= _after + _limit ORDER BY position;
    END IF;
END $$;

-- Finds the due runs first, and locks them afterwards. Locking the oldest of each definition would
-- hide from other workers more runs than this one takes.
CREATE OR REPLACE FUNCTION @schema@.claim(_definitions text[], _limit bigint, _lease_ms bigint)
RETURNS SETOF text LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _now bigint := @schema@.now_ms();
    _tried bigint[] := '{}';
    _oldest bigint[];
    _locked bigint[];
BEGIN
    WHILE _limit > 0 LOOP
        _oldest := ARRAY(
            SELECT due.number FROM unnest(_definitions) wanted, LATERAL (
                SELECT number, due_at FROM @schema@.runs
                WHERE definition = wanted AND due_at <= _now AND number <> ALL (_tried)
                ORDER BY due_at, number LIMIT _limit
            ) due
            ORDER BY due.due_at, due.number LIMIT _limit
        );
        EXIT WHEN cardinality(_oldest) = 0;
        _tried := _tried || _oldest;
        -- The coalesce keeps the index of due runs out of this plan.
        _locked := ARRAY(
            SELECT number FROM @schema@.runs
            WHERE number = ANY (_oldest) AND coalesce(due_at <= _now AND definition = ANY (_definitions), false)
            FOR UPDATE SKIP LOCKED
        );
        RETURN QUERY WITH taken AS (
            UPDATE @schema@.runs r SET token = token + 1, held = true, due_at = _now + _lease_ms
            WHERE number = ANY (_locked) RETURNING number, @schema@.describe(r) AS run
        )
        SELECT run FROM taken ORDER BY array_position(_oldest, number);
        _limit := _limit - cardinality(_locked);
    END LOOP;
END $$;

-- Returns the leased run, NULL if it is held, or no row if there is no such run.
CREATE OR REPLACE FUNCTION @schema@.claim_run(_id text, _lease_ms bigint)
RETURNS TABLE (_run text) LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _found record;
BEGIN
    SELECT number, held, due_at INTO _found FROM @schema@.runs WHERE id = _id AND NOT deleted FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF NOT _found.held OR _found.due_at <= @schema@.now_ms() THEN
        UPDATE @schema@.runs r SET token = token + 1, held = true, due_at = @schema@.now_ms() + _lease_ms
        WHERE number = _found.number RETURNING @schema@.describe(r) INTO _run;
    END IF;
    RETURN NEXT;
END $$;

-- The keys of _leases are a uid followed by a token. Returns a row for each lease that stands.
CREATE OR REPLACE FUNCTION @schema@.renew(_numbers bigint[], _leases jsonb, _lease_ms bigint)
RETURNS TABLE (_lease text, _inbox_length bigint) LANGUAGE plpgsql @planning@ AS $$
BEGIN
    RETURN QUERY UPDATE @schema@.runs SET due_at = @schema@.now_ms() + _lease_ms
    WHERE number = ANY (_numbers) AND held AND _leases ? (uid || token::text)
    RETURNING uid || token::text, inbox_length;
END $$;

-- An UPDATE that waited for a send is worked out again on the row that the send left, so it sees
-- that message.
CREATE OR REPLACE FUNCTION @schema@.release(_uid text, _token bigint, _seen bigint, _delay_ms bigint, _hint text)
RETURNS boolean LANGUAGE plpgsql @planning@ AS $$
BEGIN
    UPDATE @schema@.runs
    SET held = false, due_at = @schema@.now_ms() + CASE WHEN inbox_length > _seen THEN 0 ELSE _delay_ms END
    WHERE number = @schema@.number_of(_uid) AND uid = _uid AND held AND token = _token;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM @schema@.hint(_hint);
    RETURN true;
END $$;
