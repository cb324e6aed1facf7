//! Baselines on redis-rs. Each keeps two pipelines in flight, or reads a page ahead.

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use redis::{
    AsyncConnectionConfig, Pipeline, Value, aio::MultiplexedConnection as Connection, cmd,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::job::{BATCH, Job, LATENCY_SAMPLES, Stopwatch, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Produce,
    Consume,
    ConsumeInGroup,
    Relay,
    Latency,
    ThreadedLatency,
}

/// Each entry's ID and payload.
type Page = Vec<(Vec<u8>, Vec<u8>)>;

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    let (client, samples) = (redis::Client::open(&*job.server)?, job.payload.samples()?);
    let patient = AsyncConnectionConfig::new().set_response_timeout(None);
    let mut control = client.get_multiplexed_async_connection_with_config(&patient).await?;
    let reading = client.get_multiplexed_async_connection_with_config(&patient).await?;
    // A mebibyte at a time is faster than more.
    let batch = BATCH.min((1 << 20) / samples[0].len().max(1)).max(1);
    // Each read needs the previous one's last ID, so only a larger page makes up for a delay.
    let (page, mut tally) = (if job.is_distant { 32 * batch } else { batch }, Tally::default());
    match program {
        Program::Produce => {
            let mut payloads = job.payloads(&samples);
            let pipelines = std::iter::from_fn(|| {
                Some(xadd(&job.output, payloads.by_ref().take(batch))).filter(|p| !p.is_empty())
            });
            return send(&control, job, stream::iter(pipelines.map(Ok))).await;
        }
        Program::Consume => {
            let mut pages = std::pin::pin!(read(reading, job, page, None));
            while let Some(page) = pages.try_next().await? {
                page.iter().for_each(|(_, payload)| tally.add(payload));
            }
        }
        Program::ConsumeInGroup => {
            cmd("XGROUP")
                .arg(&["CREATE", &job.input, &job.output, "0"])
                .exec_async(&mut control)
                .await?;
            let acks = read(reading, job, page, Some(job.output.clone())).map_ok(|page| {
                let mut ack = Pipeline::new();
                ack.cmd("XACK").arg(&job.input).arg(&job.output);
                for (id, payload) in &page {
                    tally.add(payload);
                    ack.arg(id);
                }
                ack
            });
            send(&control, job, acks).await?;
        }
        Program::Relay => {
            let copy = |page: Page| xadd(&job.output, page.iter().map(|(_, payload)| &payload[..]));
            return send(&control, job, read(reading, job, page, None).map_ok(copy)).await;
        }
        Program::Latency | Program::ThreadedLatency => {
            return latency(control, reading, job.output.clone(), samples[0].clone()).await;
        }
    }
    job.check(tally)
}

fn xadd<'a>(key: &str, payloads: impl Iterator<Item = &'a [u8]>) -> Pipeline {
    let mut pipeline = Pipeline::with_capacity(BATCH);
    for payload in payloads {
        pipeline.cmd("XADD").arg(key).arg("*").arg("msg").arg(payload);
    }
    pipeline
}

async fn send(
    connection: &Connection,
    job: &Job,
    pipelines: impl Stream<Item = Result<Pipeline>>,
) -> Result<()> {
    let sending = pipelines.map_ok(|pipeline| {
        let mut connection = connection.clone();
        async move { Ok(pipeline.exec_async(&mut connection).await?) }
    });
    sending.try_buffered(job.in_flight()).try_collect().await
}

fn read(
    mut connection: Connection,
    job: &Job,
    batch: usize,
    group: Option<String>,
) -> impl Stream<Item = Result<Page>> + use<> {
    let (key, (pages, mut ahead)) = (job.input.clone(), mpsc::channel(2));
    tokio::spawn(async move {
        let mut after = b"0".to_vec();
        loop {
            let mut read = cmd(if group.is_some() { "XREADGROUP" } else { "XREAD" });
            match &group {
                Some(group) => read
                    .arg(&["GROUP", group, "only", "COUNT"])
                    .arg(batch)
                    .arg(&["STREAMS", &key, ">"]),
                None => read.arg("COUNT").arg(batch).arg("STREAMS").arg(&key).arg(&after),
            };
            let page =
                read.query_async(&mut connection).await.map_err(Into::into).and_then(entries);
            match page.as_ref().map(|page| page.last()) {
                Ok(None) => return Ok(()),
                Ok(Some((last, _))) => after.clone_from(last),
                Err(_) => return pages.send(page).await,
            }
            pages.send(page).await?;
        }
    });
    stream::poll_fn(move |cx| ahead.poll_recv(cx)).fuse()
}

/// Takes the values apart by hand, which is quicker than the typed reply with its maps.
fn entries(reply: Value) -> Result<Page> {
    let list = |value: Option<Value>| match value {
        Some(Value::Array(values)) => Ok(values),
        other => bail!("{other:?} is no list"),
    };
    if reply == Value::Nil {
        return Ok(Vec::new());
    }
    let entry = |entry| {
        let mut parts = list(Some(entry))?;
        match (list(parts.pop())?.pop(), parts.pop()) {
            (Some(Value::BulkString(payload)), Some(Value::BulkString(id))) => Ok((id, payload)),
            _ => bail!("that is no entry"),
        }
    };
    list(list(list(Some(reply))?.pop())?.pop())?.into_iter().map(entry).collect()
}

async fn latency(
    mut writing: Connection,
    mut reading: Connection,
    key: String,
    payload: Vec<u8>,
) -> Result<()> {
    let watch = std::sync::Arc::new(Stopwatch::start());
    let (stamper, target) = (watch.clone(), key.clone());
    let sending = tokio::spawn(async move {
        let mut ticks = Stopwatch::ticks();
        for _ in 0..LATENCY_SAMPLES {
            ticks.tick().await;
            cmd("XADD")
                .arg(&[&target, "*", "msg"])
                .arg(stamper.stamped(&payload))
                .exec_async(&mut writing)
                .await?;
        }
        anyhow::Ok(())
    });
    let receiving = tokio::spawn(async move {
        let (mut ages, mut after) = (Vec::new(), b"0".to_vec());
        while ages.len() < LATENCY_SAMPLES {
            let reply = cmd("XREAD")
                .arg(&["BLOCK", "5000", "STREAMS", &key])
                .arg(&after)
                .query_async(&mut reading)
                .await?;
            let mut page = entries(reply)?;
            page.iter()
                .try_for_each(|(_, payload)| watch.age(payload).map(|age| ages.push(age)))?;
            after = page.pop().context("no message")?.0;
        }
        anyhow::Ok(ages)
    });
    sending.await??;
    Stopwatch::report(receiving.await??);
    Ok(())
}
