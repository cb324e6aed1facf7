SET LOCAL search_path = sea_streamer;

CREATE TABLE version (version integer PRIMARY KEY);
INSERT INTO version VALUES (1);

-- A name that begins with a tab stands for a captured table, whose groups are kept like a stream's.
CREATE TABLE streams (
    name text PRIMARY KEY,
    identity text NOT NULL DEFAULT gen_random_uuid(),
    shards integer NOT NULL,
    max_age_ms bigint,
    max_bytes bigint,
    max_messages bigint,
    compact boolean NOT NULL DEFAULT false
);

-- A writer holds its shard's row until it commits, so sequences follow the order of commits.
CREATE TABLE shards (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stream text NOT NULL REFERENCES streams ON DELETE CASCADE,
    shard integer NOT NULL,
    first bigint NOT NULL DEFAULT 0,
    next bigint NOT NULL DEFAULT 0,
    bytes bigint NOT NULL DEFAULT 0,
    newest bigint,
    UNIQUE (stream, shard)
) WITH (fillfactor = 30);

-- Times are milliseconds since 1970. `newest` is the shard's highest timestamp as of the message's batch, and
-- `bytes_before` counts all that the shard has ever held. `digest` is that of the key, in compacted streams.
CREATE TABLE log (
    shard_id bigint NOT NULL,
    sequence bigint NOT NULL,
    timestamp bigint NOT NULL,
    newest bigint NOT NULL,
    written bigint NOT NULL,
    bytes_before bigint NOT NULL,
    digest bytea,
    key bytea,
    headers text,
    payload bytea,
    PRIMARY KEY (shard_id, sequence)
);
ALTER TABLE log ALTER payload SET STORAGE EXTERNAL;
CREATE INDEX ON log (shard_id, digest) WHERE digest IS NOT NULL;

CREATE VIEW messages AS
SELECT stream, shard, sequence,
       CASE WHEN abs(timestamp::numeric) < 1e14 THEN to_timestamp(timestamp / 1000.0) END AS timestamp,
       key, headers::json, payload
FROM shards JOIN log ON shard_id = shards.id;

CREATE TABLE outbox (
    stream text NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    timestamp bigint NOT NULL,
    key bytea,
    headers text,
    payload bytea,
    PRIMARY KEY (stream, id)
);

-- The first sequences that a producer's unsettled batches got, so that a retry writes nothing twice.
CREATE TABLE producers (
    name text PRIMARY KEY,
    last bigint NOT NULL DEFAULT 0,
    settled bigint NOT NULL DEFAULT 0,
    receipts jsonb NOT NULL DEFAULT '{}',
    seen timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 30);

-- A group's place in a shard and the lease on it share a row, so that one update checks and stores.
-- `mark` is 1 for a position that follows a checkpoint, and 2 once there has been one.
CREATE TABLE positions (
    shard_id bigint NOT NULL REFERENCES shards ON DELETE CASCADE,
    group_name text NOT NULL,
    next bigint,
    cursor text,
    mark integer NOT NULL DEFAULT 0,
    owner text,
    expires timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (shard_id, group_name)
) WITH (fillfactor = 50);

CREATE TABLE members (
    group_name text NOT NULL,
    member text NOT NULL,
    presence text NOT NULL,
    expires timestamptz NOT NULL,
    PRIMARY KEY (group_name, member)
);

-- Messages before a work queue's position that are not acknowledged yet.
CREATE TABLE claims (
    shard_id bigint NOT NULL,
    group_name text NOT NULL,
    sequence bigint NOT NULL,
    member text NOT NULL,
    expires timestamptz NOT NULL,
    deliveries bigint NOT NULL DEFAULT 1,
    PRIMARY KEY (shard_id, group_name, sequence)
);

CREATE TABLE tasks (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    application text NOT NULL,
    name text NOT NULL,
    holder text NOT NULL,
    version bigint NOT NULL DEFAULT 0,
    horizon bigint NOT NULL DEFAULT 0,
    UNIQUE (application, name)
) WITH (fillfactor = 50);

