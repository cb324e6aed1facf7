use std::time::Duration;

use crate::{
    Capability, Error, Health, Mode, Position, Result, StreamName, StreamUrl, Until,
    backend::{Backend, OptionValue, Subscription, address::AddressExt, group::Limits},
    model::{
        limits::{check_name, check_shard_count},
        pattern::Pattern,
        url::choice,
    },
    runtime::common::{DEFAULT_CLOSE_TIMEOUT, check_stream},
};

const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

/// What the members of a balanced group divide among themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// Each shard has one owner, so order per key holds. The default.
    Shards,
    /// Any member may get any message: a work queue, without order.
    Messages,
}

/// Who acknowledges messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AckMode {
    /// The program, with [`ack`](crate::Consumer::ack). The default.
    Manual,
    /// Asking for more acknowledges everything received so far.
    Auto,
}

impl OptionValue for Mode {
    fn parse(text: &str) -> Result<Self> {
        let modes = [
            ("realtime", Self::RealTime),
            ("resumable", Self::Resumable),
            ("balanced", Self::Balanced),
        ];
        choice(text, &modes)
    }
}

impl OptionValue for Balance {
    fn parse(text: &str) -> Result<Self> {
        choice(text, &[("shards", Self::Shards), ("messages", Self::Messages)])
    }
}

impl OptionValue for AckMode {
    fn parse(text: &str) -> Result<Self> {
        choice(text, &[("manual", Self::Manual), ("auto", Self::Auto)])
    }
}

/// How a [`Consumer`](crate::Consumer) behaves. Each option is also a URL option of the same name,
/// and the URL wins.
#[derive(Clone, Debug)]
pub struct ConsumerOptions {
    group: Option<String>,
    pattern: Option<String>,
    mode: Option<Mode>,
    from: Option<Position>,
    until: Option<Until>,
    balance: Option<Balance>,
    lease: Option<Duration>,
    assign: Option<Vec<u32>>,
    pub(super) shards: Option<u32>,
    pub(super) ack: AckMode,
    pub(super) max_unacked: u32,
    pub(super) prefetch: usize,
    pub(super) commit_interval: Duration,
    pub(super) handover: Duration,
    pub(super) close_timeout: Duration,
    pub(super) mirror: bool,
    pub(super) health: Health,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            group: None,
            pattern: None,
            mode: None,
            from: None,
            until: None,
            balance: None,
            lease: None,
            assign: None,
            shards: None,
            ack: AckMode::Manual,
            max_unacked: 100_000,
            prefetch: 4 << 20,
            commit_interval: Duration::from_secs(1),
            handover: Duration::from_secs(60),
            close_timeout: DEFAULT_CLOSE_TIMEOUT,
            mirror: false,
            health: Health::new(),
        }
    }
}

