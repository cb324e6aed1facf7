//! Keeps librdkafka's blocking calls, and its blocking destructors, off the async runtime.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext,
    admin::AdminClient,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{Producer, ProducerContext, ThreadedProducer},
};
use sea_streamer_types::{Error, ErrorKind, Result, internal::Threads};
use tokio::sync::Notify;

use crate::{
    OAuthToken, config::Config, ffi, oauth::Native, security::diagnose, statistics::Latest,
};

const QUIET_AFTER_WARNING: Duration = Duration::from_secs(20);

impl Config {
    /// Runs a call on one of the connection's threads.
    pub(crate) fn blocking<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
        &self,
        call: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F> {
        self.threads.run(call)
    }
}

/// Work that has to go on while the connection's threads wait for a broker gets a pool of its own.
pub(crate) fn threads(most: usize) -> Result<Threads> {
    Threads::new("sea-streamer-kafka", most)
}

/// A thread for the whole of a client's life, or for its end.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("sea-streamer-kafka".into()).spawn(work);
    let failed = |cause: std::io::Error| {
        Error::new(ErrorKind::Unavailable, "cannot start a thread").with_source(cause.to_string())
    };
    thread.map(drop).map_err(failed)
}

/// Repeats a blocking call through the moments when a new topic or group has no leader yet.
pub(crate) fn retry_blocking<T>(
    timeout: Duration,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match call() {
            Err(error) if error.is_retryable() && started.elapsed() < timeout => {
                std::thread::sleep(Duration::from_millis(10).max(started.elapsed() / 4));
            }
            result => return result,
        }
    }
}

/// A client that is destroyed on another thread.
pub(crate) struct OffThread<T: Send + Sync + 'static>(Option<Arc<T>>);

impl Config {
    /// Makes a client that is kept supplied with tokens. `finish` may adjust it first.
    pub(crate) fn client<C: ClientContext, T: FromClientConfigAndContext<C> + Native>(
        &self,
        settings: &ClientConfig,
        context: C,
        finish: impl FnOnce(&mut T),
    ) -> Result<OffThread<T>> {
        // Left to librdkafka, OpenSSL frees itself at exit, under the threads of clients still closing.
        #[cfg(feature = "tls")]
        openssl_sys::init();
        let made = settings.create_with_context(context);
        let mut client = made.map_err(|error| self.failure("make a Kafka client", error))?;
        finish(&mut client);
        let client = Arc::new(client);
        self.tokens.iter().try_for_each(|tokens| tokens.supply(&client))?;
        Ok(OffThread(Some(client)))
    }
}

impl<C: ConsumerContext + 'static> Native for BaseConsumer<C> {
    fn set_token(&self, token: &OAuthToken) -> Result<()> {
        ffi::set_token(self.client(), token)
    }
}

impl<C: ProducerContext + 'static> Native for ThreadedProducer<C> {
    fn set_token(&self, token: &OAuthToken) -> Result<()> {
        ffi::set_token(self.client(), token)
    }
}

impl Native for AdminClient<LogContext> {
    fn set_token(&self, token: &OAuthToken) -> Result<()> {
        ffi::set_token(self.inner(), token)
    }
}

impl<T: Send + Sync + 'static> Deref for OffThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().expect("the client is taken only when it is dropped")
    }
}

impl<T: Send + Sync + 'static> Drop for OffThread<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        _ = spawn(move || drop(client));
    }
}

/// Passes a client's log on to `tracing`, and remembers why it last failed to connect.
#[derive(Default)]
pub(crate) struct LogContext {
    /// The first connection reports its failure as an error, so it need not warn as well.
    is_silent: bool,
    last_cause: Mutex<Option<String>>,
    warned: Mutex<Option<Instant>>,
    statistics: Option<Latest>,
    /// In a transaction, a new epoch aborts what was under way, and so repeats nothing.
    warns_of_new_epochs: bool,
}

impl LogContext {
    pub(crate) fn of_producer(settings: &ClientConfig, statistics: Option<Latest>) -> Self {
        let warns_of_new_epochs = settings.get("transactional.id").is_none();
        Self { statistics, warns_of_new_epochs, ..Self::default() }
    }
}

