-- Members are sorted by number, so width_bucket finds a row's member by binary search, and the
-- index scan locks in order. A member's head is {token, expected seq, position to acknowledge,
-- first payload, count of payloads}. Payload p is the bytes from _bounds[p] to _bounds[p + 1].
-- _changes holds all that is not a plain append. Returns NULL if all were stored, and else the
-- refusals by member.
CREATE OR REPLACE FUNCTION @schema@.append(
    _numbers bigint[], _uids text[], _heads bigint[], _bounds integer[], _payloads bytea, _changes jsonb
) RETURNS text LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _now bigint := @schema@.now_ms();
    _stored integer[];
    _change jsonb;
    _member integer;
BEGIN
    WITH advanced AS (
        UPDATE @schema@.runs
        SET last_seq = last_seq + _heads[width_bucket(number, _numbers)][5], updated_at = greatest(updated_at, _now)
        WHERE number = ANY (_numbers) AND held
            AND uid = _uids[width_bucket(number, _numbers)]
            AND token = _heads[width_bucket(number, _numbers)][1]
            AND last_seq = _heads[width_bucket(number, _numbers)][2]
            AND inbox_length >= _heads[width_bucket(number, _numbers)][3]
        RETURNING width_bucket(number, _numbers) AS member
    ), inserted AS (
        INSERT INTO @schema@.events (run, seq, token, payload)
        SELECT @schema@.key_of(_numbers[member]), _heads[member][2] + p - _heads[member][4] + 1, _heads[member][1],
            substr(_payloads, _bounds[p] + 1, _bounds[p + 1] - _bounds[p])
        FROM (
            SELECT member, generate_series(_heads[member][4], _heads[member][4] + _heads[member][5] - 1) AS p
            FROM advanced
        ) payloads
    )
    SELECT ARRAY(SELECT member FROM advanced) INTO _stored;

    FOR _index IN 0 .. coalesce(jsonb_array_length(_changes), 0) - 1 LOOP
        _change := _changes -> _index;
        _member := _change -> 'member';
        CONTINUE WHEN _member <> ALL (_stored);
        IF _heads[_member][3] > 0 THEN
            UPDATE @schema@.messages SET payload = NULL
            WHERE run = @schema@.key_of(_numbers[_member]) AND position <= _heads[_member][3]
                AND position > (SELECT acknowledged FROM @schema@.runs WHERE number = _numbers[_member]);
        END IF;
        IF _heads[_member][3] > 0 OR _change ?| '{status,labels,definition,seen}' THEN
            UPDATE @schema@.runs SET
                acknowledged = greatest(acknowledged, _heads[_member][3]),
                status = coalesce(_change ->> 'status', status),
                labels = coalesce(_change -> 'labels', labels),
                definition = coalesce(_change ->> 'definition', definition),
                held = NOT _change ? 'seen',
                due_at = CASE
                    WHEN NOT _change ? 'seen' THEN due_at
                    WHEN inbox_length > (_change -> 'seen')::bigint THEN _now
                    ELSE _now + (_change ->> 'delay_ms')::bigint
                END
            WHERE number = _numbers[_member];
        END IF;
        IF _change ? 'hint' THEN
            PERFORM @schema@.hint(_change ->> 'hint');
        END IF;
    END LOOP;

    IF cardinality(_stored) = cardinality(_numbers) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT json_object_agg(member, coalesce((
            SELECT CASE
                WHEN last_seq <> _heads[member][2] THEN 'wrong_seq'
                WHEN inbox_length < _heads[member][3] THEN 'past_inbox'
                ELSE 'again'
            END
            FROM @schema@.runs
            WHERE number = _numbers[member] AND uid = _uids[member] AND held AND token = _heads[member][1]
        ), 'lease_lost'))
        FROM generate_subscripts(_numbers, 1) member WHERE member <> ALL (_stored)
    );
END $$;

-- Appends a few events to one run and changes nothing else. It does less than append, and does not
-- say why it refuses.
CREATE OR REPLACE FUNCTION @schema@.append_plain(
    _number bigint, _uid text, _token bigint, _after bigint, VARIADIC _payloads bytea[]
) RETURNS boolean LANGUAGE plpgsql @planning@ AS $$
DECLARE
    _now bigint := @schema@.now_ms();
    _last bigint := _after + cardinality(_payloads);
BEGIN
    UPDATE @schema@.runs SET last_seq = _last, updated_at = greatest(updated_at, _now)
    WHERE number = _number AND uid = _uid AND held AND token = _token AND last_seq = _after;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    FOR _index IN 1 .. cardinality(_payloads) LOOP
        INSERT INTO @schema@.events (run, seq, token, payload)
        VALUES (@schema@.key_of(_number), _after + _index, _token, _payloads[_index]);
    END LOOP;
    RETURN true;
END $$;

-- The first row only says that the run exists.
CREATE OR REPLACE FUNCTION @schema@.read_events(_uid text, _after bigint, _limit bigint)
RETURNS TABLE (_seq bigint, _token bigint, _payload bytea) LANGUAGE plpgsql STABLE @planning@ AS $$
DECLARE
    _number bigint := @schema@.number_of(_uid);
BEGIN
    IF EXISTS (SELECT FROM @schema@.runs WHERE number = _number AND uid = _uid) THEN
        RETURN NEXT;
        RETURN QUERY SELECT seq, token, payload FROM @schema@.events
        WHERE run = @schema@.key_of(_number) AND seq > _after AND seq <= _after + _limit ORDER BY seq;
    END IF;
END $$;
