use std::{fmt, path::PathBuf, time::Duration};

use sea_streamer_socket::Registry;
use sea_streamer_types::{
    ConsumerOptions, Health, Result, StreamUrl,
    internal::check_advertised,
    shard_for_key,
    traits::{Consumer, Producer},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Guarantee, OnFailure,
    own::Own,
    settings::{Settings, agreed},
    topology::{StateReader, Topology},
    wrong,
};

/// As good as never, and low enough that no deadline overflows.
const LONGEST_IDLE: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A [`Topology`] with the settings to run it by. Where a setting has a URL option, that may stand on
/// any source, and wins.
#[derive(Clone)]
#[must_use = "an application does nothing until it is run"]
pub struct Application {
    pub(super) topology: Topology,
    pub(super) name: Option<String>,
    pub(super) guarantee: Guarantee,
    pub(super) state: Option<String>,
    state_dir: Option<PathBuf>,
    pub(super) state_cache: usize,
    pub(super) idle: Duration,
    pub(super) silence: Option<Duration>,
    pub(super) advertised: Option<String>,
    pub(super) max_ahead: Option<Duration>,
    pub(super) finish: bool,
    pub(super) settle: Duration,
    pub(super) drain_timeout: Duration,
    pub(super) options: ConsumerOptions,
    pub(super) on_failure: OnFailure,
    pub(super) registry: Registry,
    pub(super) own: Own,
    pub(super) shutdown: Option<CancellationToken>,
    pub(super) health: Health,
    pub(super) reader: StateReader,
}

impl Application {
    /// An application with the default settings.
    pub fn new(topology: &Topology) -> Self {
        Self {
            topology: topology.clone(),
            name: None,
            guarantee: Guarantee::AtLeastOnce,
            state: None,
            state_dir: None,
            state_cache: 32 << 20,
            idle: Duration::from_secs(30),
            silence: None,
            advertised: None,
            max_ahead: None,
            finish: false,
            settle: Duration::from_secs(10),
            drain_timeout: Settings::default().drain_timeout,
            options: ConsumerOptions::new(),
            on_failure: OnFailure::Stop,
            registry: Registry::default(),
            own: Own::default(),
            shutdown: None,
            health: Health::new(),
            reader: StateReader::default(),
        }
    }

