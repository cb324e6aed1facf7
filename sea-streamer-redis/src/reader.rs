//! Reads any number of shards over one connection to each node.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use sea_streamer_types::{
    Message, Result,
    backend::{Fetched, Reader, Want, async_trait},
};

use crate::{
    Redis,
    entry::Entries,
    extent::{Extent, id_before},
    loss,
    net::{BLOCK_MILLIS, Link, Watcher},
    wire::{Confirm, Pipeline, Reply},
};

const READ_BYTES: usize = 1 << 20;
const LONGEST_PAGE: usize = 2000;
/// Bounds a reply even if every shard of very many has a backlog at once.
const MOST_ENTRIES: usize = 16_000;
/// With so few shards, asking for all their extents with each read costs less than a second trip.
const FEW_SHARDS: usize = 2;
const CHECK_QUIET_SHARDS: Duration = Duration::from_millis(BLOCK_MILLIS);

pub(crate) struct RedisReader {
    redis: Redis,
    /// Absent during a read, so that cancelling one closes the socket that it is blocking.
    idle: Option<Link>,
    watcher: Watcher,
    /// The COUNT for each shard. It starts low, because entries may be huge.
    page: usize,
    /// The last read found nothing in any slot, so the next waits first.
    is_dry: bool,
    checked_all: Instant,
}

/// What was read of one shard.
struct Page {
    want: usize,
    messages: Vec<Message>,
    is_last: bool,
}

impl RedisReader {
    pub(crate) fn new(redis: Redis) -> Self {
        let watcher = Watcher::new(redis.server.clone());
        Self { redis, idle: None, watcher, page: 4, is_dry: false, checked_all: Instant::now() }
    }

    /// A bad entry is an error only once it is first.
    fn decode(&self, wants: &[Want], want: usize, entries: Reply, count: usize) -> Result<Page> {
        let entries = Entries::new(&wants[want].shard, &self.redis.server.options.field, entries)?;
        let mut page = Page {
            want,
            is_last: entries.len() < count,
            messages: Vec::with_capacity(entries.len().min(count)),
        };
        for entry in entries {
            match entry {
                Ok(message) => page.messages.push(message),
                Err(error) if page.messages.is_empty() => return Err(error),
                Err(_) => return Ok(Page { is_last: false, ..page }),
            }
        }
        Ok(page)
    }

    fn adapt_page(&mut self, pages: &[Page]) {
        let size =
            |m: &Message| 256 + m.payload().map_or(0, <[u8]>::len) + m.key().map_or(0, <[u8]>::len);
        let busy = pages.iter().map(|page| &page.messages).filter(|messages| !messages.is_empty());
        // What a page of one entry from each busy shard weighs.
        let row: usize = busy.map(|ms| ms.iter().map(size).sum::<usize>() / ms.len()).sum();
        if let Some(fitting) = READ_BYTES.checked_div(row) {
            self.page = fitting.clamp(1, LONGEST_PAGE.min(self.page * 8));
        }
    }
}

#[async_trait]
impl Reader for RedisReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let server = self.redis.server.clone();
        let keys: Vec<_> = wants.iter().map(|want| self.redis.key(&want.shard)).collect();
        let sources = || keys.iter().cloned().zip(wants.iter().map(|want| id_before(want.from)));
        let groups = server.by_slot(sources(), |(key, _)| key);
        let is_finite = wants.iter().any(|want| want.until.is_some());
        if std::mem::take(&mut self.is_dry) && !is_finite && groups.len() > 1 {
            self.watcher.wait(sources().collect()).await?;
        }

        let count = self.page.min(MOST_ENTRIES / wants.len()).max(1);
        let block = (!is_finite && groups.len() == 1).then_some(("BLOCK", BLOCK_MILLIS));
        let (reads, mut pipeline) = (groups.len(), Pipeline::confirming(Confirm::Reads));
        for group in groups {
            let (keys, ids): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            pipeline.cmd(("XREAD", "COUNT", count, block, "STREAMS")).keys(&keys).arg(ids);
        }
        let asks_all = is_finite || wants.len() <= FEW_SHARDS;
        for key in keys.iter().filter(|_| asks_all) {
            Extent::ask(&mut pipeline, key);
        }
        let link = self.idle.take().unwrap_or_else(|| Link::new(server.clone()));
        let mut replies = link.once(pipeline).await?.into_iter();
        let mut entries = HashMap::new();
        for reply in replies.by_ref().take(reads) {
            entries.extend(reply.entries_by_key()?);
        }

        // A quiet shard is checked for loss now and then, and when it is about to finish.
        self.is_dry = entries.is_empty();
        let checks_all = asks_all || self.checked_all.elapsed() >= CHECK_QUIET_SHARDS;
        if checks_all {
            self.checked_all = Instant::now();
        }
        let (mut pages, mut xinfo) = (Vec::new(), Pipeline::new());
        for (want, key) in keys.iter().enumerate() {
            pages.push(match entries.remove(key) {
                Some(entries) => self.decode(wants, want, entries, count)?,
                None if checks_all => Page { want, messages: Vec::new(), is_last: true },
                None => continue,
            });
            if !asks_all {
                Extent::ask(&mut xinfo, key);
            }
        }
        let extents = if asks_all { replies.collect() } else { link.once(xinfo).await? };
        self.idle = Some(link);
        self.adapt_page(&pages);

        let mut fetched = Vec::new();
        for (Page { want: index, messages, is_last }, extent) in pages.into_iter().zip(extents) {
            let (want, extent) = (&wants[index], Extent::read(extent)?);
            fetched.extend(loss::account(&server.address, index, want, &messages, extent));
            let reached =
                messages.last().map_or(want.from.next, |last| last.sequence().successor());
            if !messages.is_empty() {
                fetched.push(Fetched::Messages(index, messages));
            }
            match want.until {
                Some(until) if is_last => fetched.push(Fetched::Skipped(index, until)),
                // At the end the count is known for certain, whatever it was before.
                _ if reached == extent.end().next => {
                    fetched.push(Fetched::Skipped(index, extent.end()))
                }
                _ => {}
            }
        }
        Ok(fetched)
    }
}
