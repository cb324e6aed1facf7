//! Recreates streams and restores backups under programs that run, and between their runs. Each loss
//! must be reported, and every message that is written after it must be processed.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use sea_streamer::{
    AckMode, Balance, CancellationToken, Capability, ConsumerOptions, ErrorKind, Guarantee,
    Position, Processor, Record, SeaStreamer, StreamOptions, Streamer,
    codec::Text,
    topology::{Application, Source, Topology},
};
use sea_streamer_testkit::servers::{KafkaCluster, Postgres, RedisServer};
use tempfile::TempDir;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

const SHARDS: u32 = 2;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Disaster {
    Recreate,
    Restore,
    /// Nothing is lost, so nothing may be reported.
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Reader,
    Member,
    Worker,
    /// Exactly once, with its checkpoints on another server.
    Relay,
    /// Likewise.
    Topology,
}

enum Server {
    Redis(Box<RedisServer>),
    Sqlite(TempDir),
    Kafka(KafkaCluster),
    Postgres(Box<Postgres>),
}

#[derive(Default)]
struct Tally {
    due: u32,
    unreported: u32,
    false_reports: u32,
    messages: usize,
}

/// Returns whether all went well.
pub(crate) fn run(rounds: u32, seed: u64) -> Result<bool> {
    println!(
        "| Server | Disasters | Reports due | Missing | False reports | Messages after, all processed |\n|---{}|",
        "|--:".repeat(5)
    );
    let (mut random, mut is_clean) = (fastrand::Rng::with_seed(seed), true);
    for name in ["Redis", "SQLite", "Kafka", "PostgreSQL"] {
        let mut server = match name {
            "Redis" => Server::Redis(RedisServer::start(&["--save", "3600 1"]).into()),
            "SQLite" => Server::Sqlite(TempDir::new()?),
            "Kafka" => Server::Kafka(KafkaCluster::start(1)),
            _ => Server::Postgres(Postgres::start(&[], &[]).into()),
        };
        let mut tally = Tally::default();
        for round in 0..rounds {
            use Disaster::*;
            let (disaster, is_live) = [
                (Recreate, true),
                (Restore, true),
                (Recreate, false),
                (Restore, false),
                (Restart, true),
            ][round as usize % 5];
            let counts = [(); 3].map(|()| random.u32(SHARDS..200));
            let scene = Scene::new(&server, round)?;
            let played = scene.play(&mut server, disaster, is_live, counts, &mut tally);
            LocalSet::new()
                .block_on(&tokio::runtime::Runtime::new()?, played)
                .with_context(|| format!("{disaster:?} on {name}, in round {round}"))?;
        }
        let Tally { due, unreported, false_reports, messages } = tally;
        println!("| {name} | {rounds} | {due} | {unreported} | {false_reports} | {messages} |");
        is_clean &= unreported + false_reports == 0;
    }
    Ok(is_clean)
}

fn execute(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {output:?}");
    Ok(())
}

fn sqlite(directory: &TempDir, command: &str, other: &Path) -> Result<()> {
    let (file, command) =
        (directory.path().join("data.db"), format!("{command} '{}'", other.display()));
    execute(Command::new("sqlite3").arg(file).args([".timeout 60000", &command]))
}

impl Server {
    fn url(&self) -> String {
        match self {
            Self::Redis(server) => server.url(),
            Self::Sqlite(directory) => format!("sqlite://{}/data.db", directory.path().display()),
            Self::Kafka(cluster) => cluster.url(),
            Self::Postgres(server) => server.url(),
        }
    }

    fn back_up(&mut self, backup: &Path) -> Result<()> {
        match self {
            Self::Redis(server) => {
                ensure!(server.ask("SAVE") == "OK", "Redis made no snapshot");
                fs::copy(server.directory().join("dump.rdb"), backup)?;
            }
            Self::Sqlite(directory) => sqlite(directory, ".backup", backup)?,
            Self::Kafka(cluster) => {
                let broker = &mut cluster.brokers[0];
                broker.freeze();
                execute(
                    Command::new("cp").arg("-R").arg(broker.directory().join("data")).arg(backup),
                )?;
                broker.thaw();
            }
            Self::Postgres(server) => {
                server.freeze();
                execute(
                    Command::new("cp").arg("-a").arg(server.directory().join("data")).arg(backup),
                )?;
                server.thaw();
            }
        }
        Ok(())
    }

