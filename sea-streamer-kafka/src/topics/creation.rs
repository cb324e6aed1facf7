//! Creating a topic, on a cluster whose policy may refuse some of the settings that we would like.

use std::time::Duration;

use rdkafka::{consumer::Consumer, error::RDKafkaErrorCode as Code};
use sea_streamer_types::{ErrorKind, Position, Result, ShardId, StreamName, StreamOptions};

use super::Described;
use super::{Setting, Topics, requests};
use crate::{client::retry_blocking, offsets::await_leaders};

const SMALLEST_SEGMENT: u64 = 1 << 20;
const DEFAULT_SEGMENT: u64 = 1 << 30;
const DEFAULT_SEGMENT_AGE: Duration = Duration::from_secs(7 * 86_400);
/// What Kafka Streams asks for its own topics, so managed services tend to allow it.
pub(super) const MODEST_SEGMENT: u64 = 50 << 20;
const MODEST_SEGMENT_AGE: Duration = Duration::from_secs(4 * 3600);
/// A busy broker makes the files of many partitions far more slowly than it answers a question.
const CREATION_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct NewTopic {
    pub(super) partitions: Option<u32>,
    pub(super) replication: Option<u32>,
    /// Without these it would not be the topic that was asked for.
    pub(super) required: Vec<Setting>,
    /// These are given up last, and their absence is noticed when the topic is checked.
    pub(super) wanted: Vec<Setting>,
    pub(super) segment_bytes: Option<u64>,
    pub(super) segment_age: Option<Duration>,
}

impl NewTopic {
    pub(crate) fn from_options(options: &StreamOptions) -> Self {
        let mut required = Vec::new();
        let is_limited = options.max_age.is_some() || options.max_bytes.is_some();
        let policy = match (options.compact, is_limited) {
            (true, true) => Some("compact,delete"),
            (true, false) => Some("compact"),
            (false, true) => Some("delete"),
            (false, false) => None,
        };
        required.extend(policy.map(|policy| Setting::new("cleanup.policy", policy)));
        let millis = options.max_age.map(|age| age.as_millis());
        for (name, limit) in
            [("retention.ms", millis), ("retention.bytes", options.max_bytes.map(u128::from))]
        {
            match limit {
                Some(limit) => required.push(Setting::new(name, limit)),
                // Adding `delete` for one limit would turn on the broker's default for the other.
                None if options.compact && is_limited => required.push(Setting::new(name, -1)),
                None => {}
            }
        }
        Self {
            partitions: options.shards,
            replication: options.replication,
            required,
            wanted: Vec::new(),
            // Kafka deletes whole segments only, so a limit needs segments well below it.
            segment_bytes: (options.max_bytes)
                .map(|bytes| (bytes / 4).clamp(SMALLEST_SEGMENT, DEFAULT_SEGMENT)),
            segment_age: (options.max_age)
                .map(|age| (age / 2).clamp(Duration::from_secs(1), DEFAULT_SEGMENT_AGE)),
        }
    }

    /// The settings to try, from the best to the least that will do.
    fn attempts(&self) -> Vec<Vec<Setting>> {
        let plain = [&self.required[..], &self.wanted].concat();
        let with_segments = |least_bytes: u64, least_age: Duration| {
            let bytes = self.segment_bytes.map(|bytes| bytes.max(least_bytes));
            let millis = self.segment_age.map(|age| age.max(least_age).as_millis());
            let mut settings = plain.clone();
            settings.extend(bytes.map(|bytes| Setting::new("segment.bytes", bytes)));
            settings.extend(millis.map(|millis| Setting::new("segment.ms", millis)));
            settings
        };
        let mut attempts = vec![
            with_segments(0, Duration::ZERO),
            with_segments(MODEST_SEGMENT, MODEST_SEGMENT_AGE),
            plain.clone(),
            self.required.clone(),
        ];
        attempts.dedup();
        attempts
    }
}

fn is_about_settings(code: Code) -> bool {
    matches!(code, Code::PolicyViolation | Code::InvalidConfig | Code::InvalidRequest)
}

