//! Makes and removes a capture's publication, slot and snapshot.

use std::time::Duration;

use sea_streamer_sql::table::{no_primary_key, no_such_table, quoted};
use sea_streamer_types::{
    Error, ErrorKind, Position, Result, Sequence, ShardId, Timestamp, backend::Cursor,
};

use super::{
    BEGINNING, Captures, PREFIX,
    record::{Capture, CaptureName, KEY_COLUMNS},
    replication::{self, TEXT_SETTINGS},
};
use crate::{
    connection::{Columns, Connection},
    database::Database,
    failure,
    table::RESOLVED,
};

const WARN_OF_WAITING_AFTER: Duration = Duration::from_secs(10);

/// Holds the right to change one capture, until it is dropped.
pub(super) struct Setup<'a> {
    database: &'a Database,
    name: &'a CaptureName,
    pub(super) connection: Connection,
}

struct Table {
    oid: u32,
    /// Quoted, with its schema.
    name: String,
    key_columns: Vec<String>,
}

pub(super) async fn stored_position(captures: &Captures, name: &CaptureName) -> Result<Sequence> {
    let stored = captures.groups.positions(&name.group, &[ShardId::new(&name.table, 0)]).await?;
    Ok(stored.first().copied().flatten().map_or(BEGINNING, |at| at.next))
}

/// Sets a capture up for a group that is new, or has been reset to the beginning.
pub(super) async fn start_if_new(
    captures: &Captures,
    name: &CaptureName,
    from: Position,
) -> Result<()> {
    let setup = Setup::begin(&captures.database, name).await?;
    let table = setup.check_table().await?;
    let capture = Capture::load(&setup.connection, name).await?;
    let can_begin = capture.as_ref().is_some_and(|it| !it.was_reset && it.check(BEGINNING).is_ok());
    if stored_position(captures, name).await? == BEGINNING && !can_begin {
        setup.create_for(&table, capture.is_some() || from != Position::Latest).await?;
    }
    Ok(())
}

pub(super) async fn remove(database: &Database, name: &CaptureName) -> Result<()> {
    let setup = Setup::begin(database, name).await?;
    setup.drop_slot().await?;
    setup.connection.run(&format!("DROP PUBLICATION IF EXISTS {}", name.slot)).await?;
    setup
        .connection
        .query("DELETE FROM sea_streamer.captures WHERE slot = $1", &[&name.slot])
        .await
        .map(drop)
}

/// Ends the session that reads the slot, if there is one: that of a member who is dead, or has lost the table.
pub(super) async fn evict(connection: &Connection, name: &CaptureName) -> Result<()> {
    let sql = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = $1::text::name AND active";
    connection.query(sql, &[&name.slot]).await.map(drop)
}

fn refused(problem: String) -> Error {
    Error::new(ErrorKind::Unsupported, problem)
}

impl<'a> Setup<'a> {
    pub(super) async fn begin(database: &'a Database, name: &'a CaptureName) -> Result<Self> {
        let connection = database.connect_for_long().await?;
        connection
            .run("SET lock_timeout = 0; RESET enable_seqscan; SET row_security = off")
            .await?;
        // This ends a dead client's copying, and its lock, sooner. Not every system has it.
        _ = connection.run("SET client_connection_check_interval = '500ms'").await;
        connection.query("SELECT pg_advisory_lock(hashtextextended($1, 0))", &[&name.slot]).await?;
        Ok(Self { database, name, connection })
    }