-- A null value is a deleted row. An index cannot hold a long key, so it has that one's digest.
CREATE TABLE task_rows (
    task_id bigint NOT NULL,
    version bigint NOT NULL,
    key bytea NOT NULL,
    value bytea,
    PRIMARY KEY (task_id, version)
);
CREATE UNIQUE INDEX ON task_rows (task_id, (CASE WHEN length(key) < 200 THEN key ELSE sha256(key) END));
CREATE INDEX ON task_rows (task_id, version) WHERE value IS NULL;

-- One group's capture of one table. `start` is null until its slot and snapshot are complete. The slot
-- is confirmed up to `confirmed` at most, and no message lies between `quiet_from` and there.
CREATE TABLE captures (
    slot text PRIMARY KEY,
    table_name text NOT NULL,
    group_name text NOT NULL,
    membership oid,
    key_columns text[],
    start bigint,
    confirmed bigint,
    quiet_from bigint[],
    has_snapshot boolean NOT NULL DEFAULT false,
    was_reset boolean NOT NULL DEFAULT false,
    snapshot_time bigint,
    snapshot_columns text[],
    snapshot_types oid[]
);

CREATE FUNCTION now_ms() RETURNS bigint LANGUAGE sql
RETURN floor(extract(epoch FROM clock_timestamp()) * 1000);

