//! Reads any number of shards over one connection to each node.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use sea_streamer_types::{
    Loss, Result, ShardId, Timestamp,
    backend::{Fetched, Reader, Want, async_trait},
};

use crate::{
    Redis,
    check::Found,
    entry::Entries,
    extent::{Extent, LARGE_ENTRY, id_before},
    loss::{self, Evidence, Page, Previous, Verdict},
    net::{BLOCK_MILLIS, Link, Watcher},
    page::{DEEP_PAGE, PageSize, READ_BYTES, mean_weight},
    wire::{Confirm, Pipeline, Reply},
};

/// Entries may be huge, so the first read asks for few.
const FIRST_PAGE: usize = 4;
/// Bounds a reply even if every shard of very many has a backlog at once.
const MOST_ENTRIES: usize = 16_000;
/// With so few shards, asking for all their previous messages with each read costs less than a second trip.
const FEW_SHARDS: usize = 2;
const CHECK_QUIET_SHARDS: Duration = Duration::from_millis(BLOCK_MILLIS);
/// A check costs in proportion to the shards, so with many it comes less often.
const CHECK_EVERY_PER_SHARD: Duration = Duration::from_millis(10);
/// What a quiet shard may spend on fetching a large previous message again.
const CHECK_BYTES_PER_SECOND: usize = 16 << 10;

pub(crate) struct RedisReader {
    redis: Redis,
    /// Absent during a read, so that cancelling one closes the socket that it is blocking.
    idle: Option<Link>,
    watcher: Watcher,
    /// The COUNT for each shard.
    page: PageSize,
    prefetch: usize,
    /// The shards that a full reply had no room for. They are read before the others get another turn.
    crowded_out: HashSet<ShardId>,
    /// The shards that had more than a read of all could give each. They get a deep read, a few at a time.
    backlogged: HashSet<ShardId>,
    /// The shards whose previous message is large, and until when it is not fetched while they are quiet.
    unchecked_until: HashMap<ShardId, Instant>,
    /// The last read found nothing in any slot, so the next waits first.
    is_dry: bool,
    checked_all: Instant,
}

/// One shard's part in a read.
struct Part<'a> {
    index: usize,
    want: &'a Want,
    key: String,
    page: Page,
    previous: Option<Found>,
    extent: Option<Extent>,
}

/// Takes up to `most` wanted shards out of `due`, and empties that if there are none.
fn take_some<'a>(
    due: &mut HashSet<ShardId>,
    wants: &'a [Want],
    most: usize,
) -> Vec<(usize, &'a Want)> {
    if due.is_empty() {
        return Vec::new();
    }
    let wanted = wants.iter().enumerate().filter(|(_, want)| due.remove(&want.shard));
    let taken: Vec<_> = wanted.take(most).collect();
    if taken.is_empty() {
        due.clear();
    }
    taken
}

impl RedisReader {
    pub(crate) fn new(redis: Redis, prefetch: usize) -> Self {
        Self {
            watcher: Watcher::new(redis.server.clone()),
            redis,
            idle: None,
            page: PageSize::new(FIRST_PAGE),
            prefetch,
            crowded_out: HashSet::new(),
            backlogged: HashSet::new(),
            unchecked_until: HashMap::new(),
            is_dry: false,
            checked_all: Instant::now(),
        }
    }

