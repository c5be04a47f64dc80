-- Times are milliseconds since the epoch. There are no foreign keys: their triggers would run for
-- every event, and each write holds the lock on its run's row already.

CREATE SEQUENCE @schema@.run_numbers MAXVALUE 281474976710655;

-- No index holds a column that a plain append changes, and pages keep room, so that its update is
-- heap-only. A claim steps over the dead entries of runs_due. By default, vacuum would allow more
-- of them the more runs there are.
CREATE TABLE @schema@.runs (
    number bigint PRIMARY KEY,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    last_seq bigint NOT NULL DEFAULT 0,
    inbox_length bigint NOT NULL,
    acknowledged bigint NOT NULL DEFAULT 0,
    token bigint NOT NULL,
    due_at bigint,
    parent_seq bigint,
    forks integer NOT NULL DEFAULT 0,  -- Direct forks that are not purged.
    held boolean NOT NULL,
    deleted boolean NOT NULL DEFAULT false,
    uid text COLLATE "C" NOT NULL,  -- 20 random hex digits, then the number in 12, so it needs no index of its own.
    id text COLLATE "C" NOT NULL,
    definition text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL,
    parent_uid text COLLATE "C",
    labels jsonb NOT NULL
) WITH (
    fillfactor = 70, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_scale_factor = 0, vacuum_index_cleanup = on
);

CREATE UNIQUE INDEX runs_by_id ON @schema@.runs (id) WHERE NOT deleted;
CREATE INDEX runs_due ON @schema@.runs (definition, due_at, number) WHERE due_at IS NOT NULL;
CREATE INDEX runs_by_parent ON @schema@.runs (parent_uid, number) WHERE parent_uid IS NOT NULL;
-- The condition is always true. Only listings state it, which keeps the index out of other plans.
CREATE INDEX runs_by_status ON @schema@.runs (status, definition, number) WHERE status <> '';
-- With fastupdate, all writers would append to one pending list, and every search would read it.
CREATE INDEX runs_by_label ON @schema@.runs USING gin (labels jsonb_path_ops) WITH (fastupdate = off)
WHERE labels <> '{}';

CREATE TABLE @schema@.events (
    run bigint,
    seq bigint,
    token bigint NOT NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (run, seq)
);

CREATE TABLE @schema@.messages (
    run bigint,
    position bigint,
    key text COLLATE "C" NOT NULL,
    digest text NOT NULL,
    payload bytea,
    PRIMARY KEY (run, position)
);

-- With (run, key), a plan made on an empty table may take either index for either search, and read
-- a whole inbox.
CREATE UNIQUE INDEX messages_by_key ON @schema@.messages ((run::text || ' ' || key));

CREATE TABLE @schema@.streams (
    run bigint,
    length bigint NOT NULL,
    closed boolean NOT NULL,
    name text COLLATE "C",
    PRIMARY KEY (run, name)
) WITH (fillfactor = 70);

-- Dropped streams have a table of their own, so that reading a run does not slow down as its
-- dropped streams add up.
CREATE TABLE @schema@.dropped_streams (
    run bigint,
    name text COLLATE "C",
    PRIMARY KEY (run, name)
);

CREATE TABLE @schema@.chunks (
    run bigint,
    position bigint,
    token bigint NOT NULL,
    name text COLLATE "C",
    payload bytea NOT NULL,
    PRIMARY KEY (run, name, position)
);

-- The default compression is slow enough to show in the time of a large append.
IF EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)) THEN
    ALTER TABLE @schema@.events ALTER payload SET COMPRESSION lz4;
    ALTER TABLE @schema@.messages ALTER payload SET COMPRESSION lz4;
    ALTER TABLE @schema@.chunks ALTER payload SET COMPRESSION lz4;
END IF;
