//! Baselines on tokio-postgres, each with two statements in flight; and the runs on users' tables.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use sea_streamer::{Timestamp, consumer, producer};
use sea_streamer_testkit::{servers::psql, unique_name};
use serde::{Deserialize, Serialize};
use tokio_postgres::{Client, NoTls, types::ToSql};

use crate::{
    job::{BATCH, Job, Tally},
    measure::{Measured, measure},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Produce,
    Consume,
    OursUpsert,
    Upsert,
    OursCapture,
    Recvlogical,
}

#[derive(Serialize, Deserialize)]
struct Row<'a> {
    id: i64,
    cents: i64,
    #[serde(borrow)]
    note: std::borrow::Cow<'a, str>,
}

/// A run on a table of its own.
pub(crate) async fn measure_run(program: Program, template: &Job) -> Result<Measured> {
    let (table, count) = (unique_name("t").replace('-', "_"), template.count);
    let job = Job {
        program: crate::job::Program::Postgres(program),
        output: table.clone(),
        ..template.clone()
    };
    let sql = |sql: String| psql(&job.server, &sql);
    sql(format!("CREATE TABLE {table} (id bigint PRIMARY KEY, cents bigint, note text)"));
    let mut command = job.command()?;
    if matches!(program, Program::OursCapture | Program::Recvlogical) {
        // Both read the slot that this makes.
        sql(format!("ALTER TABLE {table} REPLICA IDENTITY FULL"));
        consumer(&format!("{}&from=latest", capture_url(&job))).await?.close().await?;
        upsert(&job).await?;
    }
    if program == Program::Recvlogical {
        let slot =
            sql(format!("SELECT slot FROM sea_streamer.captures WHERE table_name = '{table}'"));
        command = Command::new(format!("{}/pg_recvlogical", std::env::var("POSTGRES_PROGRAMS")?));
        command.args(["-d", &job.server, "--start", "-S", &slot, "-F", "0", "-f", "/dev/null"]);
        command.args(["-o", "proto_version=1", "-o", &format!("publication_names={slot}")]);
        command.args(["-E", &sql("SELECT pg_current_wal_flush_lsn()".into())]);
    }
    sql("CHECKPOINT".into());
    let measured = measure(vec![command], None)?;
    let rows = sql(format!("SELECT count(*) FROM {table}"));
    ensure!(rows == count.to_string(), "{program:?} wrote {rows} rows of {count}");
    sql(format!(
        "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE database = current_database();
         SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database();
         DROP TABLE {table}"
    ));
    Ok(measured)
}

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    match program {
        Program::Produce => produce(job).await,
        Program::Consume => consume(job).await,
        Program::Upsert => upsert(job).await,
        Program::OursUpsert => {
            let sink =
                producer(&format!("postgres+table://{}/{}", job.address(), job.output)).await?;
            for row in rows(job, &job.payload.samples()?) {
                sink.send(row?).await?;
            }
            Ok(sink.close().await?)
        }
        Program::OursCapture | Program::Recvlogical => {
            let (mut changes, mut count) =
                (consumer(&format!("{}&until=end", capture_url(job))).await?, 0);
            while let Some(batch) = changes.next_batch(BATCH, Duration::ZERO).await? {
                count += batch.len();
                changes.ack_all(&batch);
            }
            ensure!(count == job.count, "{count} changes of {} arrived", job.count);
            Ok(changes.close().await?)
        }
    }
}

fn capture_url(job: &Job) -> String {
    format!("postgres+cdc://{}/{}?group=bench", job.address(), job.output)
}

fn rows<'a>(job: &Job, samples: &'a [Vec<u8>]) -> impl Iterator<Item = Result<Vec<u8>>> + use<'a> {
    let row = |(note, id)| {
        Ok(serde_json::to_vec(&Row { id, cents: id * 7, note: String::from_utf8_lossy(note) })?)
    };
    job.payloads(samples).zip(0..).map(row)
}

