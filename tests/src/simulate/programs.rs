//! The programs under test. They use the library as anybody would.

use std::{collections::VecDeque, path::PathBuf, time::Duration};

use futures::FutureExt;
use sea_streamer::{
    Balance, CancellationToken, ConsumerOptions, ErrorKind, Guarantee, Health, OnFailure, Position,
    Processor, ProducerOptions, Registry, Result, Streamer, TaskOptions, Until,
    codec::Text,
    topology::{Application, Calls, Source, Topology},
};
use sea_streamer_tests::{
    history::{Event, Id},
    ledger,
};
use tokio::time::sleep;

use crate::journal::{self, record};

pub(crate) const LEASE: Duration = Duration::from_secs(2);
pub(crate) const WORDS: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// Writes `in`.
    Producer,
    /// Writes `left` and `right` together, aborts, and commits when it has been fenced.
    Transactor,
    /// A member of a group on `in` and `left`.
    Reader,
    /// A member of a work queue on `in`.
    Worker,
    /// Copies `in` to `copy` at least once, several messages at a time.
    Copier,
    /// Copies `in` to `out` exactly once.
    Relay,
    /// A topology that copies `in` to `seen`, repartitions it and counts it into `counts`, exactly once.
    Counter,
    /// The [ledger], on `in`.
    Ledger,
}

impl Role {
    pub(crate) const READING: [Self; 5] =
        [Self::Reader, Self::Worker, Self::Copier, Self::Relay, Self::Counter];

    pub(crate) fn is_topology(self) -> bool {
        matches!(self, Self::Counter | Self::Ledger)
    }

    pub(crate) fn group(self) -> String {
        format!("{self:?}s").to_lowercase()
    }

    /// The streams that it writes exactly once.
    pub(crate) fn exact_outputs(self) -> &'static [&'static str] {
        match self {
            Self::Relay => &["out"],
            Self::Counter => &["seen", "counts"],
            _ => &[],
        }
    }
}

/// The choices that a seed makes for all programs of a run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Style {
    pub(crate) shards: u32,
    pub(crate) has_transactor: bool,
    /// Whether the topology makes calls, and counts in a way that needs a repartitioning's records in order.
    pub(crate) minds_order: bool,
    /// The ledger's version that is deployed. Where there is one, no other program reads.
    pub(crate) version: Option<u8>,
}

/// One start of one program.
pub(crate) struct Program {
    pub(crate) role: Role,
    pub(crate) number: u32,
    pub(crate) style: Style,
    /// Whether it stops at the end of its input.
    pub(crate) is_finite: bool,
    pub(crate) registry: Registry,
    pub(crate) disk: PathBuf,
    pub(crate) health: Health,
    pub(crate) stop: CancellationToken,
}

pub(crate) fn word_of(id: Id) -> String {
    format!("word{}", (id.sender + id.number) % WORDS)
}

async fn pause(millis: std::ops::Range<u64>) {
    sleep(Duration::from_millis(fastrand::u64(millis))).await;
}

impl Program {
    pub(crate) async fn run(self) -> Result<()> {
        match self.role {
            Role::Producer => self.produce().await,
            Role::Transactor => {
                self.stop.run_until_cancelled(self.transact()).await.unwrap_or(Ok(()))
            }
            Role::Reader | Role::Worker => self.consume().await,
            Role::Copier | Role::Relay => {
                let is_slow = self.role == Role::Copier;
                let copy = self.processor().run(async |message, out| {
                    if is_slow {
                        pause(0..20).await;
                    }
                    out.send(message);
                    Ok(())
                });
                copy.await.map(drop)
            }
            Role::Counter | Role::Ledger => self.application().run().await.map(drop),
        }
    }

    /// The way on that a refusal names.
    pub(crate) async fn reset(&self) -> Result<()> {
        match self.role {
            Role::Counter => self.application().reset(Position::Earliest).await,
            _ => self.processor().reset(Position::Earliest).await,
        }
    }

    fn options(&self) -> ConsumerOptions {
        let options = ConsumerOptions::new().group(self.role.group()).lease(LEASE);
        if self.is_finite { options.until(Until::End) } else { options }
    }

    fn processor(&self) -> Processor {
        let processor = Processor::new().registry(self.registry.clone()).input("sim://input/in");
        let processor = processor
            .input_options(self.options())
            .health(&self.health)
            .shutdown_on(self.stop.clone());
        match self.role {
            Role::Relay => processor.output("sim://output/out").guarantee(Guarantee::ExactlyOnce),
            _ => processor.output("sim://safe/copy").concurrency(4),
        }
    }

