CREATE TABLE streams (
    name TEXT PRIMARY KEY,
    identity TEXT NOT NULL,
    shards INTEGER NOT NULL,
    max_age_ms INTEGER,
    max_bytes INTEGER,
    max_messages INTEGER,
    compact INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE shards (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    stream TEXT NOT NULL,
    shard INTEGER NOT NULL,
    first INTEGER NOT NULL DEFAULT 0,
    next INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    newest INTEGER,
    UNIQUE (stream, shard)
);

-- The id is the shard's id times 2^40, plus the sequence.
CREATE TABLE log (
    id INTEGER PRIMARY KEY,
    timestamp INTEGER NOT NULL,
    key BLOB,
    headers TEXT,
    payload BLOB
);

CREATE VIEW messages AS
SELECT stream, shard, log.id - (shards.id << 40) AS sequence, timestamp, key, headers, payload
FROM shards CROSS JOIN log ON log.id >= shards.id << 40 AND log.id < (shards.id + 1) << 40;

-- No message before this sequence has a timestamp as high as this.
CREATE TABLE times (
    shard_id INTEGER NOT NULL,
    timestamp INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    PRIMARY KEY (shard_id, timestamp)
) WITHOUT ROWID;

-- When the messages from this sequence on were written, in streams with a greatest age.
CREATE TABLE arrivals (
    shard_id INTEGER NOT NULL,
    time INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    PRIMARY KEY (shard_id, time)
) WITHOUT ROWID;

-- The last message of each key, in compacted streams.
CREATE TABLE keys (
    shard_id INTEGER NOT NULL,
    key BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    PRIMARY KEY (shard_id, key)
) WITHOUT ROWID;

CREATE TABLE positions (
    shard_id INTEGER NOT NULL,
    group_name TEXT NOT NULL,
    next INTEGER NOT NULL,
    is_mirror INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (shard_id, group_name)
) WITHOUT ROWID;

CREATE TABLE members (
    group_name TEXT NOT NULL,
    member TEXT NOT NULL,
    presence TEXT NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (group_name, member)
) WITHOUT ROWID;

CREATE TABLE leases (
    shard_id INTEGER NOT NULL,
    group_name TEXT NOT NULL,
    member TEXT NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (shard_id, group_name)
) WITHOUT ROWID;

-- Messages before a work queue's position that are not acknowledged yet.
CREATE TABLE claims (
    shard_id INTEGER NOT NULL,
    group_name TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    member TEXT NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (shard_id, group_name, sequence)
) WITHOUT ROWID;

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    application TEXT NOT NULL,
    name TEXT NOT NULL,
    holder TEXT NOT NULL,
    version INTEGER NOT NULL DEFAULT 0,
    horizon INTEGER NOT NULL DEFAULT 0,
    UNIQUE (application, name)
);

-- A null value is a deleted row. Those up to the task's horizon have been removed.
CREATE TABLE task_rows (
    task_id INTEGER NOT NULL,
    key BLOB NOT NULL,
    value BLOB,
    version INTEGER NOT NULL,
    UNIQUE (task_id, key),
    UNIQUE (task_id, version)
);

CREATE INDEX deletions ON task_rows (task_id, version) WHERE value IS NULL;
