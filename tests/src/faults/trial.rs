//! One run: start servers and clients, inflict faults, let everything settle, and check.

use std::{
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use sea_streamer::{ConsumerOptions, GroupInfo, SeaStreamer, StreamOptions, Streamer, Until};
use tokio::runtime::Runtime;

use crate::{
    Settings,
    check::{Contents, Streams, Verdict, check},
    client::{LEASE, Names, READERS, RELAYS},
    crew::{Crew, ROLES},
    history::{Event, History, Id},
    system::{Fault, Kind, System},
};

const SHARDS: u32 = 4;
/// How long clients may make no progress on healthy servers.
const PATIENCE: Duration = Duration::from_secs(180);
/// Paces the producers so that the messages last about as long as the faults.
const SECONDS_PER_FAULT: u32 = 4;

struct Trial {
    crew: Crew,
    system: System,
    history: History,
}

pub(crate) fn run(kind: Kind, settings: &Settings, directory: &Path) -> Result<Verdict> {
    let (system, runtime) = (System::start(kind), Runtime::new()?);
    let url = system.url(settings.wait_replicas);
    let Names { input, output, joint: [left, right] } = Names::on(&url);
    runtime.block_on(async {
        let streamer = SeaStreamer::connect(&url).await?;
        for stream in [input, output, left, right] {
            streamer.create_stream(stream, StreamOptions::new().shards(SHARDS)).await?;
        }
        anyhow::Ok(())
    })?;
    let rate = settings.messages / (2 * SECONDS_PER_FAULT * settings.faults.max(1));
    let history = History::create(&directory.join("history"))?;
    let mut trial = Trial { crew: Crew::start(&url, directory, rate.max(20))?, system, history };

    // Dealing from a deck gives every kind of fault its turn.
    let (mut random, mut deck, started) =
        (fastrand::Rng::with_seed(settings.seed), Vec::new(), Instant::now());
    trial.await_progress()?;
    for number in 1..=settings.faults {
        if deck.is_empty() {
            deck = trial.system.faults();
            random.shuffle(&mut deck);
        }
        let fault = deck.remove(0);
        eprintln!("{kind:?} at {:.0?}: fault {number}, {fault:?}", started.elapsed());
        trial.inflict(fault, &mut random)?;
        trial.system.await_health();
        trial.await_progress()?;
    }
    let receipts = |events: &[Event]| {
        events.iter().filter(|event| matches!(event, Event::Receipt(..))).count()
    };
    while receipts(&trial.history.events) < settings.messages as usize {
        trial.await_progress()?;
    }

    trial.crew.stop_writers();
    trial.wait_for("the writers to finish", |trial| trial.crew.check())?;
    let streamer = runtime.block_on(SeaStreamer::connect(&url))?;
    for group in [READERS, RELAYS] {
        let is_at_end = |group: GroupInfo| group.positions.iter().all(|at| at.lag == Some(0));
        trial.wait_for(&format!("the {group} to catch up"), |_| {
            Ok(runtime.block_on(streamer.describe_group(group)).is_ok_and(is_at_end))
        })?;
    }
    let read = |stream| runtime.block_on(contents(&streamer, stream));
    let streams =
        Streams { input: read(input)?, output: read(output)?, joint: [read(left)?, read(right)?] };
    trial.history.catch_up()?;
    Ok(check(&trial.history.events, &streams))
}

impl Trial {
    fn inflict(&mut self, fault: Fault, random: &mut fastrand::Rng) -> Result<()> {
        let client = random.usize(..ROLES.len());
        match fault {
            Fault::KillClient => self.crew.kill_and_replace(client)?,
            Fault::FreezeClient => {
                self.crew.signal(client, Signal::STOP)?;
                sleep(2 * LEASE);
                self.crew.signal(client, Signal::CONT)?;
            }
            Fault::CutReplies => {
                let cuts = |system: &System| {
                    system.proxies().iter().map(|proxy| proxy.cuts()).sum::<usize>()
                };
                let before = cuts(&self.system);
                for _ in 0..20 {
                    self.system
                        .proxies()
                        .iter()
                        .for_each(|proxy| proxy.cut_next_replies(random.usize(1..4)));
                    sleep(Duration::from_millis(random.u64(20..200)));
                }
                self.system.proxies().iter().for_each(|proxy| proxy.cut_next_replies(0));
                ensure!(cuts(&self.system) > before, "no reply passed a proxy");
            }
            _ => self.system.suffer(fault, random),
        }
        Ok(())
    }

    /// Waits for new receipts, deliveries and transactions, so that a fault finds work under way.
    fn await_progress(&mut self) -> Result<()> {
        self.history.catch_up()?;
        let before = self.history.events.len();
        self.wait_for("the clients to go on", |trial| {
            let new = || trial.history.events[before..].iter();
            Ok(new().any(|event| matches!(event, Event::Receipt(..)))
                && new().any(|event| matches!(event, Event::StorePosition(_)))
                && new().filter(|event| matches!(event, Event::Commit(_))).count() >= 10)
        })
    }

    fn wait_for(
        &mut self,
        what: &str,
        mut condition: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let started = Instant::now();
        loop {
            self.crew.check()?;
            self.history.catch_up()?;
            if condition(self)? {
                return Ok(());
            }
            ensure!(started.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
            sleep(Duration::from_millis(100));
        }
    }
}

async fn contents(streamer: &SeaStreamer, stream: &str) -> Result<Contents> {
    let mut consumer =
        streamer.consumer(&[stream], ConsumerOptions::new().until(Until::End)).await?;
    let mut contents = Vec::new();
    while let Some(message) = tokio::time::timeout(PATIENCE, consumer.next()).await?? {
        contents.push((Id::of(&message)?, message.shard(), message.sequence()));
    }
    Ok(contents)
}