    /// Refuses what cannot be captured, before anything is made that could hinder the table's own users.
    async fn check_table(&self) -> Result<Table> {
        let sql = format!(
            "SELECT c.oid, format('%I.%I', nspname, relname), {KEY_COLUMNS}, current_setting('wal_level') = 'logical',
                    relkind = 'r' AND relpersistence = 'p', relreplident = 'f',
                    relreplident IN ('d', 'f') OR relreplident = 'i' AND indisreplident, indimmediate,
                    pg_relation_size(nullif(reltoastrelid, 0)), has_table_privilege(c.oid, 'SELECT'),
                    EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND attnum = ANY (indkey)),
                    EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_index ON indrelid = c.oid AND indisprimary
             WHERE c.oid = {RESOLVED}"
        );
        let rows = self.connection.query(&sql, &[&self.name.table.as_str()]).await?;
        let row = rows.first().ok_or_else(|| no_such_table(&self.name.table))?;
        let table = Table { oid: row.at(0)?, name: row.at(1)?, key_columns: row.at(2)? };
        let (is, name) =
            (|column| row.at::<Option<bool>>(column).map(|it| it == Some(true)), &table.name);
        let full = format!("run ALTER TABLE {name} REPLICA IDENTITY FULL");
        let toasted = row.at::<Option<i64>>(8)?.filter(|_| is(5).is_ok_and(|is_full| !is_full));
        Err(if !is(3)? {
            refused("a capture needs wal_level = logical; run ALTER SYSTEM SET wal_level = logical, and restart the server".into())
        } else if !is(4)? {
            refused(format!("{name} is a view, or is unlogged or partitioned; capture a plain table, such as each partition"))
        } else if table.key_columns.is_empty() {
            no_primary_key(&self.name.table)
        } else if !is(7)? || is(10)? {
            refused(format!("the primary key of {name} is deferrable or generated, so its changes cannot be told by key"))
        } else if !is(6)? {
            refused(format!("the replica identity of {name} is not its primary key; {full}"))
        } else if toasted > Some(0) {
            refused(format!("{name} has large values, which an update leaves out if it does not change them; {full}"))
        } else if !is(9)? {
            let grant = format!("run GRANT SELECT ON {name} TO {}", quoted(&self.database.target.user));
            Error::new(ErrorKind::Unauthorized, format!("the user may not read {name}; {grant}"))
        } else {
            if is(11)? {
                tracing::warn!("the rows of tables that inherit from {name} are left out; capture each of them too");
            }
            if toasted.is_some() {
                tracing::warn!("capturing {name} will fail if an update leaves a value of over 2 kB unchanged; {full}");
            }
            return Ok(table);
        }
        .with_server(self.database.address().server()))
    }

    async fn drop_slot(&self) -> Result<()> {
        evict(&self.connection, self.name).await?;
        let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1::text::name";
        self.connection.query(sql, &[&self.name.slot]).await?;
        self.connection.run(&format!("DROP TABLE IF EXISTS {}", self.name.snapshot())).await
    }

    /// Starts the capture afresh, with a snapshot.
    pub(super) async fn create(&self) -> Result<()> {
        self.create_for(&self.check_table().await?, true).await
    }

    async fn create_for(&self, table: &Table, takes_snapshot: bool) -> Result<()> {
        let Self { database, name, connection } = self;
        let mut replication = replication::connect(database, connection.host, name, (0, 0)).await?;
        self.register().await?;
        self.drop_slot().await?;
        self.publish(table).await?;

        let snapshot = if takes_snapshot { "export" } else { "nothing" };
        let command = format!(
            "CREATE_REPLICATION_SLOT {} LOGICAL pgoutput (SNAPSHOT '{snapshot}')",
            name.slot
        );
        let mut creating = std::pin::pin!(replication.simple_query(&command));
        let created = match tokio::time::timeout(WARN_OF_WAITING_AFTER, &mut creating).await {
            Ok(created) => created,
            Err(_) => {
                tracing::warn!(
                    "the capture of {} waits for the server's open transactions to end",
                    table.name
                );
                creating.await
            }
        };
        let created = created.map_err(|error| replication::failure(database, error))?;
        let text = |column: usize| str::from_utf8(created.first()?.get(column)?.as_ref()?).ok();
        let start = text(1).and_then(|text| pgwire_replication::Lsn::parse(text).ok());
        let start = start
            .ok_or_else(|| failure::broken("the server named no position for the slot"))?
            .as_u64();
        let exported = text(2).filter(|it| it.chars().all(|c| c.is_ascii_hexdigit() || c == '-'));
        match exported {
            Some(exported) => connection
                .run(&format!(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{exported}'"
                ))
                .await?,
            None if takes_snapshot => {
                return Err(failure::broken("the server exported no snapshot"));
            }
            None => connection.run("BEGIN").await?,
        }
        self.complete(table, start, takes_snapshot).await?;
        connection.run("COMMIT").await?;

        // A position from before a restore may lie beyond the new start.
        let sql = "UPDATE sea_streamer.positions SET next = $3, cursor = $4
                   WHERE group_name = $1 AND shard_id IN (SELECT id FROM sea_streamer.shards WHERE stream = $2) AND (next >= $5 OR $6)";
        let first = if takes_snapshot { BEGINNING } else { Sequence::pair(start, 0) };
        let [group, stream] = [&*name.group, &*name.table].map(|name| format!("{PREFIX}{name}"));
        let (next, cursor) = (first.parts().0 as i64, Cursor::new(first, None).to_string());
        connection
            .query(sql, &[&group, &stream, &next, &cursor, &(start as i64), &!takes_snapshot])
            .await
            .map(drop)
    }

    /// Comes before the slot, so that deleting the group finds even one that a crash has left half made.
    async fn register(&self) -> Result<()> {
        let Self { name, connection, .. } = self;
        let [group, stream] = [&*name.group, &*name.table].map(|name| format!("{PREFIX}{name}"));
        connection
            .query("SELECT sea_streamer.create_stream($1, 1, NULL, NULL, NULL, false)", &[&stream])
            .await?;
        let sql = "WITH position AS (
                       INSERT INTO sea_streamer.positions AS p (shard_id, group_name, next, cursor)
                       SELECT id, $4, 0, '0-0' FROM sea_streamer.shards WHERE stream = $5
                       ON CONFLICT (shard_id, group_name) DO UPDATE SET next = 0, cursor = '0-0' WHERE p.next IS NULL)
                   INSERT INTO sea_streamer.captures (slot, table_name, group_name) VALUES ($1, $2, $3)
                   ON CONFLICT (slot) DO UPDATE SET start = NULL, has_snapshot = false, was_reset = false";
        connection
            .query(sql, &[&name.slot, &name.table.as_str(), &name.group, &group, &stream])
            .await
            .map(drop)
    }

    /// The publication has to be older than the slot.
    async fn publish(&self, table: &Table) -> Result<()> {
        let (slot, name, target) = (&self.name.slot, &table.name, &self.database.target);
        let sql = format!(
            "DROP PUBLICATION IF EXISTS {slot}; CREATE PUBLICATION {slot} FOR TABLE ONLY {name}"
        );
        self.connection.run(&sql).await.map_err(|error| match failure::code(&error) {
            Some(failure::NO_RIGHT) => error.context(format_args!(
                "cannot publish {name}; run GRANT CREATE ON DATABASE {} TO {1}, and grant the role that owns the table to {1}",
                quoted(&target.database),
                quoted(&target.user)
            )),
            _ => error,
        })
    }

    /// Copies the rows, and records that the capture is ready, in the transaction that has the snapshot.
    async fn complete(&self, table: &Table, start: u64, takes_snapshot: bool) -> Result<()> {
        let Self { name, connection, .. } = self;
        connection.run(&format!("LOCK TABLE ONLY {} IN ACCESS SHARE MODE", table.name)).await?;
        // A table that has been rewritten since the snapshot was taken would look empty in it.
        let sql = "SELECT relfilenode = pg_relation_filenode(oid) FROM pg_class WHERE oid = $1";
        if connection.value(sql, &[&table.oid]).await? != Some(true) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the table was rewritten while its capture began",
            ));
        }
        let sql = "SELECT attname::text, atttypid FROM pg_attribute
                   WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum";
        let columns = connection.query(sql, &[&table.oid]).await?;
        let columns = columns.iter().map(|row| Ok((row.at::<String>(0)?, row.at::<u32>(1)?)));
        let (names, types): (Vec<_>, Vec<_>) = columns.collect::<Result<_>>()?;
        let mut quiet_from = vec![start as i64, 0];
        if takes_snapshot {
            let (snapshot, columns) =
                (name.snapshot(), Vec::from_iter(names.iter().map(|it| quoted(it))).join(", "));
            let settings = TEXT_SETTINGS
                .map(|(name, value)| format!("SET LOCAL {name} = '{value}';"))
                .concat();
            let copy = format!(
                "{settings} CREATE TABLE {snapshot} AS SELECT row_number() OVER () - 1 AS number, ROW({columns})::text AS row FROM ONLY {};
                 ALTER TABLE {snapshot} ADD PRIMARY KEY (number)",
                table.name
            );
            connection.run(&copy).await?;
            let count = connection
                .value::<i64>(&format!("SELECT max(number) + 1 FROM {snapshot}"), &[])
                .await?;
            quiet_from = vec![start as i64 - 1, count.unwrap_or(0)];
        }
        let sql = "UPDATE sea_streamer.captures
                   SET start = $2, confirmed = $2, quiet_from = $3, has_snapshot = $4, snapshot_time = $5, snapshot_columns = $6,
                       snapshot_types = $7, key_columns = $8,
                       membership = (SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE pubname = slot::name)
                   WHERE slot = $1";
        let (start, now) = (start as i64, Timestamp::now().as_millis());
        connection
            .query(
                sql,
                &[
                    &name.slot,
                    &start,
                    &quiet_from,
                    &takes_snapshot,
                    &now,
                    &names,
                    &types,
                    &table.key_columns,
                ],
            )
            .await
            .map(drop)
    }
}
