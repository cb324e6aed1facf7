//! From a URL to librdkafka's settings for each kind of client.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rdkafka::{ClientConfig, config::RDKafkaLogLevel, error::KafkaError};
use sea_streamer_types::{
    Error, ErrorKind, Result, Secret, StreamUrl,
    backend::{Address, Subscription, WriterSettings, nearest, off_runtime},
    internal::{Distance, Threads, advertised_by},
};

use crate::{
    KafkaOptions,
    oauth::{self, Tokens},
    security, settings_file,
};

/// How many of a connection's questions to the cluster are under way at once.
const CALLS_AT_ONCE: usize = 4;

/// What librdkafka asks of one partition at a time.
const FETCH_BYTES: usize = 1 << 20;
/// What may wait in a reading client before it stops fetching.
const QUEUE_LIMITS: [(&str, usize); 2] =
    [("queued.min.messages", 25_000), ("queued.max.messages.kbytes", 16_384)];

const UNDOTTED: &[&str] = &["acks", "debug", "retries"];

const MEMBERSHIP_ONLY: &[&str] = &[
    "group.instance.id",
    "group.protocol",
    "group.remote.assignor",
    "max.poll.interval.ms",
    "session.timeout.ms",
];

/// Settings that would undo a guarantee, with what to use in their place.
pub(crate) const RESERVED: &[(&str, &str)] = &[
    ("auto.offset.reset", "from="),
    ("bootstrap.servers", "the URL's hosts"),
    ("enable.auto.commit", "ack=auto"),
    ("enable.auto.offset.store", "ack=auto"),
    ("enable.partition.eof", "until=end"),
    ("delivery.report.only.error", "send() without awaiting the delivery"),
    ("group.id", "group="),
    ("metadata.broker.list", "the URL's hosts"),
    ("transactional.id", "a transaction"),
];

/// Only for suggestions: librdkafka has no call that lists its settings safely.
const COMMON: &[&str] = &[
    "batch.size",
    "client.id",
    "compression.type",
    "enable.idempotence",
    "fetch.max.bytes",
    "group.protocol",
    "isolation.level",
    "linger.ms",
    "message.max.bytes",
    "sasl.mechanism",
    "sasl.password",
    "sasl.username",
    "security.protocol",
];

pub(crate) struct Config {
    pub(crate) address: Address,
    pub(crate) timeout: Duration,
    pub(crate) max_message_bytes: usize,
    pub(crate) properties: BTreeMap<String, String>,
    pub(crate) tokens: Option<Arc<Tokens>>,
    pub(crate) threads: Threads,
    pub(crate) distance: Distance,
}

pub(crate) fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// Where librdkafka has two names for a setting, it would be chance which of two values wins.
pub(crate) fn usual_name(name: &str) -> String {
    let aliases = [
        ("compression.codec", "compression.type"),
        ("max.in.flight.requests.per.connection", "max.in.flight"),
        ("message.send.max.retries", "retries"),
        ("queue.buffering.max.ms", "linger.ms"),
        ("request.required.acks", "acks"),
        ("sasl.mechanisms", "sasl.mechanism"),
    ];
    aliases.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| usual).to_owned()
}

pub(crate) fn is_known(name: &str) -> bool {
    let tried = ClientConfig::new().set(name, "").create_native_config();
    !matches!(tried, Err(KafkaError::ClientConfig(_, problem, ..)) if problem.contains("No such"))
}

/// Turns on parts of librdkafka's debug log, beside those that the user has.
pub(crate) fn log_also(settings: &mut ClientConfig, contexts: &str) {
    let theirs = settings.get("debug").into_iter().filter(|theirs| !theirs.is_empty());
    let contexts = Vec::from_iter(theirs.chain([contexts])).join(",");
    settings.set("debug", contexts).set_log_level(RDKafkaLogLevel::Debug);
}

fn millis(duration: Duration) -> String {
    duration.as_millis().clamp(1, i32::MAX as u128).to_string()
}