impl ConsumerOptions {
    /// The defaults: a real-time consumer of new messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores positions under this name. Load-balanced unless [`mode`](Self::mode) says otherwise.
    #[must_use]
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.group = Some(group.into());
        self
    }

    /// `match=`: reads all streams whose names match this glob, now or later. Name no stream then.
    #[must_use]
    pub fn matching(mut self, pattern: impl Into<String>) -> Self {
        self.pattern = Some(pattern.into());
        self
    }

    /// See [`Mode`].
    #[must_use]
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Where to start when no position is stored. Default: the earliest message with a group or
    /// with [`until`](Self::until), and otherwise the latest.
    #[must_use]
    pub fn from(mut self, position: Position) -> Self {
        self.from = Some(position);
        self
    }

    /// Where to finish. A balanced member finishes when its whole group is there.
    #[must_use]
    pub fn until(mut self, until: Until) -> Self {
        self.until = Some(until);
        self
    }

    /// See [`Balance`].
    #[must_use]
    pub fn balance(mut self, balance: Balance) -> Self {
        self.balance = Some(balance);
        self
    }

    /// How soon a dead member's work moves on. Default: 10 seconds.
    #[must_use]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = Some(lease);
        self
    }

    /// Reads only these shards of each stream. Not for a balanced group.
    #[must_use]
    pub fn assign(mut self, shards: impl IntoIterator<Item = u32>) -> Self {
        self.assign = Some(shards.into_iter().collect());
        self
    }

    /// The number of shards, for streams whose writer did not record it.
    #[must_use]
    pub fn shards(mut self, shards: u32) -> Self {
        self.shards = Some(shards);
        self
    }

    /// See [`AckMode`].
    #[must_use]
    pub fn ack(mut self, mode: AckMode) -> Self {
        self.ack = mode;
        self
    }

    /// How many messages may be received from the oldest unacknowledged one on, before receiving
    /// waits. Default: 100,000.
    #[must_use]
    pub fn max_unacked(mut self, messages: u32) -> Self {
        self.max_unacked = messages;
        self
    }

    /// The bytes to read ahead. Default: 4 MiB.
    #[must_use]
    pub fn prefetch(mut self, bytes: usize) -> Self {
        self.prefetch = bytes;
        self
    }

    /// How often acknowledgements are committed in the background. Default: 1 second.
    #[must_use]
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.commit_interval = interval;
        self
    }

    /// How long a shard waits for its acknowledgements when it is moving to another member, or when
    /// the consumer has failed for good.
    /// Default: 60 seconds.
    #[must_use]
    pub fn handover(mut self, deadline: Duration) -> Self {
        self.handover = deadline;
        self
    }

    /// How long `close` and `commit` wait for the server. Default: 30 seconds.
    #[must_use]
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout;
        self
    }

    /// Reports to this handle. There is no URL option for it.
    #[must_use]
    pub fn health(mut self, health: &Health) -> Self {
        self.health = health.clone();
        self
    }

    /// Says that the program keeps its own checkpoints, and [resumes](crate::Consumer::resume_at)
    /// from those. The group's positions then only show its lag, and resetting them is refused.
    /// There is no URL option for this.
    #[must_use]
    pub fn mirror(mut self, mirror: bool) -> Self {
        self.mirror = mirror;
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        Ok(Self {
            group: url.option("group")?.or(self.group),
            pattern: url.option("match")?.or(self.pattern),
            mode: url.option("mode")?.or(self.mode),
            from: url.option("from")?.or(self.from),
            until: url.option("until")?.or(self.until),
            balance: url.option("balance")?.or(self.balance),
            lease: url.option("lease")?.or(self.lease),
            assign: url.option("assign")?.or(self.assign),
            shards: url.option("shards")?.or(self.shards),
            ack: url.option("ack")?.unwrap_or(self.ack),
            max_unacked: url.option("max_unacked")?.unwrap_or(self.max_unacked),
            prefetch: url.option("prefetch")?.unwrap_or(self.prefetch).max(1),
            commit_interval: url.option("commit_interval")?.unwrap_or(self.commit_interval),
            handover: url.option("handover")?.unwrap_or(self.handover),
            close_timeout: url.option("close_timeout")?.unwrap_or(self.close_timeout),
            mirror: self.mirror,
            health: self.health,
        })
    }

    pub(crate) fn has_pattern(&self, url: &StreamUrl) -> bool {
        self.pattern.is_some() || url.options().any(|(name, _)| name == "match")
    }

    /// Fills in the defaults, and refuses what is contradictory or beyond the backend.
    pub(crate) fn subscription(
        &self,
        backend: &dyn Backend,
        streams: Vec<StreamName>,
    ) -> Result<Subscription> {
        streams.iter().try_for_each(|stream| check_stream(backend, stream))?;
        let (subscription, can) = (self.filled_in(streams)?, backend.capabilities());
        if subscription.work_queue && can.has(Capability::Replay) && !can.has(Capability::WorkQueue)
        {
            return Err(backend.address().cannot(
                "do balance=messages; use balance=shards, with at least as many shards as members",
            ));
        }
        if self.pattern.is_some() && backend.admin().is_none() && backend.address().pipe().is_none()
        {
            return Err(backend.address().cannot("list its streams; name them in place of match="));
        }
        if self.group.is_some() && can.has(Capability::Replay) && !can.has(Capability::Positions) {
            return Err(backend.address().cannot("store positions; remove group="));
        }
        Ok(subscription)
    }

    /// What these options ask for, with the defaults filled in: for a
    /// [streamer](crate::traits::Streamer) of your own to read.
    ///
    /// # Errors
    /// A name is illegal, or the options contradict each other.
    pub fn for_streams(&self, streams: &[&str]) -> Result<Subscription> {
        streams.iter().try_for_each(|stream| check_name("stream", stream))?;
        self.filled_in(streams.iter().map(|&stream| stream.into()).collect())
    }

    fn filled_in(&self, mut streams: Vec<StreamName>) -> Result<Subscription> {
        let mut seen = std::collections::HashSet::new();
        streams.retain(|stream| seen.insert(stream.clone()));
        let pattern = self.pattern.as_deref().map(Pattern::parse).transpose();
        let pattern = pattern.map_err(|error| error.context("option match"))?;
        match (streams.is_empty(), &pattern) {
            (true, None) => return Err(Error::config("a consumer needs at least one stream")),
            (false, Some(_)) => {
                return Err(Error::config("a consumer has streams or match=, not both"));
            }
            _ => {}
        }
        self.group.iter().try_for_each(|group| check_name("group", group))?;
        self.shards.map_or(Ok(()), check_shard_count)?;

        let grouped = self.group.is_some();
        let mode = (self.mode).unwrap_or(if grouped { Mode::Balanced } else { Mode::RealTime });
        if let Some(problem) = self.contradiction(mode) {
            return Err(Error::config(problem));
        }
        let reads_the_past = grouped || self.until.is_some();
        Ok(Subscription {
            streams: streams.iter().map(StreamName::kept).collect(),
            pattern,
            mode,
            group: self.group.clone().unwrap_or_default(),
            health: std::panic::AssertUnwindSafe(self.health.clone()).into(),
            member: format!(
                "sea-{}-{:08x}",
                std::process::id(),
                crate::runtime::simulation::unique_number()
            ),
            from: (self.from).unwrap_or(if reads_the_past {
                Position::Earliest
            } else {
                Position::Latest
            }),
            until: self.until,
            assign: self.assign.clone(),
            lease: self.lease,
            work_queue: self.balance == Some(Balance::Messages),
            auto_ack: self.ack == AckMode::Auto,
            limits: Limits {
                max_unacked: self.max_unacked,
                prefetch: self.prefetch,
                commit_interval: self.commit_interval,
                handover: self.handover,
                close_timeout: self.close_timeout,
            },
        })
    }

    fn contradiction(&self, mode: Mode) -> Option<&'static str> {
        let balanced = mode == Mode::Balanced;
        let leases = SHORTEST_LEASE..=LONGEST_LEASE;
        [
            (
                mode == Mode::RealTime && self.group.is_some(),
                "mode=realtime stores no position, so it takes no group; \
                 remove group=, or use mode=resumable or mode=balanced",
            ),
            (
                mode != Mode::RealTime && self.group.is_none(),
                "this mode stores positions under a name; add group=NAME, or use mode=realtime",
            ),
            (
                !balanced && self.balance.is_some(),
                "balance= is for balanced consumers; add group=NAME and leave mode= out",
            ),
            (
                balanced && self.assign.is_some(),
                "a balanced group assigns shards itself; remove assign=, or use mode=resumable",
            ),
            (
                self.assign.as_ref().is_some_and(Vec::is_empty),
                "assign= names no shard; leave it out to read them all",
            ),
            (
                self.lease.is_some_and(|lease| !leases.contains(&lease)),
                "lease= must be from 500ms to 1h",
            ),
            (self.max_unacked == 0, "max_unacked= must be at least 1"),
        ]
        .into_iter()
        .find_map(|(applies, problem)| applies.then_some(problem))
    }
}