async fn connect(job: &Job) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(&job.server, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn shard_of(client: &Client, stream: &str) -> Result<i64> {
    Ok(client
        .query_one("SELECT id FROM sea_streamer.shards WHERE stream = $1", &[&stream])
        .await?
        .get(0))
}

/// Rows for each statement: about a mebibyte.
fn batch_of(samples: &[Vec<u8>]) -> usize {
    ((1 << 20) / samples[0].len().max(1)).clamp(1, 4 * BATCH)
}

async fn produce(job: &Job) -> Result<()> {
    let (client, samples) = (&connect(job).await?, job.payload.samples()?);
    let sql = "WITH shard AS (UPDATE sea_streamer.shards SET next = next + cardinality($3::bytea[]) WHERE id = $1 RETURNING next)
               INSERT INTO sea_streamer.log (shard_id, sequence, timestamp, newest, written, bytes_before, payload)
               SELECT $1, place, $2, $2, $2, place * 356, payload
               FROM (SELECT generate_series(next - cardinality($3), next - 1) AS place, unnest($3) AS payload FROM shard) m";
    let (insert, shard) = (&client.prepare(sql).await?, shard_of(client, &job.output).await?);
    let send = |payloads| async move {
        let values: [&(dyn ToSql + Sync); 3] = [&shard, &Timestamp::now().as_millis(), &payloads];
        client.execute(insert, &values).await.map(drop)
    };
    let batches = stream::iter(job.payloads(&samples)).chunks(batch_of(&samples));
    Ok(batches.map(send).buffered(job.in_flight()).try_collect().await?)
}

async fn consume(job: &Job) -> Result<()> {
    let (client, batch) = (&connect(job).await?, batch_of(&job.payload.samples()?));
    let sql = "SELECT sequence, timestamp, key, headers, payload FROM sea_streamer.log
               WHERE shard_id = $1 AND sequence >= $2 ORDER BY sequence LIMIT $3";
    client.batch_execute("SET enable_seqscan = off; SET enable_bitmapscan = off").await?;
    let (select, shard) = (&client.prepare(sql).await?, shard_of(client, &job.input).await?);
    let page = async |first: usize| {
        client.query(select, &[&shard, &(first as i64), &(batch as i64)]).await
    };
    let pages = stream::iter((0..job.count).step_by(batch)).map(page).buffered(job.in_flight());
    let (mut pages, mut tally) = (std::pin::pin!(pages), Tally::default());
    while let Some(page) = pages.try_next().await? {
        for row in page {
            std::hint::black_box((
                row.get::<_, i64>(0),
                row.get::<_, i64>(1),
                row.get::<_, Option<&[u8]>>(2),
            ));
            tally.add(row.get::<_, Option<&[u8]>>(4).context("no payload")?);
        }
    }
    job.check(tally)
}

/// It is given the same JSON as the sink.
async fn upsert(job: &Job) -> Result<()> {
    let (client, samples) = (&connect(job).await?, job.payload.samples()?);
    let sql = format!(
        "INSERT INTO {} SELECT unnest($1::int8[]), unnest($2::int8[]), unnest($3::text[])
         ON CONFLICT (id) DO UPDATE SET cents = excluded.cents, note = excluded.note",
        job.output
    );
    let insert = &client.prepare(&sql).await?;
    let send = async |batch: Vec<Result<Vec<u8>>>| {
        let batch = batch.into_iter().collect::<Result<Vec<_>>>()?;
        let row =
            |json| serde_json::from_slice(json).map(|row: Row<'_>| (row.id, row.cents, row.note));
        let (ids, cents, notes): (Vec<_>, Vec<_>, Vec<_>) =
            batch.iter().map(Vec::as_slice).map(row).collect::<Result<_, _>>()?;
        anyhow::Ok(client.execute(insert, &[&ids, &cents, &notes]).await.map(drop)?)
    };
    stream::iter(rows(job, &samples))
        .chunks(batch_of(&samples))
        .map(send)
        .buffered(job.in_flight())
        .try_collect()
        .await
}