    /// The shards to read now, and whether deeply.
    fn choose<'a>(&mut self, wants: &'a [Want]) -> (Vec<Part<'a>>, bool) {
        let mut chosen = take_some(&mut self.crowded_out, wants, self.page.shards());
        let mut is_deep = false;
        if chosen.is_empty() {
            chosen = take_some(&mut self.backlogged, wants, self.page.deep_shards());
            is_deep = !chosen.is_empty();
        }
        if chosen.is_empty() {
            chosen = wants.iter().enumerate().collect();
        }
        let part = |(index, want): (usize, &'a Want)| {
            let (key, page) = (self.redis.key(&want.shard), Page::default());
            Part { index, want, key, page, previous: None, extent: None }
        };
        (chosen.into_iter().map(part).collect(), is_deep)
    }

    fn is_check_put_off(&self, shard: &ShardId) -> bool {
        self.unchecked_until.get(shard).is_some_and(|&until| Instant::now() < until)
    }

    /// Fills in the pages, and the previous messages if that saves a trip.
    async fn fetch(
        &mut self,
        link: &Link,
        parts: &mut [Part<'_>],
        may_wait: bool,
        is_deep: bool,
    ) -> Result<()> {
        let sources = || parts.iter().map(|part| (part.key.clone(), id_before(part.want.from)));
        let groups = self.redis.server.by_slot(sources(), |(key, _)| key);
        if std::mem::take(&mut self.is_dry) && may_wait && groups.len() > 1 {
            self.watcher.wait(sources().collect()).await?;
        }

        let count = if is_deep { DEEP_PAGE } else { self.page.get() };
        let count = count.min(MOST_ENTRIES / parts.len()).max(1);
        let block = (may_wait && groups.len() == 1).then_some(("BLOCK", BLOCK_MILLIS));
        self.page.factor = self.redis.server.distance.read_factor(READ_BYTES, self.prefetch);
        let (reads, mut pipeline) =
            (groups.len(), Pipeline::confirming(Confirm::Reads).sieved_for(self.page.factor));
        for group in groups {
            let (keys, ids): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            pipeline.cmd(("XREAD", "COUNT", count, block, "STREAMS")).keys(&keys).arg(ids);
        }
        let mut asked = Vec::new();
        for (place, part) in parts.iter().enumerate().filter(|_| parts.len() <= FEW_SHARDS) {
            if !self.is_check_put_off(&part.want.shard)
                && self.redis.ask_previous(&mut pipeline, &part.key, part.want.from)
            {
                asked.push(place);
            }
        }
        // The server may have closed the connection because the reply was over its limit.
        let replies = link.once(pipeline).await.inspect_err(|_| self.page = PageSize::new(1));
        let (mut replies, mut entries) = (replies?.into_iter(), HashMap::new());
        for reply in replies.by_ref().take(reads) {
            entries.extend(reply.entries_by_key()?);
        }
        for (place, reply) in asked.into_iter().zip(replies) {
            let Want { shard, from, .. } = parts[place].want;
            parts[place].previous = self.redis.read_previous(shard, *from, reply)?;
        }

        self.is_dry = entries.is_empty() && !is_deep;
        let mut has_overflowed = false;
        for part in parts.iter_mut() {
            match entries.remove(&part.key) {
                Some(entries) => has_overflowed |= self.decode(part, entries, count)?,
                None => part.page.is_last = true,
            }
        }
        if has_overflowed {
            self.page.overflowed();
        } else if !is_deep {
            self.page.fit(parts.iter().map(|part| mean_weight(&part.page.messages)).sum());
            let unfinished = || parts.iter().filter(|part| !part.page.is_last);
            self.page.weigh(unfinished().flat_map(|part| &part.page.messages));
            if count < DEEP_PAGE && unfinished().count() > self.page.deep_shards() {
                self.backlogged = unfinished().map(|part| part.want.shard.clone()).collect();
            }
        }
        Ok(())
    }

    /// Returns whether some entries did not fit. A bad entry is an error only once it is first.
    fn decode(&mut self, part: &mut Part<'_>, entries: Reply, count: usize) -> Result<bool> {
        let (shard, page) = (&part.want.shard, &mut part.page);
        let mut entries = Entries::new(shard, &self.redis.server.options.field, entries)?
            .keeping(self.redis.keeps_entries, std::iter::empty());
        let sent = entries.left();
        page.messages.reserve(sent.min(count));
        for entry in entries.by_ref() {
            match entry {
                Ok(message) => page.messages.push(message),
                Err(error) if page.messages.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        page.is_last = sent < count && page.messages.len() == sent;
        if page.messages.is_empty() && entries.is_hollow() {
            self.crowded_out.insert(shard.clone());
        }
        Ok(entries.is_hollow())
    }

    /// Fills in what the pages are judged by. The usual read needs only its previous message.
    async fn gather(
        &mut self,
        link: &Link,
        parts: &mut [Part<'_>],
        checks_all: bool,
    ) -> Result<()> {
        let is_idle = |part: &Part<'_>| part.page.messages.is_empty() && part.want.until.is_none();
        let mut open: Vec<_> = (parts.iter_mut())
            .filter(|part| part.previous.is_none())
            .filter(|part| !(is_idle(part) && self.is_check_put_off(&part.want.shard)))
            .collect();
        let cursors: Vec<_> = open.iter().map(|part| (&part.want.shard, part.want.from)).collect();
        let found = self.redis.find_previous(link, &cursors).await?;
        open.iter_mut().zip(found).for_each(|(part, found)| part.previous = Some(found));

        for Part { want, page, previous, .. } in parts.iter() {
            let last = page.messages.last().map(|message| message.size());
            match last.or(previous.map(|(_, bytes)| bytes)) {
                Some(bytes) if bytes > LARGE_ENTRY => {
                    let rest = Duration::from_secs((bytes / CHECK_BYTES_PER_SECOND) as u64);
                    self.unchecked_until.insert(want.shard.clone(), Instant::now() + rest);
                }
                Some(_) => _ = self.unchecked_until.remove(&want.shard),
                None => {}
            }
        }

        let needs_extent = |Part { want, page, previous, .. }: &Part<'_>| {
            checks_all
                || !matches!(previous, Some((Previous::Same, _)))
                || want.until.is_some_and(|until| page.reaches(until))
                || (page.is_last && want.from.ordinal.is_none())
        };
        let open: Vec<_> = parts.iter_mut().filter(|part| needs_extent(part)).collect();
        let shards: Vec<_> = open.iter().map(|part| &part.want.shard).collect();
        let extents = self.redis.extents(link, &shards).await?;
        open.into_iter().zip(extents).for_each(|(part, extent)| part.extent = Some(extent));
        Ok(())
    }

    fn report(&self, part: Part<'_>, fetched: &mut Vec<Fetched>) {
        let Part { index, want, page, previous, extent, .. } = part;
        let Some(extent) = extent else {
            let has_messages = !page.messages.is_empty();
            return fetched.extend(has_messages.then_some(Fetched::Messages(index, page.messages)));
        };
        let previous = previous.map_or(Previous::Unknown, |(previous, _)| previous);
        let evidence = Evidence { previous, extent, now: Timestamp::now() };
        match loss::account(want.from, want.until, &page, evidence) {
            Verdict::Sound => {}
            Verdict::Doubtful(to) => {
                let shard = &want.shard;
                tracing::warn!(
                    "{shard} was trimmed past this consumer, so unread messages may be lost"
                );
                fetched.push(Fetched::Skipped(index, to));
            }
            Verdict::Lost(to, loss) => {
                let error = self.redis.server.address.loss(&want.shard, loss);
                fetched.push(Fetched::Lost(index, to, error));
                if !matches!(loss, Loss::Trimmed(_)) {
                    return;
                }
            }
        }
        let Page { messages, is_last } = page;
        let reached = messages.last().map_or(want.from.next, |last| last.sequence().successor());
        let is_new_and_empty = messages.is_empty() && extent.added == 0;
        if !messages.is_empty() {
            fetched.push(Fetched::Messages(index, messages));
        }
        match want.until {
            Some(until) if is_last => fetched.push(Fetched::Skipped(index, until)),
            _ if is_new_and_empty => fetched.push(Fetched::Skipped(index, extent.beginning())),
            // At the end the count is known for certain, whatever it was before.
            _ if reached == extent.end.next => fetched.push(Fetched::Skipped(index, extent.end)),
            _ => {}
        }
    }
}

#[async_trait]
impl Reader for RedisReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let (mut parts, is_deep) = self.choose(wants);
        let has_all = parts.len() == wants.len();
        let may_wait = has_all && wants.iter().all(|want| want.until.is_none());
        let link = self.idle.take().unwrap_or_else(|| Link::new(self.redis.server.clone()));
        self.fetch(&link, &mut parts, may_wait, is_deep).await?;

        // A quiet shard is checked for loss now and then, and when it is about to finish.
        let check_every = CHECK_QUIET_SHARDS.max(CHECK_EVERY_PER_SHARD * wants.len() as u32);
        let checks_all = has_all && self.checked_all.elapsed() >= check_every;
        parts.retain(|Part { want, page, previous, .. }| {
            let is_suspect = previous.is_some_and(|(previous, _)| previous != Previous::Same);
            !page.messages.is_empty()
                || (page.is_last && (checks_all || is_suspect || want.until.is_some()))
        });
        self.gather(&link, &mut parts, checks_all).await?;
        self.idle = Some(link);
        if checks_all {
            self.checked_all = Instant::now();
            self.unchecked_until.retain(|_, until| self.checked_all < *until);
        }

        let mut fetched = Vec::new();
        parts.into_iter().for_each(|part| self.report(part, &mut fetched));
        Ok(fetched)
    }
}
