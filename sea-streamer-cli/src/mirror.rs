//! `relay --mirror`: makes each copy with the shards of its original.

use std::{collections::HashMap, sync::Mutex};

use sea_streamer::{
    Capability, ConsumerOptions, ErrorKind, Message, Record, Registry, Result, SeaStreamer,
    StreamChanges, StreamName, StreamOptions, StreamUrl, Streamer, backend::Subscription,
};

use sea_streamer_types::internal::is_same_server;

use crate::{extent::shards_of, wrong};

pub(crate) struct Mirror {
    source: SeaStreamer,
    target: SeaStreamer,
    /// The target's one stream. Otherwise each keeps its name.
    renamed: Option<StreamName>,
    /// How many of each original's shards its copy is known to have.
    ready: Mutex<HashMap<StreamName, u32>>,
}

impl Mirror {
    pub(crate) async fn open(
        source: &str,
        target: &str,
        options: &ConsumerOptions,
    ) -> Result<Self> {
        let (source, target) =
            (SeaStreamer::connect(source).await?, SeaStreamer::connect(target).await?);
        if !source.capabilities().has(Capability::Admin) {
            return Err(wrong(format!(
                "--mirror needs to know the shards of FROM, which {} cannot tell",
                source.server()
            )));
        }
        let subscription = Subscription::of(&*source.backend(), options.clone())?;
        if subscription.work_queue {
            return Err(wrong(
                "--mirror keeps the order of each shard, which balance=messages gives up",
            ));
        }
        let renamed = match (&subscription.streams[..], target.backend().address().streams()) {
            ([_], [only]) => Some(only.clone()),
            (_, [_]) => {
                return Err(wrong("--mirror cannot merge streams; name the server alone as TO"));
            }
            _ => None,
        };
        let is_same_name = renamed.as_ref().is_none_or(|name| subscription.includes(name));
        if is_same_name && is_same_server(&source.server(), &target.server()) {
            return Err(wrong(
                "a stream cannot be its own mirror; give TO another server, or another name",
            ));
        }
        let mirror = Self { source, target, renamed, ready: Mutex::default() };
        let shards = shards_of(&*mirror.source.backend(), &subscription).await?;
        for shards in shards.chunk_by(|a, b| a.stream() == b.stream()) {
            mirror.prepare(shards[0].stream(), false).await?;
        }
        Ok(mirror)
    }

    /// Where the message goes. Its stream may be new, or have grown.
    pub(crate) async fn place<'a>(&'a self, message: &'a Message) -> Result<&'a StreamName> {
        let ready = self.ready.lock().ok().and_then(|ready| ready.get(message.stream()).copied());
        if ready.is_none_or(|shards| message.shard() >= shards) {
            // Its large future would otherwise be copied for every message that is relayed.
            Box::pin(self.prepare(message.stream(), ready.is_some())).await?;
        }
        Ok(self.renamed.as_ref().unwrap_or(message.stream()))
    }

    async fn prepare(&self, stream: &StreamName, may_grow: bool) -> Result<()> {
        let (copy, original) =
            (self.renamed.as_ref().unwrap_or(stream), self.source.describe_stream(stream).await?);
        let shards = original.shards.len() as u32;
        if self.target.capabilities().has(Capability::Admin) {
            match self
                .target
                .create_stream(copy, self.options_for(original.options).shards(shards))
                .await
            {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    self.match_shards(copy, shards, may_grow).await?
                }
                created => created?,
            }
        }
        self.ready.lock().iter_mut().for_each(|ready| _ = ready.insert(stream.clone(), shards));
        Ok(())
    }

    /// Another kind of server has other limits, and a copy there is often meant to outlive its original.
    fn options_for(&self, mut original: StreamOptions) -> StreamOptions {
        original.replication = None;
        let is_alike = self.source.capabilities() == self.target.capabilities();
        if is_alike { original } else { StreamOptions::new() }
    }

    async fn match_shards(&self, copy: &StreamName, shards: u32, may_grow: bool) -> Result<()> {
        let count = async || {
            Ok::<_, sea_streamer::Error>(
                self.target.describe_stream(copy).await?.shards.len() as u32
            )
        };
        let mut found = count().await?;
        if found < shards && may_grow {
            let altered = self.target.alter_stream(copy, StreamChanges::new().shards(shards)).await;
            // Another member of the group may have been quicker.
            found = if altered.is_ok() { shards } else { count().await? };
            altered.or_else(|error| if found == shards { Ok(()) } else { Err(error) })?;
        }
        if found == shards {
            return Ok(());
        }
        let advice = if found < shards {
            format!("run `stream alter --shards {shards}` on it")
        } else {
            "delete it".to_owned()
        };
        let problem = format!(
            "the mirror has {found} shard(s), and its original {shards}; {advice}, or name another"
        );
        Err(wrong(problem).with_stream(copy).with_server(self.target.server()))
    }
}

/// Backends whose messages from `source` have what [`with_original`] needs, if the target can use that.
pub(crate) fn keeping_originals(source: &StreamUrl, target: &StreamUrl) -> Registry {
    let is_redis =
        |url: &StreamUrl| url.scheme().starts_with("redis") || url.scheme().starts_with("valkey");
    let registry = Registry::default();
    if is_redis(source) && is_redis(target) {
        #[cfg(feature = "redis")]
        return registry.register(source.scheme(), |url| async {
            let redis = sea_streamer::redis::RedisStreamer::connect_with(url, Default::default());
            Ok(redis.await?.keeping_entries())
        });
    }
    registry
}

#[cfg_attr(not(feature = "redis"), expect(unused_variables, reason = "only Redis has originals"))]
pub(crate) fn with_original(record: Record, message: &Message, keeps_time: bool) -> Record {
    #[cfg(feature = "redis")]
    let record = sea_streamer::redis::RedisStreamer::original(message, keeps_time)
        .into_iter()
        .fold(record, Record::with_original);
    record
}
