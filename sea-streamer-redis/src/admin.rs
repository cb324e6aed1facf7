use std::collections::BTreeSet;

use sea_streamer_types::{
    Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};

use crate::{Redis, group::by_name, keys, layout::shard_keys, wire::Pipeline};

impl Redis {
    /// Only listing walks the keyspace.
    async fn scan(&self, pattern: &str, kind: &str) -> Result<BTreeSet<String>> {
        let mut keys = BTreeSet::new();
        for node in self.control.primaries().await {
            let mut cursor = None;
            while cursor != Some(0) {
                let mut scan = Pipeline::new();
                scan.cmd((
                    "SCAN",
                    cursor.unwrap_or(0),
                    ("MATCH", pattern),
                    ("COUNT", 1000),
                    ("TYPE", kind),
                ));
                let [next, page] = self.control.one_on(&node, &scan).await?.tuple()?;
                // A key that is not text cannot be named as a stream.
                keys.extend(
                    page.list()?.filter_map(|key| String::from_utf8(key.bytes().ok()?.into()).ok()),
                );
                cursor = Some(next.number()?);
            }
        }
        Ok(keys)
    }
}

#[async_trait]
impl Admin for Redis {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        self.create(stream, options).await
    }

    async fn alter_stream(
        &self,
        stream: &StreamName,
        old: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        self.check_is_no_shard(stream).await?;
        self.alter(stream, old.shards.unwrap_or(1), new).await
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let mut names = self.scan("*", "stream").await?;
        let mut pipeline = Pipeline::new();
        for record in self.scan(&format!("{}stream:*", keys::PREFIX), "hash").await? {
            pipeline.cmd("HMGET").key(&record).arg(("name", "shards"));
        }
        for reply in self.control.run(&pipeline).await? {
            let [name, shards] = reply.tuple()?;
            if let (Ok(name), Ok(shards @ 2..=0xffff)) = (name.text(), shards.number()) {
                shard_keys(&name.as_str().into(), shards as u32)
                    .iter()
                    .for_each(|key| _ = names.remove(key));
                names.insert(name);
            }
        }
        Ok(names.into_iter().map(StreamName::from).collect())
    }

    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions> {
        Ok(self.layout(stream, None).await?.unwrap_or_default())
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for (shard, cursor) in before {
            pipeline.cmd("XTRIM").key(&self.key(shard)).arg(("MINID", cursor.next.to_string()));
        }
        self.control.all_ok(&pipeline).await
    }

    async fn delete_stream(&self, stream: &StreamName, shards: u32) -> Result<()> {
        self.check_is_no_shard(stream).await?;
        let keys = ShardId::all(stream, shards).map(|shard| self.key(&shard));
        let keys = [keys::layout(stream), keys::identity(stream)].into_iter().chain(keys);
        let mut pipeline = Pipeline::new();
        for keys in self.server.by_slot(keys, String::as_str) {
            pipeline.cmd("UNLINK").keys(&keys);
        }
        self.control.all_ok(&pipeline).await
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        let mut pipeline = Pipeline::new();
        for key in self.scan("*", "stream").await? {
            pipeline.cmd(("XINFO", "GROUPS")).key(&key);
        }
        let mut names = BTreeSet::new();
        for reply in self.control.run(&pipeline).await? {
            names.extend(by_name(reply)?.into_iter().map(|(name, _)| name));
        }
        Ok(names.into_iter().collect())
    }

    async fn delete_group(&self, group: &str, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for shard in shards {
            pipeline.cmd(("XGROUP", "DESTROY")).key(&self.key(shard)).arg(group);
        }
        self.control.all_ok(&pipeline).await
    }
}
