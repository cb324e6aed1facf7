use std::{sync::Arc, time::Duration};

use rdkafka::{
    admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    consumer::Consumer,
    error::{KafkaResult, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{
    ErrorKind, MemberInfo, Position, Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};

use crate::{
    Kafka,
    client::{Journal, OffThread, blocking, patiently},
    config::Config,
    ffi,
    offsets::{await_leaders, list_at},
};

const SMALLEST_SEGMENT: u64 = 1 << 20;
const DEFAULT_SEGMENT: u64 = 1 << 30;
const DEFAULT_SEGMENT_AGE: Duration = Duration::from_secs(7 * 86_400);

/// A client for one request, because administration is rare and a client costs threads.
async fn admin_client(
    config: &Arc<Config>,
) -> Result<(OffThread<AdminClient<Journal>>, AdminOptions)> {
    let config = config.clone();
    blocking(move || {
        let client = config.client(&config.for_control(), Journal::default(), |_| {})?;
        let timeout = Some(config.timeout);
        Ok((client, AdminOptions::new().request_timeout(timeout).operation_timeout(timeout)))
    })
    .await
}

fn outcome(
    config: &Config,
    doing: &str,
    results: KafkaResult<Vec<Result<String, (String, Code)>>>,
) -> Result<()> {
    let results = results.map_err(|error| config.failure(doing, error))?;
    results
        .into_iter()
        .try_for_each(|result| result.map(drop).map_err(|(_, code)| config.refusal(doing, code)))
}

pub(crate) async fn create_topic(
    config: &Arc<Config>,
    stream: &StreamName,
    options: &StreamOptions,
) -> Result<()> {
    // Kafka deletes whole segments only, so a limit needs segments well below it.
    let mut settings = Vec::new();
    if let Some(age) = options.max_age {
        settings.push(("retention.ms", age.as_millis().to_string()));
        settings.push((
            "segment.ms",
            (age / 2).clamp(Duration::from_secs(1), DEFAULT_SEGMENT_AGE).as_millis().to_string(),
        ));
    }
    if let Some(bytes) = options.max_bytes {
        settings.push(("retention.bytes", bytes.to_string()));
        settings.push((
            "segment.bytes",
            (bytes / 4).clamp(SMALLEST_SEGMENT, DEFAULT_SEGMENT).to_string(),
        ));
    }
    if options.compact {
        settings.push((
            "cleanup.policy",
            if settings.is_empty() { "compact" } else { "compact,delete" }.into(),
        ));
    }
    if stream.starts_with(crate::task::TABLE_PREFIX) {
        // The open segment is never compacted, and whoever opens a task has to read it.
        settings.push(("segment.bytes", (8 * SMALLEST_SEGMENT).to_string()));
    }
    let or_default = |number: Option<u32>| number.map_or(-1, |n| n.try_into().unwrap_or(i32::MAX));
    let topic = NewTopic::new(
        stream,
        or_default(options.shards),
        TopicReplication::Fixed(or_default(options.replication)),
    );
    let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
    let (client, timeouts) = admin_client(config).await?;
    let results = client.create_topics([&topic], &timeouts).await;
    outcome(config, "create the topic", results).map_err(|error| error.with_stream(stream))
}

#[async_trait]
impl Admin for Kafka {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        create_topic(&self.config, stream, options).await?;
        let (control, stream) = (self.control.clone(), stream.clone());
        blocking(move || {
            let count = await_leaders(control.client.client(), &control.config, &stream)?;
            // A leader is named a moment before it serves.
            let shards: Vec<_> = ShardId::all(&stream, count).collect();
            patiently(control.config.timeout, || {
                control.locate(&shards, Position::Latest).map(drop).map_err(|error| {
                    let is_news = error.kind() == ErrorKind::NotFound;
                    error.with_retryable(is_news)
                })
            })
        })
        .await
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let control = self.control.clone();
        blocking(move || {
            let metadata = control.client.fetch_metadata(None, control.config.timeout);
            let metadata =
                metadata.map_err(|error| control.config.failure("list topics", error))?;
            let names = metadata.topics().iter().map(|topic| topic.name());
            Ok(names.filter(|name| !name.starts_with("__")).map(StreamName::from).collect())
        })
        .await
    }

    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions> {
        let doing = "describe the topic";
        let (client, timeouts) = admin_client(&self.config).await?;
        let described =
            client.describe_configs([&ResourceSpecifier::Topic(stream)], &timeouts).await;
        let described = described.map_err(|error| self.config.failure(doing, error))?.pop();
        let settings = described
            .unwrap_or(Err(Code::UnknownTopic))
            .map_err(|code| self.config.refusal(doing, code))?;
        let text =
            |name| settings.get(name).and_then(|entry| entry.value.as_deref()).unwrap_or_default();
        let limit =
            |name| text(name).parse().ok().filter(|_| text("cleanup.policy").contains("delete"));

        let mut options = StreamOptions::new();
        options.max_age = limit("retention.ms").map(Duration::from_millis);
        options.max_bytes = limit("retention.bytes");
        options.compact = text("cleanup.policy").contains("compact");
        let (control, stream) = (self.control.clone(), stream.clone());
        options.replication = blocking(move || {
            let metadata = control.client.fetch_metadata(Some(&stream), control.config.timeout);
            let metadata = metadata.map_err(|error| control.config.failure(doing, error))?;
            let partition = metadata.topics().first().and_then(|topic| topic.partitions().first());
            Ok(partition.map(|partition| partition.replicas().len() as u32))
        })
        .await?;
        Ok(options)
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        let (client, timeouts) = admin_client(&self.config).await?;
        let trimmed = client.delete_records(&list_at(before), &timeouts).await;
        let trimmed =
            trimmed.and_then(|list| list.elements().iter().try_for_each(|entry| entry.error()));
        trimmed.map_err(|error| self.config.failure("trim the topic", error))
    }

    async fn delete_stream(&self, stream: &StreamName, _: u32) -> Result<()> {
        let (client, timeouts) = admin_client(&self.config).await?;
        outcome(
            &self.config,
            "delete the topic",
            client.delete_topics(&[stream], &timeouts).await,
        )?;
        let (control, stream) = (self.control.clone(), stream.clone());
        blocking(move || {
            patiently(control.config.timeout, || match control.shard_count(&stream)? {
                Some(_) => {
                    Err(control.config.refusal("see the topic gone", Code::OperationTimedOut))
                }
                None => Ok(()),
            })
        })
        .await
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        let control = self.control.clone();
        blocking(move || {
            let names = ffi::group_names(control.client.client(), control.config.timeout);
            names.map_err(|code| control.config.refusal("list groups", code))
        })
        .await
    }

    async fn members(&self, group: &str) -> Result<Vec<MemberInfo>> {
        let (control, group) = (self.control.clone(), group.to_owned());
        blocking(move || {
            let config = &control.config;
            patiently(config.timeout, || {
                match ffi::members(control.client.client(), &group, config.timeout) {
                    Err(Code::GroupIdNotFound) => Ok(Vec::new()),
                    members => members.map_err(|code| config.refusal("describe the group", code)),
                }
            })
        })
        .await
    }

    async fn delete_group(&self, group: &str, _: &[ShardId]) -> Result<()> {
        let (client, timeouts) = admin_client(&self.config).await?;
        outcome(&self.config, "delete the group", client.delete_groups(&[group], &timeouts).await)
    }
}
