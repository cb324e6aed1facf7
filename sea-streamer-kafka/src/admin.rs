use std::{sync::Arc, time::Duration};

use rdkafka::{
    admin::{AdminClient, AdminOptions, NewPartitions},
    consumer::Consumer,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{
    MemberInfo, Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};
use tokio::time::timeout;

use crate::{
    Kafka,
    client::{LogContext, OffThread, retry_blocking},
    config::Config,
    ffi,
    offsets::list_at,
    topics::{Described, NewTopic, Role},
};

/// A client for one request, because administration is rare and a client costs threads.
async fn admin_client(
    config: &Arc<Config>,
) -> Result<(OffThread<AdminClient<LogContext>>, AdminOptions)> {
    let (threads, config) = (&config.threads, config.clone());
    threads
        .run(move || {
            let client = config.client(&config.for_control(), LogContext::default(), |_| {})?;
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

#[async_trait]
impl Admin for Kafka {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        if !self.topics.create(stream, NewTopic::from_options(options)).await? {
            tracing::warn!(
                "the cluster refused small segments for topic {stream:?}, and deletes whole segments \
                 only, so the topic can run well past its limits"
            );
        }
        self.topics.await_service(stream).await;
        Ok(())
    }

    async fn alter_stream(
        &self,
        stream: &StreamName,
        old: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        self.topics.change_limits(stream, old, new).await?;
        let Some(shards) = new.shards.filter(|_| new.shards > old.shards) else { return Ok(()) };
        let (client, timeouts) = admin_client(&self.config).await?;
        let more = NewPartitions::new(stream, shards as usize);
        let added = client.create_partitions([&more], &timeouts).await;
        outcome(&self.config, "add partitions", added)?;
        let (control, topic) = (self.control.clone(), stream.clone());
        let await_news = move || {
            retry_blocking(control.config.timeout, || match control.shard_count(&topic)? {
                Some(count) if count >= shards => Ok(()),
                _ => Err(control.config.refusal("see the new partitions", Code::OperationTimedOut)),
            })
        };
        self.config.blocking(await_news).await?;
        self.topics.await_service(stream).await;
        Ok(())
    }

    async fn ensure_repartition_stream(&self, stream: &StreamName, shards: u32) -> Result<()> {
        if !self.topics.exists(stream).await? {
            let new = Role::Repartition.new_topic(shards, &self.config);
            self.topics.create_missing(stream, new).await?;
            self.topics.await_service(stream).await;
        }
        self.topics.check(stream, Role::Repartition, Duration::ZERO).await
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let control = self.control.clone();
        self.config
            .blocking(move || {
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
        let mut options = StreamOptions::new();
        match self.topics.settings_of_existing(stream, Duration::ZERO).await? {
            Described::Known(settings) => {
                options.max_age = settings.max_age();
                options.max_bytes = settings.max_bytes();
                options.compact = settings.compacts();
            }
            // Its shards can still be described, and that is all that many callers want.
            Described::Withheld(why) => {
                tracing::warn!("retention and compaction are unknown, and left out: {why}");
            }
        }
        let (control, stream) = (self.control.clone(), stream.clone());
        options.replication = self
            .config
            .blocking(move || {
                let metadata = control.client.fetch_metadata(Some(&stream), control.config.timeout);
                let metadata = metadata.map_err(|error| control.config.failure(doing, error))?;
                let partition =
                    metadata.topics().first().and_then(|topic| topic.partitions().first());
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
        self.topics.forget(stream);
        let (control, stream) = (self.control.clone(), stream.clone());
        self.config
            .blocking(move || {
                retry_blocking(control.config.timeout, || match control.shard_count(&stream)? {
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
        self.config
            .blocking(move || {
                let names = ffi::group_names(control.client.client(), control.config.timeout);
                names.map_err(|code| control.config.refusal("list groups", code))
            })
            .await
    }

    async fn members(&self, group: &str) -> Result<Vec<MemberInfo>> {
        let (client, _) = admin_client(&self.config).await?;
        let (config, group) = (self.config.clone(), group.to_owned());
        self.config
            .blocking(move || {
                retry_blocking(config.timeout, || {
                    match ffi::members(client.inner(), &group, None, config.timeout) {
                        Err(Code::GroupIdNotFound) => Ok(Vec::new()),
                        members => {
                            members.map_err(|code| config.refusal("describe the group", code))
                        }
                    }
                })
            })
            .await
    }

    async fn delete_group(&self, group: &str, _: &[ShardId]) -> Result<()> {
        let (client, options) = admin_client(&self.config).await?;
        let options = options.request_timeout(Some(ffi::COORDINATOR_TIMEOUT));
        let deleted = timeout(self.config.timeout, client.delete_groups(&[group], &options)).await;
        let deleted = deleted.unwrap_or(Err(KafkaError::AdminOp(Code::OperationTimedOut)));
        outcome(&self.config, "delete the group", deleted)
    }
}
