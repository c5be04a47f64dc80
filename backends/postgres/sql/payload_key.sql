-- key_of gives the value that stands for a run in the column `run` of events, messages and chunks.
-- Runs that execute at the same time have neighbouring numbers, so by number they would all write
-- to the last page of each index. The key spreads them over 64 places. It is chosen once for a
-- schema: one that 0.1.0 made has its rows under the plain number.
IF _found = 0 THEN
    CREATE FUNCTION @schema@.key_of(number bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
    AS 'SELECT ((number & 63) << 48) | number';
ELSIF pg_catalog.to_regproc('@schema@.key_of') IS NULL THEN
    CREATE FUNCTION @schema@.key_of(number bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
    AS 'SELECT number';
END IF;