impl Topics {
    /// Sets the limits that differ, and segments to suit them if the cluster allows that.
    pub(crate) async fn change_limits(
        &self,
        topic: &StreamName,
        old: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        if (old.max_age, old.max_bytes) == (new.max_age, new.max_bytes) {
            return Ok(());
        }
        if let Described::Withheld(why) = self.settings_of_existing(topic, Duration::ZERO).await? {
            let problem = format!("cannot change limits that cannot be read: {why}");
            return Err(self.config().address.error(ErrorKind::Unauthorized, problem));
        }
        let wanted = NewTopic::from_options(new);
        let limits = [
            ("retention.ms", new.max_age.map(|age| age.as_millis() as u64)),
            ("retention.bytes", new.max_bytes),
        ];
        // The policy comes last, because adding `delete` turns on whatever limits the topic has.
        for (name, limit) in limits {
            self.set(topic, &Setting::new(name, limit.map_or(-1, i128::from))).await?;
        }
        for setting in wanted.required.iter().filter(|it| it.name == "cleanup.policy") {
            self.set(topic, setting).await?;
        }
        let best = wanted.attempts().swap_remove(0);
        for setting in best.iter().filter(|it| it.name.starts_with("segment.")) {
            if let Err(error) = self.set(topic, setting).await {
                tracing::warn!(
                    "Kafka deletes whole segments only, so the topic can run well past its limits: {error}"
                );
            }
        }
        self.forget(topic);
        Ok(())
    }

    /// Returns whether the cluster took all of the settings.
    pub(crate) async fn create(&self, topic: &StreamName, new: NewTopic) -> Result<bool> {
        let (control, name) = (self.control.clone(), topic.clone());
        let created = self.config().blocking(move || {
            let config = &control.config;
            let timeout = config.timeout.max(CREATION_TIMEOUT);
            // A request goes to the controller that the client last heard of, which may be gone.
            _ = control.shard_count(&name);
            let mut created = Ok(true);
            for (number, settings) in new.attempts().iter().enumerate() {
                let (partitions, copies) = (new.partitions, new.replication);
                created = requests::create(&control, &name, partitions, copies, settings, timeout)
                    .map(|()| number == 0);
                if !created.as_ref().is_err_and(|refusal| is_about_settings(refusal.code)) {
                    break;
                }
            }
            created.map_err(|refusal| refusal.into_error(config, "create the topic", &name))
        });
        let is_as_asked = created.await?;
        self.forget(topic);
        Ok(is_as_asked)
    }

    /// Creates a topic that was seen to be missing. Returns false if somebody else has done so since.
    pub(crate) async fn create_missing(&self, topic: &StreamName, new: NewTopic) -> Result<bool> {
        match self.create(topic, new).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|_| true),
        }
    }

    /// Waits until every partition of a new topic serves. The topic exists even if that takes too
    /// long, and its users wait for it in their turn, so that is no failure.
    pub(crate) async fn await_service(&self, topic: &StreamName) {
        let (control, topic) = (self.control.clone(), topic.clone());
        let served = self.config().blocking(move || {
            retry_blocking(control.config.timeout.max(CREATION_TIMEOUT), || {
                let count = await_leaders(control.client.client(), &control.config, &topic)?;
                // A leader is named a moment before it serves.
                let shards: Vec<_> = ShardId::all(&topic, count).collect();
                control.locate(&shards, Position::Latest).map_err(|error| {
                    let may_pass = error.is_retryable() || error.kind() == ErrorKind::NotFound;
                    error.with_retryable(may_pass).with_stream(&topic)
                })
            })
        });
        if let Err(error) = served.await {
            tracing::warn!("the topic was created, but does not serve yet: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempts(options: StreamOptions) -> Vec<String> {
        let text = |settings: &Vec<Setting>| {
            settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
        };
        NewTopic::from_options(&options).attempts().iter().map(text).collect()
    }

    #[test]
    fn segments_are_given_up_and_limits_are_not() {
        assert_eq!(attempts(StreamOptions::new()), [""]);
        assert_eq!(attempts(StreamOptions::new().compact(true)), ["cleanup.policy=compact"]);
        let asked = "cleanup.policy=compact,delete retention.ms=60000 retention.bytes=-1";
        assert_eq!(
            attempts(StreamOptions::new().compact(true).max_age(Duration::from_secs(60))),
            [" segment.ms=30000", " segment.ms=14400000", ""].map(|more| format!("{asked}{more}"))
        );
    }
}