    /// From a backup, or else with all that it has.
    fn restart(&mut self, backup: Option<&Path>) -> Result<()> {
        match (self, backup) {
            (Self::Redis(server), _) => {
                server.stop();
                if let Some(backup) = backup {
                    fs::copy(backup, server.directory().join("dump.rdb"))?;
                }
                server.restart();
                server.await_health();
            }
            (Self::Sqlite(directory), Some(backup)) => sqlite(directory, ".restore", backup)?,
            (Self::Sqlite(directory), None) => sqlite(directory, "VACUUM; --", Path::new(""))?,
            (Self::Postgres(server), _) => {
                server.kill();
                if let Some(backup) = backup {
                    fs::remove_dir_all(server.directory().join("data"))?;
                    fs::rename(backup, server.directory().join("data"))?;
                }
                server.restart();
                server.await_health();
            }
            (Self::Kafka(cluster), _) => {
                let broker = &mut cluster.brokers[0];
                broker.kill();
                if let Some(backup) = backup {
                    fs::remove_dir_all(broker.directory().join("data"))?;
                    fs::rename(backup, broker.directory().join("data"))?;
                }
                broker.restart();
                cluster.await_health();
            }
        }
        Ok(())
    }
}

/// One round's stream and files.
struct Scene {
    stream: String,
    url: String,
    directory: TempDir,
}

struct Program {
    role: Role,
    input: String,
    directory: PathBuf,
    processed: RefCell<BTreeSet<String>>,
    has_reported: Cell<bool>,
}

struct Running(CancellationToken, Vec<JoinHandle<Result<()>>>);

impl Scene {
    fn new(server: &Server, round: u32) -> Result<Self> {
        let stream = format!("round-{round}");
        Ok(Self { url: format!("{}/{stream}", server.url()), stream, directory: TempDir::new()? })
    }

    async fn play(
        &self,
        server: &mut Server,
        disaster: Disaster,
        is_live: bool,
        [kept, lost, new]: [u32; 3],
        tally: &mut Tally,
    ) -> Result<()> {
        let (streamer, options) =
            (SeaStreamer::connect(&self.url).await?, StreamOptions::new().shards(SHARDS));
        streamer.create_stream(&self.stream, options.clone()).await?;
        let mut roles = vec![Role::Reader, Role::Member, Role::Relay, Role::Topology];
        roles.extend(streamer.capabilities().has(Capability::WorkQueue).then_some(Role::Worker));
        let programs: Vec<_> = roles.into_iter().map(|role| self.program(role)).collect();

        let mut running = Running::start(&programs);
        running.await_all(&programs, &self.send("kept", kept).await?).await?;
        let backup = self.directory.path().join("backup");
        if disaster == Disaster::Restore {
            server.back_up(&backup)?;
            running.await_all(&programs, &self.send("lost", lost).await?).await?;
        }
        if !is_live {
            running.stop().await?;
        }
        match disaster {
            Disaster::Recreate => {
                streamer.delete_stream(&self.stream).await?;
                streamer.create_stream(&self.stream, options).await?;
            }
            Disaster::Restore => server.restart(Some(&backup))?,
            Disaster::Restart => server.restart(None)?,
        }
        let new = self.send("new", new).await?;
        if !is_live {
            running = Running::start(&programs);
        }
        running.await_all(&programs, &new).await?;
        running.stop().await?;

        tally.messages += new.len();
        for Program { role, has_reported, .. } in programs.iter().map(Rc::as_ref) {
            // A group's positions go with the data, so between runs only a checkpoint elsewhere can tell.
            let can_tell = is_live || matches!(role, Role::Relay | Role::Topology);
            let is_due = disaster != Disaster::Restart && can_tell;
            tally.due += u32::from(is_due);
            if is_due != has_reported.get() {
                *(if is_due { &mut tally.unreported } else { &mut tally.false_reports }) += 1;
                eprintln!("{role:?} of {} after {disaster:?}: reported {}", self.url, !is_due);
            }
        }
        Ok(())
    }

    fn program(&self, role: Role) -> Rc<Program> {
        let options = match role {
            Role::Reader => "from=earliest".to_owned(),
            _ => format!("group={}-{role:?}", self.stream),
        };
        Rc::new(Program {
            role,
            input: format!("{}?{options}", self.url),
            directory: self.directory.path().join(format!("{role:?}")),
            processed: RefCell::default(),
            has_reported: Cell::new(false),
        })
    }

