//! Shows that seeking and memory on `sqlite://` do not grow with the number of messages.
//!
//! It needs about 3 GB of temporary disk.

use std::time::{Duration, Instant};

use sea_streamer::{
    BoxError, ConsumerOptions, Position, ProducerOptions, Record, SeaStreamer, Streamer, Timestamp,
};

const MILLION: u64 = 1_000_000;
const SEEKS: usize = 201;

/// Message number `n` has a timestamp of `n` milliseconds.
fn time_of(number: u64) -> Timestamp {
    Timestamp::from_millis(number as i64)
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    kibibytes.map_or("unknown".into(), |kibibytes| format!("{} MiB", kibibytes / 1024))
}

/// The median time from a seek to its first message.
async fn seek_time(
    streamer: &SeaStreamer,
    messages: u64,
    position: fn(u64) -> Position,
) -> Result<Duration, BoxError> {
    let mut consumer = streamer.consumer(&["bench"], ConsumerOptions::new()).await?;
    let (mut random, mut times) = (fastrand::Rng::with_seed(messages), Vec::new());
    for _ in 0..SEEKS {
        let (target, started) = (random.u64(0..messages), Instant::now());
        consumer.seek(position(target)).await?;
        let found = consumer.next().await?.ok_or("no message")?;
        times.push(started.elapsed());
        assert_eq!(found.sequence(), target.into());
    }
    times.sort();
    Ok(times[SEEKS / 2])
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let streamer =
        SeaStreamer::connect(&format!("sqlite://{}/bench.db", directory.path().display())).await?;
    let producer = streamer.producer("bench", ProducerOptions::new()).await?;

    println!(
        "| Messages | Written per second | Seek to a sequence | Seek to a time | Peak memory |"
    );
    println!("|---|---|---|---|---|");
    let mut sent = 0;
    for total in [1, 2, 5, 10].map(|millions| millions * MILLION) {
        let started = Instant::now();
        for number in sent..total {
            producer.send(Record::new(&[b'x'; 256]).with_timestamp(time_of(number))).await?;
        }
        producer.flush().await?;
        let rate = (total - sent) as f64 / started.elapsed().as_secs_f64() / 1000.0;
        sent = total;
        let by_sequence =
            seek_time(&streamer, total, |number| Position::Sequence(number.into())).await?;
        let by_time = seek_time(&streamer, total, |number| Position::Time(time_of(number))).await?;
        println!(
            "| {} million | {rate:.0}k | {by_sequence:.1?} | {by_time:.1?} | {} |",
            total / MILLION,
            peak_memory()
        );
    }
    Ok(producer.close().await?)
}
