use std::collections::BTreeSet;

use sea_streamer_types::{
    Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};

use crate::{Redis, group::by_name, keys, layout::shard_keys};

impl Redis {
    /// Only listing walks the keyspace.
    async fn scan(&self, pattern: &str, kind: &str) -> Result<BTreeSet<String>> {
        let (mut keys, mut cursor) = (BTreeSet::new(), 0);
        loop {
            let mut scan = redis::pipe();
            scan.cmd("SCAN").arg((cursor, "MATCH", pattern, "COUNT", 1000, "TYPE", kind));
            let [next, page] = self.control.one(&scan).await?.tuple()?;
            // A key that is not text cannot be named as a stream.
            keys.extend(page.list()?.filter_map(|key| String::from_utf8(key.bytes().ok()?).ok()));
            cursor = next.number()?;
            if cursor == 0 {
                return Ok(keys);
            }
        }
    }
}

#[async_trait]
impl Admin for Redis {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        self.create(stream, options).await
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let mut names = self.scan("*", "stream").await?;
        let mut pipeline = redis::pipe();
        for record in self.scan(&format!("{}stream:*", keys::PREFIX), "hash").await? {
            pipeline.cmd("HMGET").arg((record, "name", "shards"));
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
        Ok(self
            .layouts(std::slice::from_ref(stream), None)
            .await?
            .pop()
            .flatten()
            .unwrap_or_default())
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, cursor) in before {
            pipeline.cmd("XTRIM").arg((self.key(shard), "MINID", cursor.next.to_string()));
        }
        self.control.all_ok(&pipeline).await
    }

    async fn delete_stream(&self, stream: &StreamName, shards: u32) -> Result<()> {
        self.check_is_no_shard(stream).await?;
        let keys: Vec<_> = ShardId::all(stream, shards).map(|shard| self.key(&shard)).collect();
        self.control
            .all_ok(
                redis::pipe()
                    .cmd("UNLINK")
                    .arg(keys)
                    .arg((keys::layout(stream), keys::identity(stream))),
            )
            .await
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        let mut pipeline = redis::pipe();
        for key in self.scan("*", "stream").await? {
            pipeline.cmd("XINFO").arg("GROUPS").arg(key);
        }
        let mut names = BTreeSet::new();
        for reply in self.control.run(&pipeline).await? {
            names.extend(by_name(reply)?.into_iter().map(|(name, _)| name));
        }
        Ok(names.into_iter().collect())
    }

    async fn delete_group(&self, group: &str, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for shard in shards {
            pipeline.cmd("XGROUP").arg(("DESTROY", self.key(shard), group));
        }
        self.control.all_ok(&pipeline).await
    }
}