impl Config {
    pub(crate) async fn new(url: StreamUrl, options: KafkaOptions) -> Result<Self> {
        let no_brokers =
            || wrong("a Kafka URL names its brokers, as in kafka://localhost:9092/orders");
        if !matches!(url.scheme(), "kafka" | "kafka+ssl") {
            return Err(no_brokers());
        }
        let is_property = |name: &str| name.contains('.') || UNDOTTED.contains(&name);
        let own = [&["config", "connect_timeout"], security::NAMES].concat();
        let address = Address::new(url, 0, &own, is_property)?;
        let url = &address.url().clone();

        let mut in_url = BTreeMap::new();
        for (option, _) in url.options().filter(|(name, _)| is_property(name)) {
            let name = security::property_of(option);
            in_url.extend(url.secret(name)?.map(|value| (usual_name(name), value)));
        }
        security::log_in(url, &mut in_url)?;
        let given = options.properties.into_iter().map(|(name, value)| (usual_name(&name), value));
        let (mut given, mut hosts) = (BTreeMap::from_iter(given), url.hosts().to_vec());
        if let Some(file) = url.option::<String>("config")?.map(Into::into).or(options.config) {
            let overridden = settings_file::overridden_by(url, in_url.keys());
            let file = off_runtime(move || settings_file::read(&file, &overridden)).await?;
            file.warn_of_unused();
            hosts = if hosts.is_empty() { file.hosts } else { hosts };
            given.extend(file.properties.into_iter().map(|(name, it)| (name, Secret::text(it))));
        }
        given.extend(in_url);
        if hosts.is_empty() {
            return Err(no_brokers());
        }
        let brokers = Vec::from_iter(hosts.iter().map(ToString::to_string)).join(",");
        let address = address.with_server(format!("kafka://{brokers}"));
        let mut properties = BTreeMap::new();
        for (name, value) in given {
            properties.insert(name, value.reveal().await?);
        }
        if let Some((name, remedy)) =
            RESERVED.iter().find(|(name, _)| properties.contains_key(*name))
        {
            return Err(wrong(format!("option {name} is managed by this library; use {remedy}")));
        }
        if url.scheme() == "kafka+ssl" {
            security::insist_on_tls(&mut properties)?;
        }
        let timeout = url.option("connect_timeout")?.unwrap_or(options.connect_timeout);
        let timeout = timeout.min(Duration::from_secs(3600));
        let issuer = oauth::issuer_in(&mut properties, timeout)?;
        let tokens = url.secret("oauth_token")?.map(oauth::source_of).or(issuer).or(options.tokens);
        let secured = security::check(&mut properties, tokens.is_some());
        // A misspelt name is the likelier cause, unless TLS and its names are not compiled in.
        if !secured.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            properties.iter().try_for_each(|(name, value)| check_property(name, value))?;
        }
        secured?;
        properties.insert("bootstrap.servers".into(), brokers);

