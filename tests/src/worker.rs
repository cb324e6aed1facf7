//! Programs for tests to kill and freeze at moments that the command cannot be held at.
//!
//! `test-worker hold URL` prints a message's payload and keeps it unacknowledged until a line comes
//! on stdin. Then it acknowledges, commits, prints `committed`, and closes at the end of stdin.
//!
//! `test-worker produce URL NAME` sends `NAME-0`, `NAME-1` and so on, and prints each once it has
//! its receipt.
//!
//! `test-worker fan-out IN IN OUT OUT` copies both inputs to both outputs.
//!
//! `test-worker freezing IN OUT STEP` is a relay that stops its own process during its first takeover:
//! before the `claim`, before it reads the `checkpoint`, or before its first `commit`.
//!
//! `test-worker churn URL` makes and drops as many consumers as each line of stdin says, on one thread.
//!
//! `test-worker totals IN OUT` counts the messages of each second, and `test-worker table IN OUT` keeps
//! the last for each key.
//!
//! `test-worker ledger VERSION IN PREFIX` runs that application, and logs when it is ready.

use anyhow::{Context, bail};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hold", url] => hold(url).await,
        ["commit-unaware", url] => commit_unaware(url).await,
        [kind @ ("totals" | "table"), input, output] => {
            use sea_streamer::{codec::*, topology::*};
            let (topology, second) =
                (Topology::new(), Windows::tumbling(std::time::Duration::from_secs(1)));
            let stream = topology.stream(Source::new(*input, Text));
            match *kind {
                "totals" => stream
                    .key_by(|_| "all")
                    .windowed(second.emit_on_close())
                    .count("totals")
                    .to(*output, Json),
                _ => stream.to_table("last").to_stream().map(|value| value.len()).to(*output, Json),
            }
            Ok(Application::new(&topology).run().await.map(drop)?)
        }
        ["ledger", version, input, prefix] => ledger(version.parse()?, input, prefix).await,
        ["churn", url] => churn(url).await,
        ["freezing", input, output, step] => freezing_relay(input, output, step).await,
        ["produce", url, name] => produce(url, name).await,
        ["fan-out", a, b, x, y] => {
            let processor = sea_streamer::Processor::new().input(*a).input(*b).concurrency(4);
            let run =
                processor.named_output("x", *x).named_output("y", *y).run(async |message, out| {
                    out.send_to("x", message);
                    tokio::task::yield_now().await;
                    out.send_to("y", message);
                    Ok(())
                });
            Ok(run.await.map(drop)?)
        }
        _ => bail!("unknown arguments"),
    }
}

async fn freezing_relay(input: &str, output: &str, step: &str) -> anyhow::Result<()> {
    use rustix::process::{Signal, getpid, kill_process};
    use sea_streamer::{Processor, Registry, SeaStreamer, StreamUrl};
    use sea_streamer_testkit::{Call, Faults};

    let mut awaited = match step {
        "claim" => vec![Call::OpenTask],
        "checkpoint" => vec![Call::Lookup, Call::OpenTask],
        "commit" => vec![Call::Transaction],
        _ => bail!("unknown step"),
    };
    let faults = Faults::new();
    faults.otherwise(move |call| {
        if awaited.pop_if(|next| *next == call).is_some() && awaited.is_empty() {
            _ = kill_process(getpid(), Signal::STOP);
        }
        None
    });
    let server = faults.wrap(&SeaStreamer::connect(output).await?);
    let registry = Registry::default()
        .register("output", move |_: StreamUrl| std::future::ready(Ok(server.clone())));
    let relay = Processor::new().registry(registry).input(input).output("output://server");
    let run = relay.run(async |message, out| {
        out.send(message);
        Ok(())
    });
    Ok(run.await.map(drop)?)
}

async fn ledger(version: u8, input: &str, prefix: &str) -> anyhow::Result<()> {
    let (topology, health) =
        (sea_streamer_tests::ledger::topology(version, input, prefix), sea_streamer::Health::new());
    let application = sea_streamer::topology::Application::new(&topology).health(&health);
    tokio::spawn(async move {
        while !health.is_ready() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        eprintln!("it is ready");
    });
    Ok(application.run().await.map(drop)?)
}

async fn hold(url: &str) -> anyhow::Result<()> {
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let mut consumer = sea_streamer::consumer(url).await?;
    println!("subscribed");
    let message = consumer.next().await?.context("no message")?;
    println!("{}", message.text()?);

    orders.next_line().await?;
    consumer.ack(&message);
    consumer.commit().await?;
    println!("committed");
    while orders.next_line().await?.is_some() {}
    Ok(consumer.close().await?)
}

/// On an order, leaves time to win back a lost shard, and commits without having heard of the loss.
async fn commit_unaware(url: &str) -> anyhow::Result<()> {
    use sea_streamer::{backend::*, *};
    let backend = SeaStreamer::connect(url).await?.backend();
    let subscription = Subscription::of(&*backend, ConsumerOptions::new())?;
    backend.shard_counts(&subscription.streams, None).await?;
    let shard = ShardId::new(subscription.streams[0].clone(), 0);
    let start = backend.locate(std::slice::from_ref(&shard), Position::Earliest).await?[0];
    let mut membership = backend.join(&subscription).await?;
    membership.offer(std::slice::from_ref(&shard)).await?;
    println!("{:?}", membership.changed().await?);

    BufReader::new(tokio::io::stdin()).lines().next_line().await?;
    tokio::time::sleep(subscription.lease_or_default()).await;
    println!("{}", membership.commit(&[(shard, start)]).await?);
    println!("{:?}", membership.changed().await?);
    println!("{:?}", membership.changed().await?);
    Ok(membership.leave().await?)
}

async fn produce(url: &str, name: &str) -> anyhow::Result<()> {
    let producer = sea_streamer::producer(url).await?;
    for round in 0..100_000 {
        let payloads: Vec<_> = (0..10).map(|n| format!("{name}-{}", round * 10 + n)).collect();
        for payload in &payloads {
            producer.send(payload).await?;
        }
        producer.flush().await?;
        print!("{}", payloads.join("\n") + "\n");
    }
    Ok(())
}

async fn churn(url: &str) -> anyhow::Result<()> {
    use sea_streamer::{ConsumerOptions, Mode, Position, Streamer};

    let (sender, mut orders) = tokio::sync::mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lines().try_for_each(|line| sender.blocking_send(line))
    });
    let streamer = sea_streamer::SeaStreamer::connect(url).await?;
    streamer.describe_stream(&streamer.url_stream()?).await?;
    println!("connected");
    while let Some(count) = orders.recv().await {
        let one = async |number: u32| {
            let (options, group) =
                (ConsumerOptions::new(), sea_streamer_testkit::unique_name("group"));
            let options = match number % 3 {
                0 => options.from(Position::Earliest),
                1 => options.group(group).mode(Mode::Resumable),
                _ => options.group(group),
            };
            let mut consumer = streamer.url_consumer(options).await?;
            let message = consumer.next().await?.context("no message")?;
            consumer.ack(&message);
            anyhow::Ok(())
        };
        futures::future::try_join_all((0..count?.parse()?).map(one)).await?;
        println!("dropped");
    }
    Ok(())
}
