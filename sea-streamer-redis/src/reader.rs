//! Reads any number of shards over one connection, and notices what trimming took away.

use sea_streamer_types::{
    ErrorKind, Message, Result,
    backend::{Cursor, Fetched, Reader, Want, async_trait},
};

use crate::{
    Redis,
    connection::Connection,
    entry,
    extent::{Extent, id_before},
    reply::Reply,
};

const BLOCK_MILLIS: u64 = 2000;
const READ_BYTES: usize = 1 << 20;
const LONGEST_PAGE: usize = 1000;
/// Bounds a reply even if every shard of very many has a backlog at once.
const MOST_ENTRIES: usize = 16_000;

pub(crate) struct RedisReader {
    redis: Redis,
    /// Absent during a read, so that cancelling one closes the socket that it is blocking.
    idle: Option<Connection>,
    /// The COUNT for each shard. It starts low, because entries may be huge.
    page: usize,
}

impl RedisReader {
    pub(crate) fn new(redis: Redis) -> Self {
        Self { redis, idle: None, page: 4 }
    }

    /// Also says whether these are all the entries. A bad entry is an error only once it is first.
    fn decode(&self, want: &Want, entries: Reply, page: usize) -> Result<(Vec<Message>, bool)> {
        let entries = entries.list()?;
        let is_last_page = entries.len() < page;
        let mut messages = Vec::with_capacity(entries.len());
        for entry in entries {
            match entry::decode(&want.shard, &self.redis.server.options.field, entry) {
                Ok(message) => messages.push(message),
                Err(error) if messages.is_empty() => return Err(error),
                Err(_) => return Ok((messages, false)),
            }
        }
        Ok((messages, is_last_page))
    }

    fn adapt_page(&mut self, read: &[(usize, Vec<Message>, bool)]) {
        let size =
            |m: &Message| 256 + m.payload().map_or(0, <[u8]>::len) + m.key().map_or(0, <[u8]>::len);
        let busy = read.iter().filter(|(_, messages, _)| !messages.is_empty());
        // What a page of one entry from each busy shard weighs.
        let row: usize = busy.map(|(_, ms, _)| ms.iter().map(size).sum::<usize>() / ms.len()).sum();
        if let Some(fitting) = READ_BYTES.checked_div(row) {
            self.page = fitting.clamp(1, LONGEST_PAGE.min(self.page * 8));
        }
    }

    /// Compares `extent`, taken just after reading `messages`, with where the read began.
    fn account(
        &self,
        index: usize,
        want: &Want,
        messages: &[Message],
        extent: Extent,
    ) -> Option<Fetched> {
        let (from, beginning) = (want.from, extent.beginning());
        let has_shrunk = !extent.has_deletions && from.ordinal > Some(extent.added);
        // In the same stream, entries that we have read are either still there or counted as removed.
        let has_no_past =
            from.ordinal > Some(0) && extent.removed() == 0 && beginning.next >= from.next;
        if has_shrunk || has_no_past || extent.end().next < from.next {
            tracing::warn!(
                "{} was deleted or replaced while being read; any messages unread then are lost",
                want.shard
            );
            let to = if messages.is_empty() { beginning } else { Cursor::new(from.next, None) };
            return Some(Fetched::Skipped(index, to));
        }
        if beginning.next <= from.next {
            return None;
        }
        // Trimming may have taken some of these since we read them; those are not lost.
        let saved = messages.partition_point(|message| message.sequence() < beginning.next) as u64;
        let removed_unseen = extent.removed().saturating_sub(saved);
        let lost =
            removed_unseen.checked_sub(from.ordinal.unwrap_or(0)).filter(|&lost| lost > 0)?;
        let to = if messages.is_empty() {
            beginning
        } else {
            Cursor::new(from.next, Some(removed_unseen))
        };
        if from.ordinal.is_none() || extent.has_deletions {
            tracing::warn!(
                "{} was trimmed past this consumer, so unread messages may be lost",
                want.shard
            );
            return Some(Fetched::Skipped(index, to));
        }
        let message =
            format!("{lost} unread message(s) of shard {} were trimmed away", want.shard.index());
        let error = self.redis.server.address.error(ErrorKind::DataLoss, message);
        Some(Fetched::Lost(index, to, error.with_stream(want.shard.stream())))
    }
}

#[async_trait]
impl Reader for RedisReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let connection = match self.idle.take().filter(Connection::is_usable) {
            Some(connection) => connection,
            None => self.redis.server.connect().await?,
        };
        let keys: Vec<_> = wants.iter().map(|want| self.redis.key(&want.shard)).collect();
        let page = self.page.min(MOST_ENTRIES / wants.len()).max(1);
        let is_finite = wants.iter().any(|want| want.until.is_some());
        let mut xread = redis::pipe();
        xread
            .cmd("XREAD")
            .arg("COUNT")
            .arg(page)
            .arg((!is_finite).then_some(("BLOCK", BLOCK_MILLIS)));
        xread
            .arg("STREAMS")
            .arg(&keys)
            .arg(wants.iter().map(|want| id_before(want.from)).collect::<Vec<_>>());
        let mut pages = connection.run(&xread).await?.pop().unwrap_or_default().entries_by_key()?;

        // A quiet shard is checked for loss when all are quiet, or when it is about to finish.
        let check_all = is_finite || pages.is_empty();
        let (mut read, mut xinfo) = (Vec::new(), redis::pipe());
        for (index, (want, key)) in wants.iter().zip(&keys).enumerate() {
            let (messages, is_last_page) = match pages.remove(key) {
                Some(entries) => self.decode(want, entries, page)?,
                None if check_all => (Vec::new(), true),
                None => continue,
            };
            read.push((index, messages, is_last_page));
            xinfo.cmd("XINFO").arg("STREAM").arg(key);
        }
        let extents = connection.run(&xinfo).await?;
        self.idle = Some(connection);
        self.adapt_page(&read);

        let mut fetched = Vec::new();
        for ((index, messages, is_last_page), extent) in read.into_iter().zip(extents) {
            let (want, extent) = (&wants[index], Extent::read(extent)?);
            fetched.extend(self.account(index, want, &messages, extent));
            let reached =
                messages.last().map_or(want.from.next, |last| last.sequence().successor());
            if !messages.is_empty() {
                fetched.push(Fetched::Messages(index, messages));
            }
            match want.until {
                Some(until) if is_last_page => fetched.push(Fetched::Skipped(index, until)),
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