        let limit = properties.get("message.max.bytes").and_then(|limit| limit.parse().ok());
        let tokens = match tokens {
            Some(source) => Some(Tokens::start(source, timeout).await?),
            None => None,
        };
        Ok(Self {
            timeout,
            tokens,
            threads: Threads::new("sea-streamer-kafka", CALLS_AT_ONCE)?,
            distance: Distance::default(),
            max_message_bytes: limit.unwrap_or(1_000_000),
            properties,
            address,
        })
    }

    fn with_defaults(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        let level = match self.properties.contains_key("debug") {
            true => RDKafkaLogLevel::Debug,
            false => RDKafkaLogLevel::Warning,
        };
        config.set_log_level(level).set("client.id", "sea-streamer");
        // Topics are created on purpose, so that asking about one does not make it.
        config.set("allow.auto.create.topics", "false").set("reconnect.backoff.max.ms", "1000");
        // A new client waits half of this before it turns from the URL's broker to the cluster's own.
        config.set("reconnect.backoff.ms", "20");
        config.set("socket.nagle.disable", "true").set("enable.metrics.push", "false");
        let user = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in defaults.iter().copied().chain(user) {
            config.set(name, value);
        }
        config
    }

    pub(crate) fn for_control(&self) -> ClientConfig {
        let mut config = outside_the_group(self.with_defaults(&[]));
        // Nobody would take its reports, so they would pile up.
        config.remove(crate::statistics::INTERVAL);
        config
    }

    /// When a request is refused as out of order, as can happen at a change of leader, librdkafka takes a
    /// new epoch for all partitions. It then sends again, under that, what the broker may already have.
    /// Its log on idempotence, which a steady client leaves empty, lets that be warned of.
    pub(crate) fn for_producing(&self, settings: &WriterSettings) -> ClientConfig {
        let mut config = self.for_writing(settings);
        log_also(&mut config, "eos");
        config
    }

    fn for_writing(&self, settings: &WriterSettings) -> ClientConfig {
        let waits_for_all =
            self.properties.get("acks").is_none_or(|acks| acks == "all" || acks == "-1");
        let mut config = self.with_defaults(&[
            ("enable.idempotence", if waits_for_all { "true" } else { "false" }),
            // The producer's own buffer is what bounds the queue.
            ("queue.buffering.max.messages", "0"),
            ("message.timeout.ms", &millis(settings.delivery_timeout)),
        ]);
        if self.properties.contains_key("delivery.timeout.ms") {
            config.remove("message.timeout.ms");
        }
        config
    }

    pub(crate) fn for_transactions(&self, id: &str, settings: &WriterSettings) -> ClientConfig {
        let mut config = self.for_writing(settings);
        // Without these, a message's time limit is the transaction's.
        config
            .remove("message.timeout.ms")
            .remove("delivery.timeout.ms")
            .set("transactional.id", id);
        // A commit hands over all its messages at once, so waiting for more gains nothing.
        for (name, value) in [
            ("transaction.timeout.ms", millis(settings.delivery_timeout)),
            ("linger.ms", "1".into()),
            ("retry.backoff.ms", "10".into()),
        ] {
            if !self.properties.contains_key(name) {
                config.set(name, value);
            }
        }
        config
    }

    /// The URL's `batch.size`, if it has one.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.properties.get("batch.size")?.parse().ok()
    }

    /// A client that is told its partitions. librdkafka wants a group name even for that.
    pub(crate) fn for_reading(&self, group: &str) -> ClientConfig {
        outside_the_group(self.with_defaults(&[
            ("group.id", if group.is_empty() { "sea-streamer" } else { group }),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("auto.offset.reset", "error"),
            ("fetch.max.bytes", &self.fetch_bytes().to_string()),
            (QUEUE_LIMITS[0].0, &QUEUE_LIMITS[0].1.to_string()),
            (QUEUE_LIMITS[1].0, &QUEUE_LIMITS[1].1.to_string()),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.wait.max.ms", "100"),
        ]))
    }

    /// Only one fetch is under way to each broker, so a distant one is asked for more at a time.
    pub(crate) fn widen_fetches(&self, settings: &mut ClientConfig, prefetch: usize) {
        let bytes = FETCH_BYTES * self.distance.read_factor(FETCH_BYTES, prefetch);
        let names = [
            "max.partition.fetch.bytes",
            "fetch.message.max.bytes",
            "fetch.max.bytes",
            "receive.message.max.bytes",
        ];
        if !names.iter().any(|name| self.properties.contains_key(*name)) {
            settings.set("max.partition.fetch.bytes", bytes.to_string());
            settings.set("fetch.max.bytes", self.fetch_bytes().max(bytes).to_string());
        }
        // One answer must not fill the queue, or the next fetch would wait for it to be read.
        for (name, usual) in
            QUEUE_LIMITS.iter().filter(|(name, _)| !self.properties.contains_key(*name))
        {
            settings.set(*name, (usual * bytes.div_ceil(4 * FETCH_BYTES)).to_string());
        }
    }

    fn fetch_bytes(&self) -> usize {
        self.max_message_bytes.max(4 * FETCH_BYTES)
    }

    /// A client that is a member of the group, and fetches nothing.
    pub(crate) fn for_membership(&self, subscription: &Subscription) -> Result<ClientConfig> {
        let lease = subscription.lease_or_default();
        let heartbeat = millis(Duration::from_secs(1).min(lease / 4));
        let (session, poll_interval) = (millis(lease), millis(lease.max(Duration::from_secs(300))));
        let mut defaults = vec![
            ("group.id", subscription.group.as_str()),
            ("client.id", subscription.member.as_str()),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("max.poll.interval.ms", &poll_interval),
            ("topic.metadata.refresh.interval.ms", "10000"),
            ("fetch.wait.max.ms", "100"),
        ];
        if self.properties.get("group.protocol").is_none_or(|p| !p.eq_ignore_ascii_case("consumer"))
        {
            defaults.push(("partition.assignment.strategy", "cooperative-sticky"));
            defaults.push(("session.timeout.ms", &session));
            defaults.push(("heartbeat.interval.ms", &heartbeat));
        } else if subscription.lease.is_some() {
            let message = "under group.protocol=consumer the broker decides the lease, by its \
                           group.consumer.session.timeout.ms; remove lease=";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut config = self.with_defaults(&defaults);
        // The others read the address from the name. This client moves no data, so no quota goes by it.
        if advertised_by(&subscription.member).is_some() {
            config.set("client.id", &subscription.member);
        }
        Ok(config)
    }
}

/// librdkafka checks these against each other even in a client that will never be a member.
fn outside_the_group(mut config: ClientConfig) -> ClientConfig {
    for name in MEMBERSHIP_ONLY {
        config.remove(name);
    }
    config
}

fn check_property(name: &str, value: &str) -> Result<()> {
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        // The error's own text has the value, which may be secret.
        Err(KafkaError::ClientConfig(_, problem, ..)) => {
            let near =
                nearest(name, COMMON.iter().copied()).filter(|_| problem.contains("No such"));
            let advice = near.map_or(String::new(), |near| format!("; did you mean {near:?}?"));
            Err(wrong(format!(
                "option {name:?}: {}{advice}",
                problem.escape_debug().to_string().replace("\\\"", "\"")
            )))
        }
        Err(_) => Err(wrong(format!("option {name:?} contains a NUL character"))),
    }
}