impl Subscription {
    /// What a consumer of the backend's URL would ask for with these options, without subscribing.
    ///
    /// # Errors
    /// Those for which subscribing would refuse the options.
    #[doc(hidden)]
    pub fn of(backend: &dyn Backend, options: ConsumerOptions) -> Result<Self> {
        let address = backend.address();
        let streams = match options.has_pattern(address.url()) {
            true => address.streams(),
            false => address.required_streams()?,
        };
        options.overridden_by(address.url())?.subscription(backend, streams.to_vec())
    }

    /// The options that ask a streamer underneath for the same. Acknowledging is left to this layer.
    #[doc(hidden)]
    pub fn options(&self) -> ConsumerOptions {
        ConsumerOptions {
            group: (self.mode != Mode::RealTime).then(|| self.group.clone()),
            pattern: self.pattern.as_ref().map(Pattern::to_string),
            mode: Some(self.mode),
            from: Some(self.from),
            until: self.until,
            balance: self.work_queue.then_some(Balance::Messages),
            lease: self.lease,
            assign: self.assign.clone(),
            health: self.health.0.clone(),
            ..ConsumerOptions::new()
        }
    }
}

/// What a consumer of `stream` would ask of the backend.
///
/// # Errors
/// Those for which subscribing would refuse the options.
pub fn subscription(
    backend: &dyn Backend,
    stream: &str,
    options: ConsumerOptions,
) -> Result<Subscription> {
    options.subscription(backend, vec![stream.into()])
}