CREATE FUNCTION publish(stream text, payload bytea, key bytea DEFAULT NULL, headers jsonb DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF stream IS NULL OR octet_length(stream) NOT BETWEEN 1 AND 1024 OR stream ~ '[\x01-\x1f\x7f-\x9f]' THEN
        RAISE 'a stream''s name has from 1 to 1,024 bytes, and no control character' USING ERRCODE = '22023';
    ELSIF jsonb_typeof(headers) <> 'object' THEN
        RAISE 'headers are a JSON object' USING ERRCODE = '22023';
    ELSIF coalesce(length(payload), 0)::bigint + coalesce(length(key), 0)
          + coalesce(octet_length(headers::text), 0) > 128 << 20 THEN
        RAISE 'a message has at most 128 MiB' USING ERRCODE = '54000';
    END IF;
    INSERT INTO outbox (stream, timestamp, key, headers, payload)
    VALUES (stream, now_ms(), key,
            (SELECT json_agg(json_build_array(h.key, h.value)) FROM jsonb_each_text(headers) h), payload);
    -- Transactions that notify commit one at a time, and cannot be prepared. So only one at a time does
    -- it, and readers also look by themselves.
    IF current_setting('max_prepared_transactions') = '0' AND pg_try_advisory_xact_lock(1399153003, 1) THEN
        PERFORM pg_notify('sea_streamer', stream);
    END IF;
END $$;

CREATE FUNCTION publish(stream text, payload text, key text DEFAULT NULL, headers jsonb DEFAULT NULL)
RETURNS void LANGUAGE sql
RETURN publish(stream, convert_to(payload, 'UTF8'), convert_to(key, 'UTF8'), headers);

-- Returns false if the stream exists.
CREATE FUNCTION create_stream(stream_name text, shard_count integer, age bigint, size bigint, count bigint, compacted boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO streams (name, shards, max_age_ms, max_bytes, max_messages, compact)
    VALUES (stream_name, shard_count, age, size, count, compacted) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO shards (stream, shard) SELECT stream_name, generate_series(0, shard_count - 1);
    RETURN true;
END $$;

CREATE FUNCTION delete_stream(stream_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[] := ARRAY(SELECT id FROM shards WHERE stream = stream_name ORDER BY shard FOR UPDATE);
BEGIN
    DELETE FROM log WHERE shard_id = ANY (ids);
    DELETE FROM claims WHERE shard_id = ANY (ids);
    DELETE FROM streams WHERE name = stream_name;
END $$;

CREATE FUNCTION trim_shard(wanted bigint, before bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s shards;
BEGIN
    SELECT * INTO s FROM shards WHERE id = wanted FOR NO KEY UPDATE;
    before := least(before, s.next);
    IF before > s.first THEN
        DELETE FROM log WHERE shard_id = wanted AND sequence >= s.first AND sequence < before;
        UPDATE shards SET first = before WHERE id = wanted;
    END IF;
END $$;

-- Applies a stream's limits, just after the messages from `appended` on were written. The newest stays.
CREATE FUNCTION retain(wanted bigint, appended bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s shards;
    t streams;
    oldest bigint;
BEGIN
    SELECT * INTO s FROM shards WHERE id = wanted;
    SELECT * INTO t FROM streams WHERE name = s.stream;
    IF t.compact THEN
        DELETE FROM log WHERE ctid = ANY (ARRAY(
            SELECT unnest(ARRAY(
                SELECT ctid FROM log WHERE shard_id = wanted AND digest = latest.digest AND sequence + 0 < latest.sequence))
            FROM (SELECT digest, max(sequence) AS sequence FROM log
                  WHERE shard_id = wanted AND sequence >= appended GROUP BY digest) latest));
    END IF;
    oldest := now_ms() - t.max_age_ms;
    PERFORM trim_shard(wanted, coalesce((
        SELECT sequence FROM log
        WHERE shard_id = wanted AND sequence >= greatest(s.first, s.next - t.max_messages)
          AND coalesce(t.max_age_ms, t.max_bytes, t.max_messages) IS NOT NULL
          AND (written >= oldest OR sequence >= appended OR oldest IS NULL)
          AND (bytes_before >= s.bytes - t.max_bytes OR sequence = s.next - 1 OR t.max_bytes IS NULL)
        ORDER BY sequence LIMIT 1), 0));
END $$;

-- Appends runs of messages, each to one shard, and returns each run's first sequence. The runs come in the
-- order of their shards, which keeps writers from deadlocking. The last six arrays have an element for each message.
CREATE FUNCTION append(
    run_streams text[], run_shards integer[], run_counts integer[], run_bytes bigint[], run_newest bigint[],
    runs integer[], offsets bigint[], times bigint[], keys bytea[], header_texts text[], payloads bytea[]
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    found_row record;
    ids bigint[]; firsts bigint[] := '{}'; bases bigint[]; byte_bases bigint[]; newests bigint[];
    compacted boolean[]; limited integer[] := '{}';
    total integer := 0;
    run integer;
    arrival bigint;
BEGIN
    FOR run IN 1..cardinality(run_counts) LOOP
        UPDATE shards s
        SET next = next + run_counts[run], bytes = bytes + run_bytes[run], newest = greatest(newest, run_newest[run])
        FROM streams t WHERE s.stream = run_streams[run] AND s.shard = run_shards[run] AND t.name = s.stream
        RETURNING s.id, s.next, s.bytes, s.newest, t.compact,
                  t.compact OR coalesce(t.max_age_ms, t.max_bytes, t.max_messages) IS NOT NULL AS has_limits
        INTO found_row;
        IF NOT FOUND THEN
            RAISE 'stream % was deleted while being written', run_streams[run] USING ERRCODE = 'SS001';
        END IF;
        ids[run] := found_row.id;
        firsts[run] := found_row.next - run_counts[run];
        bases[run] := firsts[run] - total;
        byte_bases[run] := found_row.bytes - run_bytes[run];
        newests[run] := found_row.newest;
        compacted[run] := found_row.compact;
        total := total + run_counts[run];
        IF found_row.has_limits THEN
            limited := limited || run;
        END IF;
    END LOOP;
    arrival := now_ms();
    INSERT INTO log
    SELECT ids[m.r], bases[m.r] + m.place, m.time, newests[m.r], arrival, byte_bases[m.r] + m.before,
           CASE WHEN compacted[m.r] THEN sha256(m.key) END, m.key, m.headers, m.payload
    FROM (SELECT generate_series(0, total - 1) AS place, unnest(runs) AS r, unnest(offsets) AS before,
                 unnest(times) AS time, unnest(keys) AS key, unnest(header_texts) AS headers, unnest(payloads) AS payload) m;
    FOREACH run IN ARRAY limited LOOP
        PERFORM retain(ids[run], firsts[run]);
    END LOOP;
    RETURN firsts;
END $$;

-- What a batch got when it was written before; null if it is next. Any other batch is refused.
CREATE FUNCTION earlier_receipt(producer text, batch bigint, settled_batch bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    p producers;
BEGIN
    INSERT INTO producers (name) VALUES (producer) ON CONFLICT DO NOTHING;
    IF FOUND AND random() < 0.05 THEN
        DELETE FROM producers WHERE name IN (
            SELECT name FROM producers WHERE seen < now() - interval '7 days' FOR UPDATE SKIP LOCKED);
    END IF;
    SELECT * INTO p FROM producers WHERE name = producer FOR UPDATE;
    IF p.receipts ? batch::text THEN
        RETURN ARRAY(SELECT jsonb_array_elements(p.receipts -> batch::text)::bigint);
    ELSIF batch <> greatest(p.last, p.settled, settled_batch) + 1 THEN
        RAISE 'an earlier batch has to be written first' USING ERRCODE = 'SS004';
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION keep_receipt(producer text, batch bigint, settled_batch bigint, firsts bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    UPDATE producers
    SET last = batch, settled = greatest(settled, settled_batch), seen = now(),
        receipts = receipts - ARRAY(SELECT k FROM jsonb_object_keys(receipts) k WHERE k::bigint <= settled_batch)
                   || jsonb_build_object(batch::text, firsts)
    WHERE name = producer;
    RETURN firsts;
END $$;

CREATE FUNCTION take_from_outbox(stream_name text, ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    taken bigint;
BEGIN
    DELETE FROM outbox WHERE stream = stream_name AND id = ANY (ids);
    GET DIAGNOSTICS taken = ROW_COUNT;
    IF taken <> cardinality(ids) THEN
        RAISE 'another reader has moved these messages' USING ERRCODE = 'SS005';
    END IF;
END $$;

-- The first message whose timestamp is at least `wanted_time`, by bisecting on `newest`.
CREATE FUNCTION find_time(s shards, wanted_time bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := s.first;
    high bigint := s.next;
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high) / 2;
        IF (SELECT newest FROM log WHERE shard_id = s.id AND sequence >= middle ORDER BY sequence LIMIT 1) < wanted_time THEN
            low := middle + 1;
        ELSE
            high := middle;
        END IF;
    END LOOP;
    RETURN coalesce((SELECT sequence FROM log WHERE shard_id = s.id AND sequence >= low AND timestamp >= wanted_time
                     ORDER BY sequence LIMIT 1), s.next);
END $$;

-- The next messages of a shard: at least one if there is any, and no more once `size` bytes are reached.
-- As a subquery in the condition, the bound would be looked up again for each row.
CREATE FUNCTION page(wanted bigint, start bigint, count bigint, size bigint) RETURNS SETOF log LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT l.*
    FROM (SELECT bytes_before + size AS bound FROM log WHERE shard_id = wanted AND sequence >= start ORDER BY sequence LIMIT 1) b,
         LATERAL (SELECT * FROM (SELECT * FROM log WHERE shard_id = wanted AND sequence >= start ORDER BY sequence LIMIT count) r
                  WHERE bytes_before < bound OFFSET 0) l;
END;

-- Gives a work queue's member those messages before `stop` whose claim has run out, or else new ones.
CREATE FUNCTION claim(wanted bigint, queue text, worker text, lease_ms bigint, stop bigint, count bigint, size bigint)
RETURNS TABLE (message log, times_delivered bigint) LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + lease_ms * interval '1 ms';
    start bigint;
    s shards;
    c claims;
BEGIN
    FOR c IN SELECT * FROM claims WHERE shard_id = wanted AND group_name = queue AND sequence < stop AND expires <= now()
             ORDER BY sequence LIMIT count FOR UPDATE SKIP LOCKED LOOP
        SELECT * INTO message FROM log WHERE shard_id = wanted AND sequence = c.sequence;
        IF FOUND THEN
            UPDATE claims SET member = worker, expires = deadline, deliveries = deliveries + 1
            WHERE shard_id = wanted AND group_name = queue AND sequence = c.sequence RETURNING deliveries INTO times_delivered;
            RETURN NEXT;
            size := size - coalesce(length((message).payload), 0);
            EXIT WHEN size <= 0;
        ELSE
            -- One that is gone from inside the shard was superseded. One that was trimmed has to be reported first.
            DELETE FROM claims WHERE shard_id = wanted AND group_name = queue AND sequence = c.sequence
                                 AND sequence >= (SELECT first FROM shards WHERE id = wanted);
        END IF;
    END LOOP;
    IF times_delivered IS NOT NULL THEN
        RETURN;
    END IF;
    SELECT next INTO start FROM positions WHERE shard_id = wanted AND group_name = queue FOR NO KEY UPDATE;
    RETURN QUERY
    WITH extent AS (SELECT least(next, stop) AS last FROM shards WHERE id = wanted AND first <= start AND start < least(next, stop)),
    taken AS (SELECT l AS whole, l.sequence FROM extent, page(wanted, start, count, size) l WHERE l.sequence < extent.last),
    claimed AS (
        INSERT INTO claims (shard_id, group_name, sequence, member, expires)
        SELECT wanted, queue, sequence, worker, deadline FROM taken
        ON CONFLICT (shard_id, group_name, sequence) DO UPDATE SET member = worker, expires = deadline, deliveries = 1),
    moved AS (
        UPDATE positions SET next = coalesce((SELECT max(sequence) + 1 FROM taken), extent.last), cursor = NULL, mark = 0
        FROM extent WHERE shard_id = wanted AND group_name = queue)
    SELECT whole, 1::bigint FROM taken ORDER BY sequence;
END $$;

-- Changes one task's rows if its claim still holds, and returns the table's version.
CREATE FUNCTION commit_task(app text, task text, claimant text, revision bigint, remembered bigint, keys bytea[], row_values bytea[])
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    t tasks;
BEGIN
    SELECT * INTO t FROM tasks WHERE application = app AND name = task AND holder = claimant FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RAISE 'the task has a later holder' USING ERRCODE = 'SS002';
    ELSIF t.version <> revision THEN
        RAISE 'the task has another version' USING ERRCODE = 'SS003';
    ELSIF cardinality(keys) = 0 THEN
        RETURN t.version;
    END IF;
    DELETE FROM task_rows WHERE task_id = t.id AND version > t.horizon AND version <= revision - remembered AND value IS NULL;
    IF FOUND THEN
        t.horizon := revision - remembered;
    END IF;
    INSERT INTO task_rows SELECT t.id, revision + generate_series(1, cardinality(keys)), unnest(keys), unnest(row_values)
    ON CONFLICT (task_id, (CASE WHEN length(key) < 200 THEN key ELSE sha256(key) END))
    DO UPDATE SET version = excluded.version, value = excluded.value;
    UPDATE tasks SET version = revision + cardinality(keys), horizon = t.horizon WHERE id = t.id;
    RETURN revision + cardinality(keys);
END $$;

-- A plan that was made while a table was small must not go on scanning it.
DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = prolang
                   WHERE pronamespace = 'sea_streamer'::regnamespace AND lanname = 'plpgsql' LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = sea_streamer, pg_temp SET enable_seqscan = off '
                       'SET enable_bitmapscan = off SET jit = off', routine);
    END LOOP;
END $$;
