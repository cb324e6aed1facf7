//! The programs under test. Each is a process, which ends in good order when its stdin does.

use std::{collections::VecDeque, path::PathBuf, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use sea_streamer::{
    CancellationToken, ConsumerOptions, ErrorKind, Guarantee, Processor, ProducerOptions,
    SeaStreamer, Streamer, Task, TaskOptions,
};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::history::{Event, Id, Recorder};

pub(crate) const READERS: &str = "readers";
pub(crate) const RELAYS: &str = "relays";
pub(crate) const LEASE: Duration = Duration::from_secs(3);
const SENDS_PER_SECOND: u32 = 20;

/// The streams' names. In a Redis cluster, those that transactions write need a hash tag.
pub(crate) struct Names {
    pub(crate) input: &'static str,
    pub(crate) output: &'static str,
    pub(crate) joint: [&'static str; 2],
}

impl Names {
    pub(crate) fn on(url: &str) -> Self {
        match url.starts_with("redis") {
            true => Self { input: "in", output: "{x}out", joint: ["{t}left", "{t}right"] },
            false => Self { input: "in", output: "out", joint: ["left", "right"] },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Role {
    Producer,
    Consumer,
    Relay,
    Transactor,
}

#[derive(clap::Args)]
pub(crate) struct Client {
    role: Role,
    /// The server, with at least one option.
    url: String,
    history: PathBuf,
    sender: u32,
    /// A producer's messages a second.
    rate: u32,
}

impl Client {
    #[tokio::main(flavor = "current_thread")]
    pub(crate) async fn run(self) -> Result<()> {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let (recorder, stop) = (Recorder::open(&self.history)?, CancellationToken::new());
        let at_the_end = stop.clone().drop_guard();
        std::thread::spawn(move || (std::io::stdin().lines().count(), at_the_end).0);
        match self.role {
            Role::Producer => self.produce(&recorder, &stop).await,
            Role::Consumer => {
                stop.run_until_cancelled(self.consume(&recorder)).await.unwrap_or(Ok(()))
            }
            Role::Transactor => {
                stop.run_until_cancelled(self.transact(&recorder)).await.unwrap_or(Ok(()))
            }
            Role::Relay => self.relay(stop).await,
        }
    }

    async fn produce(&self, recorder: &Recorder, stop: &CancellationToken) -> Result<()> {
        let mut url: sea_streamer::StreamUrl = self.url.parse()?;
        if url.scheme() == "kafka" {
            // With more, librdkafka can write a batch twice when a leader changes.
            url = url.with_option("max.in.flight", 1);
        }
        let streamer = sea_streamer::Registry::default().connect_url(url).await?;
        let producer =
            streamer.producer(Names::on(&self.url).input, ProducerOptions::new()).await?;
        let mut ticks = interval(Duration::from_secs(1) / SENDS_PER_SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut ids, mut pending) =
            ((0..).map(|number| Id { sender: self.sender, number }), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(self.sender.into());
        while !stop.is_cancelled() || !pending.is_empty() {
            ticks.tick().await;
            // Small and large batches take different paths.
            let count =
                if random.bool() { random.u32(1..4) } else { 2 * self.rate / SENDS_PER_SECOND };
            let batch: Vec<_> =
                ids.by_ref().take(if stop.is_cancelled() { 0 } else { count as usize }).collect();
            recorder.record(batch.iter().copied().map(Event::Send))?;
            for id in batch {
                pending.push_back((id, producer.send(id.record()).await?));
            }
            let mut outcomes = Vec::new();
            while let Some((id, delivery)) = pending.front_mut()
                && let Some(outcome) = tokio::task::unconstrained(delivery).now_or_never()
            {
                match outcome {
                    Ok(receipt) => {
                        outcomes.push(Event::Receipt(*id, receipt.shard(), receipt.sequence()))
                    }
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {}
                    Err(_) => outcomes.push(Event::Abort(*id)),
                }
                pending.pop_front();
            }
            recorder.record(outcomes)?;
        }
        Ok(producer.close().await?)
    }

    async fn consume(&self, recorder: &Recorder) -> Result<()> {
        let (streamer, names) = (SeaStreamer::connect(&self.url).await?, Names::on(&self.url));
        let options = ConsumerOptions::new().group(READERS).lease(LEASE);
        let mut consumer = streamer.consumer(&[names.input, names.joint[0]], options).await?;
        while let Some(batch) = consumer.next_batch(2000, Duration::from_millis(100)).await? {
            let ids = batch.iter().map(Id::of).collect::<Result<Vec<_>>>()?;
            recorder.record(ids.iter().copied().map(Event::Deliver))?;
            consumer.ack_all(&batch);
            if consumer.commit().await.is_ok() {
                recorder.record(ids.last().copied().map(Event::StorePosition))?;
            }
        }
        Ok(())
    }

    async fn relay(&self, stop: CancellationToken) -> Result<()> {
        let names = Names::on(&self.url);
        let url = |stream| self.url.replacen('?', &format!("/{stream}?"), 1);
        let processor = Processor::new().input(url(names.input)).output(url(names.output));
        let processor = processor.input_options(ConsumerOptions::new().group(RELAYS).lease(LEASE));
        let run = processor.guarantee(Guarantee::ExactlyOnce).shutdown_on(stop).run(
            async |message, out| {
                out.send(message);
                Ok(())
            },
        );
        Ok(run.await.map(drop)?)
    }

    /// Commits most transactions, aborts some, and tries some as a holder that has been fenced.
    async fn transact(&self, recorder: &Recorder) -> Result<()> {
        let (streamer, joint) =
            (SeaStreamer::connect(&self.url).await?, Names::on(&self.url).joint);
        let open = async || loop {
            match streamer
                .open_task("joint", "only", TaskOptions::new().stream(joint[0]).stream(joint[1]))
                .await
            {
                Err(error) if error.is_retryable() => sleep(Duration::from_millis(200)).await,
                opened => break opened,
            }
        };
        let (mut task, mut random) = (open().await?, fastrand::Rng::with_seed(self.sender.into()));
        for id in (0..).map(|number| Id { sender: self.sender, number }) {
            sleep(Duration::from_millis(50)).await;
            let mut fenced: Option<Task> = None;
            if random.u8(..30) == 0 {
                fenced = Some(std::mem::replace(&mut task, open().await?));
            }
            recorder.record([Event::Begin(id)])?;
            let is_fenced = fenced.is_some();
            let mut transaction = fenced.as_mut().unwrap_or(&mut task).begin();
            joint.iter().try_for_each(|&stream| transaction.send(stream, id.record()))?;
            if random.u8(..10) == 0 {
                transaction.abort();
                recorder.record([Event::Abort(id)])?;
                continue;
            }
            match transaction.commit().await {
                // What a fenced holder writes must never be read, whatever it is told.
                _ if is_fenced => recorder.record([Event::Abort(id)])?,
                Ok(_) => recorder.record([Event::Commit(id)])?,
                Err(error) => {
                    eprintln!("transaction {id}: {error:?}");
                    recorder.record(
                        (error.kind() != ErrorKind::OutcomeUnknown).then_some(Event::Abort(id)),
                    )?;
                    task = open().await?;
                }
            }
        }
        Ok(())
    }
}
