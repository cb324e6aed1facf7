//! What the server knows of one group's capture of one table.

use sea_streamer_types::{Result, Sequence, StreamName, Timestamp};

use super::BEGINNING;
use crate::{
    connection::{Columns, Connection},
    table::RESOLVED,
};

/// The names of the primary key's columns of the table `c`, in the order of a key's members.
pub(super) const KEY_COLUMNS: &str = "ARRAY(
    SELECT attname::text FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
    WHERE conrelid = c.oid AND contype = 'p' ORDER BY attname::text COLLATE \"C\")";

#[derive(Clone)]
pub(super) struct CaptureName {
    pub(super) group: String,
    pub(super) table: StreamName,
    /// Also that of its publication. It has only letters, digits and `_`, and so can stand in SQL.
    pub(super) slot: String,
}

impl CaptureName {
    pub(super) fn new(database: &str, group: &str, table: &StreamName) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(format!("{database}\n{group}\n{table}").as_bytes());
        let legal = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
        let readable: String = format!("{group}_{table}").chars().take(32).map(legal).collect();
        Self {
            group: group.to_owned(),
            table: table.clone(),
            slot: format!("sea_{readable}_{hash:016x}"),
        }
    }

    /// The table that has the snapshot.
    pub(super) fn snapshot(&self) -> String {
        format!("sea_streamer.{}", self.slot)
    }
}

#[derive(Clone)]
pub(super) struct Capture {
    /// The WAL position at which its changes begin.
    pub(super) start: u64,
    /// How far we have let the slot go.
    pub(super) confirmed: u64,
    /// No message lies between this and `confirmed`.
    pub(super) quiet_from: Sequence,
    pub(super) has_snapshot: bool,
    pub(super) was_reset: bool,
    pub(super) snapshot_time: Timestamp,
    /// Each with its type.
    pub(super) snapshot_columns: Vec<(String, u32)>,
    pub(super) key_columns: Vec<String>,
    /// How far the slot has gone, or why it cannot be read.
    pub(super) slot: Result<u64, &'static str>,
    pub(super) held_bytes: Option<u64>,
}

impl Capture {
    /// `None` unless it has been set up to the end.
    pub(super) async fn load(connection: &Connection, name: &CaptureName) -> Result<Option<Self>> {
        let sql = format!(
            "SELECT start, confirmed, quiet_from, has_snapshot, snapshot_time, snapshot_columns, snapshot_types, key_columns,
                    (confirmed_flush_lsn - '0/0')::int8, wal_status = 'lost', (pg_current_wal_lsn() - restart_lsn)::int8,
                    EXISTS (SELECT FROM pg_publication_rel WHERE oid = membership AND prrelid = c.oid), key_columns = {KEY_COLUMNS},
                    was_reset
             FROM sea_streamer.captures LEFT JOIN pg_replication_slots ON slot_name = slot::name, (SELECT {RESOLVED} AS oid) c
             WHERE slot = $2 AND start IS NOT NULL"
        );
        let rows = connection.query(&sql, &[&name.table.as_str(), &name.slot]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let number =
            |column| row.at::<Option<i64>>(column).map(|it| it.map(|it| it.max(0).unsigned_abs()));
        let slot = match (number(8)?, row.at(9)?, row.at(11)?, row.at(12)?) {
            (None, ..) => Err("its replication slot is gone"),
            (_, Some(true), ..) => {
                Err("its replication slot has lost WAL, by max_slot_wal_keep_size")
            }
            (_, _, false, _) => Err("the table has been replaced, or taken out of its publication"),
            (_, _, _, false) => Err("the table's primary key has changed"),
            (Some(confirmed), ..) => Ok(confirmed),
        };
        let quiet_from: Vec<i64> = row.at(2)?;
        let part = |place: usize| quiet_from.get(place).map_or(0, |it| it.unsigned_abs());
        Ok(Some(Self {
            start: number(0)?.unwrap_or(0),
            confirmed: number(1)?.unwrap_or(0),
            quiet_from: Sequence::pair(part(0), part(1)),
            has_snapshot: row.at(3)?,
            snapshot_time: Timestamp::from_millis(row.at(4)?),
            snapshot_columns: row
                .at::<Vec<String>>(5)?
                .into_iter()
                .zip(row.at::<Vec<u32>>(6)?)
                .collect(),
            key_columns: row.at(7)?,
            slot,
            was_reset: row.at(13)?,
            held_bytes: number(10)?,
        }))
    }

    pub(super) fn first_row(&self) -> Sequence {
        Sequence::pair(self.start.saturating_sub(1), 0)
    }

    /// Why reading from here would miss something, if it would. The server would go on from the slot's place
    /// without a word.
    pub(super) fn check(&self, from: Sequence) -> Result<(), &'static str> {
        let from = if from == BEGINNING { self.first_row() } else { from };
        let (slot, (position, _)) = (self.slot?, from.parts());
        if slot > self.confirmed.max(position) {
            Err("its replication slot has been advanced by another program")
        } else if from >= self.quiet_from
            || position >= self.confirmed
            || self.has_snapshot && from >= self.first_row()
        {
            Ok(())
        } else {
            Err("the group's capture has moved past this position, or was started again")
        }
    }
}