    async fn send(&self, prefix: &str, count: u32) -> Result<BTreeSet<String>> {
        let producer = sea_streamer::producer(&self.url).await?;
        let texts: Vec<_> = (0..count).map(|number| format!("{prefix}{number}")).collect();
        for (number, text) in (0..).zip(&texts) {
            producer.send(Record::new(text.clone()).with_shard(number % SHARDS)).await?;
        }
        producer.close().await?;
        Ok(texts.into_iter().collect())
    }
}

impl Running {
    fn start(programs: &[Rc<Program>]) -> Self {
        let stop = CancellationToken::new();
        let tasks = programs.iter().map(|program| spawn_local(program.clone().run(stop.clone())));
        let tasks = tasks.collect();
        Self(stop, tasks)
    }

    async fn await_all(
        &mut self,
        programs: &[Rc<Program>],
        texts: &BTreeSet<String>,
    ) -> Result<()> {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        for program in programs {
            while !program.results().await.is_superset(texts) {
                if self.1.iter().any(JoinHandle::is_finished) {
                    self.stop().await?;
                }
                ensure!(
                    tokio::time::Instant::now() < deadline,
                    "{:?} skipped messages",
                    program.role
                );
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }

    async fn stop(&mut self) -> Result<()> {
        self.0.cancel();
        for task in self.1.drain(..) {
            task.await??;
        }
        Ok(())
    }
}

impl Program {
    fn output(&self) -> String {
        format!("sqlite://{}.db/out", self.directory.display())
    }

    /// What it has delivered or written.
    async fn results(&self) -> BTreeSet<String> {
        if matches!(self.role, Role::Relay | Role::Topology)
            && let Ok(mut output) = sea_streamer::consumer(&(self.output() + "?until=end")).await
        {
            while let Ok(Some(message)) = output.next().await {
                self.processed.borrow_mut().extend(message.text().map(str::to_owned));
            }
        }
        self.processed.borrow().clone()
    }

    async fn run(self: Rc<Self>, stop: CancellationToken) -> Result<()> {
        let ran = match self.role {
            Role::Relay | Role::Topology => self.copy(&stop).await,
            _ => self.consume(&stop).await,
        };
        ran.with_context(|| format!("{:?} failed", self.role))
    }

    async fn consume(&self, stop: &CancellationToken) -> sea_streamer::Result<()> {
        let mut options = ConsumerOptions::new().ack(AckMode::Auto);
        if self.role == Role::Worker {
            options = options.balance(Balance::Messages);
        }
        let mut consumer = SeaStreamer::connect(&self.input).await?.url_consumer(options).await?;
        while let Some(next) = stop.run_until_cancelled(consumer.next()).await {
            match next {
                Ok(Some(message)) => _ = self.processed.borrow_mut().insert(message.text()?.into()),
                Err(error) if error.kind() == ErrorKind::DataLoss => self.has_reported.set(true),
                Err(error) => return Err(error),
                Ok(None) => break,
            }
        }
        consumer.close().await
    }

    /// After a refusal, it does as the error says.
    async fn copy(&self, stop: &CancellationToken) -> sea_streamer::Result<()> {
        let relay = || {
            let relay = Processor::new().input(&self.input).output(self.output());
            relay.guarantee(Guarantee::ExactlyOnce).shutdown_on(stop.clone())
        };
        let application = || {
            let topology = Topology::new();
            topology.stream(Source::new(&self.input, Text)).to(self.output(), Text);
            let application = Application::new(&topology).state_dir(&self.directory);
            application.guarantee(Guarantee::ExactlyOnce).shutdown_on(stop.clone())
        };
        loop {
            let ran = match self.role {
                Role::Relay => {
                    let copy = relay().run(async |message, out| {
                        out.send(message);
                        Ok(())
                    });
                    copy.await
                }
                _ => application().run().await,
            };
            let Err(error) = ran else { return Ok(()) };
            let asks_for_reset = error.to_string().contains("reset the application");
            if !asks_for_reset && error.kind() != ErrorKind::DataLoss {
                return Err(error);
            }
            self.has_reported.set(true);
            if !asks_for_reset {
                return Ok(());
            }
            match self.role {
                Role::Relay => relay().reset(Position::Earliest).await?,
                _ => application().reset(Position::Earliest).await?,
            }
        }
    }
}
