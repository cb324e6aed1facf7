//! Removing messages. SQLite reuses the freed pages, so a stream with a limit stops growing the file.

use sea_streamer_types::{StreamOptions, Timestamp};

use crate::{
    connection::Connection,
    database::Sql,
    failure::Outcome,
    log::{ROW_BYTES, Shard},
};

macro_rules! with_size {
    ($before:literal, $after:literal) => {
        concat!($before, "ifnull(length(key), 0) + ifnull(octet_length(headers), 0) + ifnull(length(payload), 0)", $after)
    };
}

impl Shard {
    /// Applies the limits, just after the messages from sequence `appended` on were written.
    pub(crate) fn retain(
        &mut self,
        db: &Connection,
        options: &StreamOptions,
        appended: i64,
    ) -> Outcome<()> {
        if let Some(count) = options.max_messages {
            self.trim(db, self.next - count as i64)?;
        }
        if let Some(age) = options.max_age {
            // By arrival, because a backfill carries old timestamps and must not vanish at once.
            let (now, oldest) = (Timestamp::now().as_millis(), Timestamp::ago(age).as_millis());
            db.run("DELETE FROM arrivals WHERE shard_id = ? AND time < ?", (self.id, oldest))?;
            db.run("INSERT OR IGNORE INTO arrivals VALUES (?, ?, ?)", (self.id, now, appended))?;
            let sql = "SELECT sequence FROM arrivals WHERE shard_id = ? ORDER BY time LIMIT 1";
            self.trim(db, db.value(sql, [self.id])?.unwrap_or(self.first))?;
        }
        let mut excess = options.max_bytes.map_or(0, |limit| self.bytes - limit as i64);
        if excess > 0 {
            let mut sizes = db.prepare_cached(with_size!(
                "SELECT id, ",
                " FROM log WHERE id >= ? AND id < ? ORDER BY id"
            ))?;
            // The newest message stays, however large.
            let mut oldest = sizes.query((self.row(self.first), self.row(self.next - 1)))?;
            let mut before = self.first;
            while excess > 0
                && let Some(row) = oldest.next()?
            {
                excess -= ROW_BYTES + row.get::<_, i64>(1)?;
                before = Self::sequence(row.get(0)?) + 1;
            }
            drop(oldest);
            self.trim(db, before)?;
        }
        Ok(())
    }

    pub(crate) fn trim(&mut self, db: &Connection, before: i64) -> Outcome<()> {
        let before = before.min(self.next);
        if before <= self.first {
            return Ok(());
        }
        self.remove(db, self.first, before)?;
        self.first = before;
        // The last entry at or before the cut stays, because it also speaks for what follows it.
        let sql = "DELETE FROM times WHERE shard_id = ?1 AND timestamp < (
                       SELECT max(timestamp) FROM times WHERE shard_id = ?1 AND timestamp < ifnull((
                           SELECT timestamp FROM times WHERE shard_id = ?1 AND sequence > ?2 ORDER BY timestamp LIMIT 1
                       ), 9e99))";
        db.run(sql, (self.id, before)).map(drop)
    }

    /// Makes the message that is being appended the only one of its key.
    pub(crate) fn supersede(&mut self, db: &Connection, key: &[u8]) -> Outcome<()> {
        if let Some(earlier) =
            db.value("SELECT sequence FROM keys WHERE shard_id = ? AND key = ?", (self.id, key))?
        {
            self.remove(db, earlier, earlier + 1)?;
        }
        db.run("REPLACE INTO keys VALUES (?, ?, ?)", (self.id, key, self.next)).map(drop)
    }

    fn remove(&mut self, db: &Connection, from: i64, before: i64) -> Outcome<()> {
        let rows = (self.row(from), self.row(before));
        let bytes = db
            .value(with_size!("SELECT sum(", ") FROM log WHERE id >= ? AND id < ?"), rows)?
            .unwrap_or(0);
        if db.value::<bool>("SELECT 1 FROM keys WHERE shard_id = ? LIMIT 1", [self.id])?.is_some() {
            let sql = "DELETE FROM keys WHERE shard_id = ? AND key IN (SELECT key FROM log WHERE id >= ? AND id < ?)";
            db.run(sql, (self.id, rows.0, rows.1))?;
        }
        self.bytes -=
            bytes + ROW_BYTES * db.run("DELETE FROM log WHERE id >= ? AND id < ?", rows)? as i64;
        Ok(())
    }
}
