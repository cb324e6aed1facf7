//! Baselines on rusqlite, in our schema and at our default durability.

use anyhow::Result;
use rusqlite::Connection;
use sea_streamer::Timestamp;
use serde::{Deserialize, Serialize};

use crate::job::{BATCH, Job, Tally};

/// As many as our producer commits together at most.
const TRANSACTION: usize = 8 * BATCH;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Produce,
    Consume,
}

pub(crate) fn run(program: Program, job: &Job) -> Result<()> {
    let db = Connection::open(job.address())?;
    db.execute_batch("PRAGMA synchronous = FULL")?;
    let stream = if program == Program::Produce { &job.output } else { &job.input };
    let shard: i64 =
        db.query_row("SELECT id FROM shards WHERE stream = ?", [stream], |row| row.get(0))?;
    if program == Program::Consume {
        let sql = "SELECT id, timestamp, key, headers, payload FROM log WHERE id >= ? AND id < ? ORDER BY id";
        let (mut select, mut tally) = (db.prepare(sql)?, Tally::default());
        let mut rows = select.query((shard << 40, (shard + 1) << 40))?;
        while let Some(row) = rows.next()? {
            let (id, time): (i64, i64) = (row.get(0)?, row.get(1)?);
            std::hint::black_box((id, time, row.get_ref(2)?, row.get_ref(3)?));
            tally.add(row.get_ref(4)?.as_blob()?);
        }
        return job.check(tally);
    }
    let (samples, mut next) = (job.payload.samples()?, 0);
    let (mut payloads, mut insert) =
        (job.payloads(&samples), db.prepare("INSERT INTO log VALUES (?, ?, NULL, NULL, ?)")?);
    while next < job.count as i64 {
        db.execute_batch("BEGIN IMMEDIATE")?;
        let now = Timestamp::now().as_millis();
        for payload in payloads.by_ref().take(TRANSACTION) {
            insert.execute((shard << 40 | next, now, payload))?;
            next += 1;
        }
        db.execute("UPDATE shards SET next = ? WHERE id = ?", (next, shard))?;
        db.execute_batch("COMMIT")?;
    }
    Ok(())
}