    /// `group=`: the name under which state and positions are kept, and instances share the work.
    /// Without one, state is thrown away at the end.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// `guarantee=`. Default: [`Guarantee::AtLeastOnce`].
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        Self { guarantee, ..self }
    }

    /// `state=`: the server that keeps the state. Default: that of the output which has it already,
    /// or else of the first that has transactions.
    pub fn state(self, url: impl Into<String>) -> Self {
        Self { state: Some(url.into()), ..self }
    }

    /// `state_dir=`: where the local copy of the state is kept. Default: `sea-streamer` in the user's
    /// cache directory.
    pub fn state_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(directory.into()), ..self }
    }

    /// `state_cache=`: the bytes of the local copy that are held in memory. Default: 32 MiB.
    pub fn state_cache(self, bytes: usize) -> Self {
        Self { state_cache: bytes, ..self }
    }

    /// `idle=`: how long a shard that is caught up and silent keeps other shards' records from closing
    /// windows. It closes none itself, as [`silence`](Self::silence) does. Default: 30 seconds.
    pub fn idle(self, idle: Duration) -> Self {
        Self { idle: idle.min(LONGEST_IDLE), ..self }
    }

    /// `silence=`: when a shard is caught up and has had nothing for this long, its event time runs on with the
    /// clock. That closes windows and fires timers, and a record that then comes for them is late. Default: only
    /// records move event time.
    pub fn silence(self, margin: Duration) -> Self {
        Self { silence: Some(margin.min(LONGEST_IDLE)), ..self }
    }

    /// `advertise=`: where this instance takes queries, such as `http://10.0.0.7:8080`. The other instances
    /// [give it out](StateReader::locate), and it is part of this one's name in the group.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertised: Some(address.into()), ..self }
    }

    /// `max_ahead=`: a message whose event time is further ahead of the clock than this has
    /// [failed](Self::on_failure), and closes no window. Default: no limit.
    pub fn max_ahead(self, limit: Duration) -> Self {
        Self { max_ahead: Some(limit), ..self }
    }

    /// `finish=`: whether reaching `until=` closes all windows, as the end of stdin does. Default: they
    /// are left for the next run.
    pub fn finish(self, finish: bool) -> Self {
        Self { finish, ..self }
    }

    /// `settle=`: after an input has got more shards, how long no message must have been placed the old
    /// way before the tasks are split. Default: 10 seconds, which suits this library's producers.
    pub fn settle(self, quiet: Duration) -> Self {
        Self { settle: quiet.min(LONGEST_IDLE), ..self }
    }

    /// `group`, `from`, `until`, `mode` and `lease` for every source, which its URL overrides.
    pub fn input_options(self, options: ConsumerOptions) -> Self {
        Self { options, ..self }
    }

    /// What happens to a record that does not decode, is [too far ahead](Self::max_ahead), makes a function
    /// panic or a step fail, or leads to a row or a result that cannot be written; and to a timer that does.
    /// All that it did since its last repartitioning is taken back.
    /// Default: [`OnFailure::Stop`].
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// As [`Processor::shutdown_on`](crate::Processor::shutdown_on).
    pub fn shutdown_on(self, token: CancellationToken) -> Self {
        Self { shutdown: Some(token), ..self }
    }

    /// As [`Processor::drain_timeout`](crate::Processor::drain_timeout).
    pub fn drain_timeout(self, limit: Duration) -> Self {
        Self { drain_timeout: limit, ..self }
    }

    /// Reports to this handle, for a readiness probe.
    pub fn health(self, health: &Health) -> Self {
        Self { health: health.clone(), ..self }
    }

    /// The backends that URLs may name. Default: the built-in ones.
    pub fn registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    /// Makes any [`Consumer`] the topology's source `own:///NAME`, at least once. Each of its messages
    /// is acknowledged when its effects are committed, and it is closed at the end. It serves one run.
    pub fn input_from(mut self, name: &str, consumer: impl Consumer + 'static) -> Self {
        self.own.add_consumer(name, consumer);
        self
    }

    /// Makes any [`Producer`] the topology's output `own:///NAME`, at least once. It is closed at the
    /// end, and serves one run.
    pub fn output_to(mut self, name: &str, producer: impl Producer + 'static) -> Self {
        self.own.add_producer(name, producer);
        self
    }

    /// A handle that reads the stores while this application runs.
    pub fn state_reader(&self) -> StateReader {
        self.reader.clone()
    }

    /// Names it in logs and metrics.
    pub(super) fn label(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub(super) fn take_options_of(&mut self, urls: &[StreamUrl]) -> Result<()> {
        self.name = agreed(urls, "group")?.or(self.name.take());
        self.guarantee = agreed(urls, "guarantee")?.unwrap_or(self.guarantee);
        self.state = agreed(urls, "state")?.or(self.state.take());
        self.state_dir =
            agreed::<String>(urls, "state_dir")?.map(PathBuf::from).or(self.state_dir.take());
        self.state_cache = agreed(urls, "state_cache")?.unwrap_or(self.state_cache);
        self.idle = agreed(urls, "idle")?.unwrap_or(self.idle);
        self.silence = agreed(urls, "silence")?.or(self.silence);
        self.advertised = agreed(urls, "advertise")?.or(self.advertised.take());
        self.advertised.as_deref().map_or(Ok(()), check_advertised)?;
        self.max_ahead = agreed(urls, "max_ahead")?.or(self.max_ahead);
        self.finish = agreed(urls, "finish")?.unwrap_or(self.finish);
        self.settle = agreed(urls, "settle")?.unwrap_or(self.settle);
        self.on_failure = OnFailure::of(urls)?.unwrap_or(self.on_failure.clone());
        if urls
            .iter()
            .flat_map(StreamUrl::options)
            .any(|(name, _)| name.starts_with("retry_") || name == "retry")
        {
            return Err(wrong(
                "a topology's state needs its records in order, so it has no retry=; use dead_letter=, and redrive",
            ));
        }
        Ok(())
    }

    /// The hash keeps apart names that differ only in what a path cannot hold.
    pub(super) fn directory(&self, name: &str) -> PathBuf {
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = variable("XDG_CACHE_HOME")
            .or(variable("HOME").map(|home| home.join(".cache")))
            .or(variable("LOCALAPPDATA"));
        let root = self
            .state_dir
            .clone()
            .unwrap_or(caches.unwrap_or_else(std::env::temp_dir).join("sea-streamer"));
        let readable: String = name
            .chars()
            .take(100)
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .collect();
        root.join(format!("{readable}.{:08x}", shard_for_key(name.as_bytes(), u32::MAX)))
    }
}

/// Leaves the URLs out, because they may hold passwords.
impl fmt::Debug for Application {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Application")
            .field("group", &self.name)
            .field("guarantee", &self.guarantee)
            .finish_non_exhaustive()
    }
}