impl ClientContext for LogContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // Failures come again as errors; CONFWARN is about one URL serving every kind of client.
        match (level, facility) {
            // See `Config::for_producing`. Only the log tells of this, and only in its words.
            (_, "DRAIN") if self.warns_of_new_epochs && message.contains("epoch bump") => {
                tracing::warn!(
                    "the Kafka client has started its numbering anew, so messages that were under way may be \
                 written twice. With max.in.flight=1, a change of leader does not lead to this. {message}"
                )
            }
            (RDKafkaLogLevel::Debug | RDKafkaLogLevel::Info | RDKafkaLogLevel::Notice, _)
            | (_, "CONFWARN" | "FAIL" | "GETPID" | "OFFSET" | "COMMITFAIL" | "TERMINATE") => {
                tracing::debug!(target: "librdkafka", "{facility} {message}");
            }
            _ => tracing::warn!(target: "librdkafka", "{facility} {message}"),
        }
    }

    fn stats_raw(&self, json: &[u8]) {
        let json = String::from_utf8_lossy(json);
        match &self.statistics {
            Some(latest) => latest.set(json.into_owned()),
            None => tracing::info!(target: "librdkafka", "statistics: {json}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        let is_about_connecting = code.is_some_and(|code| {
            matches!(
                code,
                Code::BrokerTransportFailure | Code::Resolve | Code::SSL | Code::Authentication
            )
        });
        if !is_about_connecting {
            return tracing::debug!(target: "librdkafka", "{reason}");
        }
        *self.last_cause.lock() = Some(reason.to_owned());
        let mut warned = self.warned.lock();
        if !self.is_silent && warned.is_none_or(|at| at.elapsed() >= QUIET_AFTER_WARNING) {
            *warned = Some(Instant::now());
            tracing::warn!("a connection to Kafka failed and will be retried: {reason}");
        }
    }
}

impl ConsumerContext for LogContext {}

/// Makes a context hand its log, statistics and errors to its `log_context` field.
macro_rules! forwards_to_log_context {
    ($context:ty) => {
        impl rdkafka::ClientContext for $context {
            fn log(&self, level: rdkafka::config::RDKafkaLogLevel, facility: &str, message: &str) {
                rdkafka::ClientContext::log(&self.log_context, level, facility, message);
            }

            fn stats_raw(&self, json: &[u8]) {
                rdkafka::ClientContext::stats_raw(&self.log_context, json);
            }

            fn error(&self, error: rdkafka::error::KafkaError, reason: &str) {
                rdkafka::ClientContext::error(&self.log_context, error, reason);
            }
        }
    };
}
pub(crate) use forwards_to_log_context;

/// A consumer client that is no member of any group.
pub(crate) struct Fetcher {
    pub(crate) config: Arc<Config>,
    pub(crate) client: OffThread<BaseConsumer<LogContext>>,
    /// Its queue has gone from empty to not empty.
    pub(crate) queue_nonempty: Arc<Notify>,
}

impl Fetcher {
    pub(crate) fn new(config: &Arc<Config>, settings: &ClientConfig) -> Result<Arc<Self>> {
        Self::with_log_context(config, settings, LogContext::default())
    }

    fn with_log_context(
        config: &Arc<Config>,
        settings: &ClientConfig,
        log_context: LogContext,
    ) -> Result<Arc<Self>> {
        let queue_nonempty = Arc::new(Notify::new());
        let notify = queue_nonempty.clone();
        let client =
            config.client(settings, log_context, |client: &mut BaseConsumer<LogContext>| {
                client.set_nonempty_callback(move || notify.notify_one());
            })?;
        Ok(Arc::new(Self { config: config.clone(), client, queue_nonempty }))
    }

    /// Makes the control client, and waits until a broker has answered or all have refused.
    pub(crate) fn connect(config: &Arc<Config>) -> Result<Arc<Self>> {
        let log_context = LogContext { is_silent: true, ..LogContext::default() };
        let control = Self::with_log_context(config, &config.for_control(), log_context)?;
        let started = Instant::now();
        let mut slice = Duration::from_millis(100);
        loop {
            // Asking about one topic is cheap however many there are.
            if control.client.fetch_metadata(Some("sea-streamer"), slice).is_ok() {
                return Ok(control);
            }
            let left = config.timeout.saturating_sub(started.elapsed());
            let verdict = control.drain_errors();
            if verdict.is_some() || left.is_zero() {
                let cause = control.client.context().last_cause.lock().take();
                let cause =
                    cause.unwrap_or(format!("no broker answered within {:?}", config.timeout));
                let (kind, advice) = match diagnose(&cause, &config.properties) {
                    (ErrorKind::Unavailable, _) if verdict == Some(Code::Authentication) => {
                        (ErrorKind::Unauthorized, "Kafka refused the credentials")
                    }
                    diagnosis => diagnosis,
                };
                return Err(config.address.error(kind, advice).with_source(cause));
            }
            slice = left.min(slice * 2);
        }
    }

    /// Empties the queue of a client that fetches nothing. Returns the code of any hopeless error.
    pub(crate) fn drain_errors(&self) -> Option<Code> {
        let mut verdict = None;
        while let Some(event) = self.client.poll(Duration::from_micros(200)) {
            match event.err().and_then(|error| error.rdkafka_error_code()) {
                Some(Code::Authentication) => verdict = Some(Code::Authentication),
                Some(Code::AllBrokersDown) => verdict = verdict.or(Some(Code::AllBrokersDown)),
                _ => {}
            }
        }
        verdict
    }
}
