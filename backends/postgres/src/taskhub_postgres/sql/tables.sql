CREATE TABLE {schema}.taskhub_format (version integer PRIMARY KEY, layout integer NOT NULL);

-- `record` is the whole job. The other columns repeat or override what queries need of it.
CREATE TABLE {schema}.jobs (
    -- A hash of the namespace. Numbers keep the index that every write changes small and quick.
    space     bigint NOT NULL,
    -- The job's rank, and a hash of its namespace and queue: see the function `line`.
    line      bigint NOT NULL,
    -- When a running job's lease ends, else `due`. Times are seconds since the epoch.
    at        float8 NOT NULL,
    due       float8 NOT NULL,
    priority  integer NOT NULL,
    lapses    integer NOT NULL,
    id        text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    queue     text COLLATE "C" NOT NULL,
    token     text COLLATE "C",
    record    bytea NOT NULL,
    -- A claim and a settle each add an entry beside the job's first, and should find room there.
    PRIMARY KEY (id, namespace) WITH (fillfactor = 45, deduplicate_items = off)
);
-- POSIX sorts as C does. Being another collation, it keeps a look-up by id off this index.
CREATE INDEX jobs_order ON {schema}.jobs (space, line, at, id COLLATE "POSIX")
    WITH (deduplicate_items = off);

-- The earliest `at` that each recent transaction gave to a job in each line: see `claim`.
CREATE TABLE {schema}.arrivals (
    queue_key bigint NOT NULL,
    xid       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    at        float8 NOT NULL,
    written   timestamptz NOT NULL DEFAULT clock_timestamp(),
    rank      integer NOT NULL
);
CREATE INDEX arrivals_order ON {schema}.arrivals (queue_key, xid);
-- Without this, a database that publishes all its tables would refuse to delete from this one.
ALTER TABLE {schema}.arrivals REPLICA IDENTITY FULL;

CREATE TABLE {schema}.keys (
    expires   float8,
    namespace text COLLATE "C" NOT NULL,
    key       text COLLATE "C" NOT NULL,
    value     bytea NOT NULL,
    PRIMARY KEY (namespace, key)
);
CREATE INDEX keys_expiry ON {schema}.keys (expires) WHERE expires IS NOT NULL;

-- Compressing a large value with LZ4 saves time. The default method takes longer than writing it.
DO $$
BEGIN
    EXECUTE 'ALTER TABLE {schema}.jobs ALTER record SET COMPRESSION lz4';
    EXECUTE 'ALTER TABLE {schema}.keys ALTER value SET COMPRESSION lz4';
EXCEPTION WHEN syntax_error OR feature_not_supported THEN  -- version 13, or built without LZ4
    ALTER TABLE {schema}.jobs ALTER record SET STORAGE EXTERNAL;
    ALTER TABLE {schema}.keys ALTER value SET STORAGE EXTERNAL;
END $$;

CREATE FUNCTION {schema}.clock() RETURNS float8 LANGUAGE sql VOLATILE AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- A line is one queue's jobs of one rank: 0 is running, 11 minus the priority is waiting,
-- 22 is failed, 23 succeeded and 24 cancelled.
CREATE FUNCTION {schema}.line(queue_key bigint, rank integer) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT (rank::bigint << 58) | queue_key
$$;

CREATE FUNCTION {schema}.rank(line bigint) RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT (line >> 58)::integer
$$;

CREATE FUNCTION {schema}.queue_key(line bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT line & ((1::bigint << 58) - 1)
$$;

CREATE FUNCTION {schema}.state(job {schema}.jobs, moment float8 DEFAULT {schema}.clock())
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN {schema}.rank(job.line) > 21
            THEN (ARRAY['failed', 'succeeded', 'cancelled'])[{schema}.rank(job.line) - 21]
        WHEN job.token IS NOT NULL AND job.at > moment THEN 'running'
        WHEN job.due > moment THEN 'scheduled'
        ELSE 'queued'
    END
$$;

-- The lines of these ranks that have jobs, with one seek for each.
CREATE FUNCTION {schema}.lines(_space bigint, lowest integer, highest integer)
RETURNS TABLE (line bigint, queue text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (line, queue) AS (
        SELECT {schema}.line(0, lowest) - 1, NULL::text COLLATE "C"
        UNION ALL
        SELECT next.* FROM found, LATERAL (
            SELECT job.line, job.queue FROM {schema}.jobs job
            WHERE job.space = _space AND job.line > found.line
                AND job.line < {schema}.line(0, highest + 1)
            ORDER BY job.line LIMIT 1
        ) next
    )
    SELECT * FROM found WHERE found.queue IS NOT NULL
$$;
