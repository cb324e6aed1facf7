//! Reads shards from given cursors to their present ends, outside any group.

use sea_streamer_types::{
    ConsumerOptions, Message, Position, Result, ShardId,
    backend::{Backend, Cursor, Reader, Want},
    internal::{Step, advance, place_of},
};

pub(crate) struct Scan {
    reader: Box<dyn Reader>,
    /// Each shard with where it has been read to, and its end.
    shards: Vec<(ShardId, Cursor, Cursor)>,
}

impl Scan {
    /// The shards are of one stream, and there is at least one. `group` is the one whose messages these are, on
    /// a server that keeps them for each group.
    pub(crate) async fn open(
        backend: &dyn Backend,
        group: Option<&str>,
        from: Vec<(ShardId, Cursor)>,
    ) -> Result<Self> {
        let shards: Vec<_> = from.iter().map(|(shard, _)| shard.clone()).collect();
        let stream = shards[0].stream();
        backend
            .shard_counts(std::slice::from_ref(stream), backend.address().url().option("shards")?)
            .await?;
        let ends = backend.locate(&shards, Position::Latest).await?;
        let group = group.filter(|_| backend.forgets_what_is_read());
        let options = group.into_iter().fold(ConsumerOptions::new(), ConsumerOptions::group);
        let reader = backend.reader(&options.for_streams(&[stream])?).await?;
        let shards =
            from.into_iter().zip(ends).map(|((shard, at), end)| (shard, at, end)).collect();
        Ok(Self { reader, shards })
    }

    /// Reads no more of the other shards.
    #[cfg(feature = "topology")]
    pub(crate) fn retain(&mut self, keep: impl Fn(&ShardId) -> bool) {
        self.shards.retain(|(shard, ..)| keep(shard));
    }

    /// Empty at the end.
    ///
    /// # Errors
    /// The server's, or a loss.
    pub(crate) async fn next(&mut self) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        loop {
            self.shards.retain(|(_, at, end)| at.next < end.next);
            if self.shards.is_empty() || !messages.is_empty() {
                return Ok(messages);
            }
            let want =
                |(shard, at, end): &(ShardId, _, _)| Want::new(shard.clone(), *at, Some(*end));
            let wants: Vec<_> = self.shards.iter().map(want).collect();
            for fetched in self.reader.read(&wants).await? {
                let Some((shard, at, end)) = self.shards.get_mut(place_of(&fetched)) else {
                    continue;
                };
                for step in advance(shard, at, Some(*end), fetched) {
                    match step {
                        Step::Messages(read) => messages.extend(read),
                        Step::Jump(_) => {}
                        Step::Loss(.., error) => return Err(error),
                    }
                }
            }
        }
    }
}

/// The first message from `cursor` on.
pub(crate) async fn message_at(
    backend: &dyn Backend,
    group: Option<&str>,
    shard: &ShardId,
    cursor: Cursor,
) -> Result<Option<Message>> {
    let mut scan = Scan::open(backend, group, vec![(shard.clone(), cursor)]).await?;
    Ok(scan.next().await?.into_iter().next())
}