    fn counting(&self) -> Topology {
        let topology = Topology::new();
        let ids = topology.stream(Source::new("sim://input/in", Text));
        ids.to("sim://output/seen", Text);
        let words = ids.key_by(|id: &String| word_of(id.parse().expect("an ID")));
        let counts = if self.style.minds_order {
            let look_up = async |id| {
                pause(0..30).await;
                Ok(id)
            };
            let words = words.map_async(Calls::at_once(3), look_up);
            words.aggregate("counts", 0_u64, |count, _| count + 1)
        } else {
            words.count("counts")
        };
        counts.to_stream().map(|count| count.to_string()).to("sim://output/counts", Text);
        topology
    }

    fn application(&self) -> Application {
        let application = match self.style.version {
            Some(version) => {
                Application::new(&ledger::topology(version, "sim://input/in", "sim://output/"))
                    .on_failure(OnFailure::DeadLetter("sim://output/rejected".into()))
                    .settle(Duration::from_secs(6))
                    .finish(self.is_finite)
            }
            None => Application::new(&self.counting()),
        };
        application
            .registry(self.registry.clone())
            .input_options(self.options())
            .guarantee(Guarantee::ExactlyOnce)
            .state_dir(&self.disk)
            .state_cache(1 << 20)
            .health(&self.health)
            .shutdown_on(self.stop.clone())
    }

    async fn produce(&self) -> Result<()> {
        let streamer = self.registry.connect("sim://input").await?;
        let options = ProducerOptions::new().health(&self.health);
        let options =
            if self.style.version.is_some() { options } else { options.shards(self.style.shards) };
        let producer = streamer.producer("in", options).await?;
        let (mut ids, mut pending) =
            ((0..).map(|number| Id { sender: self.number, number }), VecDeque::new());
        while !self.stop.is_cancelled() || !pending.is_empty() {
            pause(20..400).await;
            for id in
                ids.by_ref().take(if self.stop.is_cancelled() { 0 } else { fastrand::usize(1..4) })
            {
                record(Event::Send(id));
                pending.push_back((id, producer.send(id.record()).await?));
            }
            while let Some((id, delivery)) = pending.front_mut()
                && let Some(outcome) = delivery.now_or_never()
            {
                match outcome {
                    Ok(receipt) => record(Event::Receipt(*id, receipt.shard(), receipt.sequence())),
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {}
                    Err(_) => record(Event::Abort(*id)),
                }
                pending.pop_front();
            }
        }
        producer.close().await
    }

    async fn consume(&self) -> Result<()> {
        let (streamer, options) = (self.registry.connect("sim://input").await?, self.options());
        let (streams, options) = match self.role {
            Role::Worker => (&["in"][..], options.balance(Balance::Messages)),
            _ if self.style.has_transactor => (&["in", "left"][..], options),
            _ => (&["in"][..], options),
        };
        let mut consumer = streamer.consumer(streams, options.health(&self.health)).await?;
        loop {
            let next = consumer.next_batch(fastrand::usize(1..20), Duration::ZERO);
            let batch = match self.stop.run_until_cancelled(next).await {
                None | Some(Ok(None)) => {
                    return consumer.close().await.inspect_err(|error| {
                        error
                            .loss()
                            .inspect(|(shard, _)| journal::report_loss(Some(shard.index())));
                    });
                }
                Some(Ok(Some(batch))) => batch,
                Some(Err(error)) => {
                    let Some((shard, _)) = error.loss() else { return Err(error) };
                    journal::note(&error);
                    journal::report_loss(Some(shard.index()));
                    continue;
                }
            };
            for id in batch.iter().map(|message| Id::of(message).expect("an ID")) {
                if self.role == Role::Reader {
                    record(Event::Deliver(id));
                } else {
                    journal::note(format_args!("work on {id}"));
                    journal::with(|journal| journal.worked.push(id));
                }
            }
            pause(0..40).await;
            consumer.ack_all(batch.iter().rev());
        }
    }

    async fn transact(&self) -> Result<()> {
        let streamer = self.registry.connect("sim://input").await?;
        let open = async || loop {
            match streamer.open_task("joint", "only", TaskOptions::new()).await {
                Err(error) if error.is_retryable() => pause(100..200).await,
                opened => break opened,
            }
        };
        let mut task = open().await?;
        for id in (0..).map(|number| Id { sender: self.number, number }) {
            pause(200..900).await;
            let mut fenced = None;
            if fastrand::u8(..10) == 0 {
                fenced = Some(std::mem::replace(&mut task, open().await?));
            }
            record(Event::Begin(id));
            let is_fenced = fenced.is_some();
            let mut transaction = fenced.as_mut().unwrap_or(&mut task).begin();
            ["left", "right"]
                .iter()
                .try_for_each(|&stream| transaction.send(stream, id.record()))?;
            match transaction.commit().await {
                // What a fenced holder writes must never be read, whatever it is told.
                _ if is_fenced => record(Event::Abort(id)),
                Ok(_) => record(Event::Commit(id)),
                Err(error) => {
                    if error.kind() != ErrorKind::OutcomeUnknown {
                        record(Event::Abort(id));
                    }
                    task = open().await?;
                }
            }
        }
        Ok(())
    }
}
