-- Writes wait while this waits for its lock, and while the index is built. The limits on the one
-- and on the table's size keep both well within the default lease.
SET LOCAL lock_timeout = '1s';

DO $index$
BEGIN
    -- IF NOT EXISTS would lock the table even when another process has just added the index.
    IF pg_catalog.to_regclass('@schema@.runs_by_status') IS NULL
        AND pg_catalog.pg_relation_size('@schema@.runs') < 256 * 1024 * 1024
    THEN
        CREATE INDEX runs_by_status ON @schema@.runs (status, definition, number) WHERE status <> '';
    END IF;
END $index$
