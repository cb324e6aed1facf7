use std::{fmt, time::Duration};

use sea_streamer_socket::Registry;
use sea_streamer_types::{
    ConsumerOptions, Health,
    traits::{Consumer, Producer},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Guarantee, OnFailure,
    own::Own,
    settings::{LONGEST_WAIT, Settings},
};

/// Reads inputs, calls a handler, and writes what it emits.
///
/// Handlers run inside the future that `run` returns, so they may borrow, and they share one thread:
/// for heavy work, use [`run_parallel`](Self::run_parallel). In a task that you spawn, write the
/// handler as `async move |…|`: the compiler cannot tell that one that borrows is `Send`.
#[derive(Clone, Default)]
#[must_use = "a processor does nothing until it is run"]
pub struct Processor {
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<(Option<String>, String)>,
    pub(crate) options: ConsumerOptions,
    group: Option<String>,
    pub(crate) guarantee: Option<Guarantee>,
    pub(crate) retry: Option<(String, Vec<Duration>)>,
    pub(crate) registry: Registry,
    pub(crate) own: Own,
    pub(crate) shutdown: Option<CancellationToken>,
    pub(crate) health: Health,
    pub(crate) settings: Settings,
}

impl Processor {
    /// A processor with no input or output yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the streams of a URL as input, or those that its `match=` does.
    pub fn input(mut self, url: impl Into<String>) -> Self {
        self.inputs.push(url.into());
        self
    }

    /// Adds the streams of a URL as outputs, each under its stream's name. The first output of all
    /// is where [`Emitter::send`](crate::Emitter::send) goes. It may be just a server, for
    /// [`send_to_stream`](crate::Emitter::send_to_stream).
    pub fn output(mut self, url: impl Into<String>) -> Self {
        self.outputs.push((None, url.into()));
        self
    }

    /// Adds an output under a name of the program's own, which stays when the URL changes.
    pub fn named_output(mut self, name: impl Into<String>, url: impl Into<String>) -> Self {
        self.outputs.push((Some(name.into()), url.into()));
        self
    }

    /// Adds any [`Consumer`] as input, at least once. Each of its messages is acknowledged when its
    /// output is durable, and it is closed at the end. It serves one run.
    pub fn input_from(mut self, consumer: impl Consumer + 'static) -> Self {
        let name = format!("input-{}", self.inputs.len() + 1);
        self.own.add_consumer(&name, consumer);
        self.input(Own::url(&name))
    }

    /// Adds any [`Producer`] as an output, at least once. It is closed at the end, and serves one run.
    pub fn output_to(self, producer: impl Producer + 'static) -> Self {
        self.own_output(None, producer)
    }

    /// [`output_to`](Self::output_to), under a name for [`Emitter::send_to`](crate::Emitter::send_to).
    pub fn named_output_to(
        self,
        name: impl Into<String>,
        producer: impl Producer + 'static,
    ) -> Self {
        self.own_output(Some(name.into()), producer)
    }

    fn own_output(mut self, name: Option<String>, producer: impl Producer + 'static) -> Self {
        let stream = format!("output-{}", self.outputs.len() + 1);
        self.own.add_producer(&stream, producer);
        self.outputs.push((name, Own::url(&stream)));
        self
    }

    /// The group for inputs whose URL names none. It is also the application's name.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.group = Some(group.into());
        let options = std::mem::take(&mut self.options);
        self.input_options(options)
    }

    /// Options for every input, which its URL overrides. So does [`group`](Self::group).
    pub fn input_options(mut self, options: ConsumerOptions) -> Self {
        self.options = match &self.group {
            Some(group) => options.group(group),
            None => options,
        };
        self
    }

    /// `guarantee=` on an input's URL overrides this. Default: [`Guarantee::AtLeastOnce`].
    pub fn guarantee(mut self, guarantee: Guarantee) -> Self {
        self.guarantee = Some(guarantee);
        self
    }

    /// How many handler calls may be under way at once. Messages with the same key still take turns,
    /// and each shard's output keeps the order of its input. Default: 1, or under
    /// [`run_parallel`](Self::run_parallel) the number of cores.
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.settings.concurrency = Some(calls.max(1));
        self
    }

    /// How many messages may be between receipt and acknowledgement. Their bytes are bounded too,
    /// at 16 MiB. Default: 32,000.
    pub fn max_in_flight(mut self, messages: usize) -> Self {
        self.settings.max_in_flight = messages.max(1);
        self
    }

    /// How often a call is repeated after a [`Failure`](crate::Failure) that is not permanent. Default: 2.
    pub fn retries(mut self, retries: usize) -> Self {
        self.settings.retries = retries;
        self
    }

    /// The pause before the first retry, which doubles up to `longest`. Default: 100 ms to 10 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.backoff = (first.min(LONGEST_WAIT), longest.min(LONGEST_WAIT));
        self
    }

    /// How long one call may take before it is cancelled and counts as failed. Default: no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.settings.timeout = Some(limit);
        self
    }

    /// `retry=URL` and `retry_delays=`: when a message's [`retries`](Self::retries) are used up, it is tried
    /// again after each of these delays, and only then has it failed. Meanwhile its shard goes on, so later
    /// messages with its key overtake it.
    ///
    /// It waits in a stream for each delay, named as the URL's with `.1`, `.2` and so on. No other group
    /// may use those. There may be up to 16 delays.
    pub fn retry_later(
        mut self,
        url: impl Into<String>,
        delays: impl IntoIterator<Item = Duration>,
    ) -> Self {
        self.retry = Some((url.into(), delays.into_iter().collect()));
        self
    }

    /// What happens to a message that the handler fails on, or whose output a server refuses.
    /// Default: [`OnFailure::Stop`].
    pub fn on_failure(mut self, policy: OnFailure) -> Self {
        self.settings.on_failure = policy;
        self
    }

    /// Drains when `token` is cancelled, and leaves signals alone. Without this, the processor
    /// handles SIGINT and SIGTERM, and they no longer end the process by themselves.
    pub fn shutdown_on(mut self, token: CancellationToken) -> Self {
        self.shutdown = Some(token);
        self
    }

    /// How long work under way gets to finish at a shutdown or a failure. Default: 30 seconds.
    pub fn drain_timeout(mut self, limit: Duration) -> Self {
        self.settings.drain_timeout = limit.min(LONGEST_WAIT);
        self
    }

    /// Reports to this handle, for a readiness probe.
    pub fn health(mut self, health: &Health) -> Self {
        self.health = health.clone();
        self
    }

    /// The backends that URLs may name. Default: the built-in ones.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry = registry;
        self
    }
}

/// Leaves the URLs out, because they may hold passwords.
impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processor")
            .field("guarantee", &self.guarantee)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
