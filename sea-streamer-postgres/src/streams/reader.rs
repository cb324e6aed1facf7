use std::sync::Arc;

use sea_streamer_sql::extent::{self, Extent, Verdict, number};
use sea_streamer_types::{
    Message, Result, ShardId, Timestamp,
    backend::{Cursor, Fetched, Reader, Want, async_trait},
};
use tokio_postgres::Row;
use tokio_util::task::AbortOnDropHandle;

use super::{listener::Listener, outbox};
use crate::{
    connection::{Columns, Connection},
    database::Database,
    failure,
    groups::{named_shards, names},
};

const READ_MESSAGES: i64 = 8000;
const READ_BYTES: i64 = 2 << 20;

/// One statement, so that it has one snapshot. A row is a message, or has the negative of its shard's place:
/// then it is the shard's end, beginning and identity. Place 0 says that the outbox has something.
/// Reading the previous message of every quiet shard would slow the busy ones down, so `$5` says where it must be.
const READ: &str = concat!(
    "WITH wanted AS MATERIALIZED (
         SELECT place::int4, s.id, s.first, s.next, t.identity, start, previous, must_check,
                count(*) FILTER (WHERE s.next > start) OVER () AS busy
         FROM",
    named_shards!(),
    "JOIN sea_streamer.streams t ON t.name = s.stream
         JOIN unnest($3::int8[], $4::int8[], $5::bool[]) WITH ORDINALITY AS c (start, previous, must_check, place) USING (place))
     SELECT -place, next, first, NULL::bytea, identity, NULL::bytea FROM wanted
     UNION ALL SELECT 0, 0, 0, NULL, NULL, NULL WHERE EXISTS (SELECT FROM sea_streamer.outbox WHERE stream = ANY ($1))
     UNION ALL SELECT place, sequence, timestamp, key, headers, payload FROM wanted,
         LATERAL (SELECT * FROM sea_streamer.log WHERE shard_id = id AND sequence = previous LIMIT 1) l WHERE must_check OR next > start
     UNION ALL SELECT place, sequence, timestamp, key, headers, payload FROM wanted,
         sea_streamer.page(id, start, ($6 + busy - 1) / greatest(busy, 1), ($7 + busy - 1) / greatest(busy, 1)) WHERE next > start"
);

#[derive(Default)]
struct Found {
    extent: Option<Extent>,
    previous: Option<Message>,
    messages: Vec<Message>,
}

impl Found {
    fn check(&self, at: Cursor) -> Verdict {
        self.extent
            .map_or_else(|| extent::without_shard(at), |it| it.check(at, self.previous.as_ref()))
    }
}

/// From the columns sequence, timestamp, key, headers and payload, which follow one other.
#[inline]
pub(super) fn message_of(shard: &ShardId, row: &Row) -> Result<Message> {
    let (sequence, record) = (extent::cursor(row.at(1)?).next, outbox::record_of(row, 2)?);
    Ok(Message::new(shard.clone(), sequence, Timestamp::from_millis(0), record))
}

/// The values of [`READ`].
#[derive(Clone, PartialEq)]
struct Question {
    shards: (Vec<String>, Vec<i32>),
    starts: Vec<i64>,
    previous: Vec<i64>,
    must_check: Vec<bool>,
    /// How many times the usual page it asks for.
    pages: i64,
}

impl Question {
    /// With no `pages` it only checks.
    fn new(places: &[(&ShardId, Cursor)], pages: i64) -> Self {
        let cursors = || places.iter().map(|(_, at)| *at);
        Self {
            shards: names("", places.iter().map(|(shard, _)| *shard)),
            starts: cursors().map(|at| number(at.next)).collect(),
            previous: cursors().map(extent::previous).collect(),
            must_check: cursors().map(|at| pages == 0 || at.previous().is_none()).collect(),
            pages,
        }
    }

    async fn ask(&self, connection: &Connection) -> Result<Vec<Row>> {
        let Self { shards: (streams, indexes), starts, previous, must_check, pages } = self;
        let (count, bytes) = (pages * READ_MESSAGES, pages * READ_BYTES);
        connection
            .query(READ, &[streams, indexes, starts, previous, must_check, &count, &bytes])
            .await
    }

    /// The one that is likely to follow this answer, if that has left a backlog.
    fn after(&self, rows: &[Row]) -> Result<Option<Self>> {
        let (mut next, mut ends) = (self.clone(), vec![0; self.starts.len()]);
        for row in rows {
            let (place, sequence): (i32, i64) = (row.at(0)?, row.at(1)?);
            let index = (place.unsigned_abs() as usize).wrapping_sub(1);
            match ends.get_mut(index) {
                Some(end) if place < 0 => *end = sequence,
                Some(_) if sequence >= next.starts[index] => {
                    (next.starts[index], next.previous[index]) = (sequence + 1, sequence);
                    next.must_check[index] = false;
                }
                _ => {}
            }
        }
        let has_backlog = next.starts.iter().zip(ends).any(|(start, end)| *start < end);
        Ok((has_backlog && next != *self).then_some(next))
    }
}

/// What each shard has, and whether the outbox has something for these streams.
fn sort_out(rows: &[Row], places: &[(&ShardId, Cursor)]) -> Result<(Vec<Found>, bool)> {
    let (mut found, mut has_outbox) =
        (Vec::from_iter(places.iter().map(|_| Found::default())), false);
    for row in rows {
        let place: i32 = row.at(0)?;
        let index = (place.unsigned_abs() as usize).wrapping_sub(1);
        let Some(found) = found.get_mut(index) else {
            has_outbox = true;
            continue;
        };
        if place < 0 {
            found.extent = Some(Extent::new(row.at(2)?, row.at(1)?, row.at(4)?));
            continue;
        }
        let message = message_of(places[index].0, row)?;
        match message.sequence() < places[index].1.next {
            true => found.previous = Some(message),
            false => found.messages.push(message),
        }
    }
    Ok((found, has_outbox))
}

pub(super) async fn check(
    connection: &Connection,
    cursors: &[(ShardId, Cursor)],
) -> Result<Vec<Verdict>> {
    let places = Vec::from_iter(cursors.iter().map(|(shard, at)| (shard, *at)));
    let (found, _) = sort_out(&Question::new(&places, 0).ask(connection).await?, &places)?;
    Ok(found.iter().zip(cursors).map(|(found, (_, at))| found.check(*at)).collect())
}

pub(super) struct LogReader {
    database: Arc<Database>,
    listener: Listener,
    prefetch: usize,
    /// The server works on this while the previous answer is made into messages.
    ahead: Option<(Question, AbortOnDropHandle<Result<Vec<Row>>>)>,
}

impl LogReader {
    pub(super) fn new(database: Arc<Database>, prefetch: usize) -> Self {
        Self { listener: Listener::new(database.clone()), database, prefetch, ahead: None }
    }

    fn progress(&self, wants: &[Want], found: Vec<Found>) -> Vec<Fetched> {
        let mut fetched = Vec::new();
        for ((index, want), found) in wants.iter().enumerate().zip(found) {
            let report = extent::report(
                self.database.address(),
                (index, want),
                found.extent,
                found.check(want.from),
            );
            let is_lost = matches!(report, Some(Fetched::Lost(..)));
            fetched.extend(report);
            match found.extent.filter(|it| !is_lost && number(want.from.next) < it.next) {
                Some(it) if found.messages.is_empty() => {
                    fetched.push(Fetched::Skipped(index, it.cursor(it.next)))
                }
                Some(_) => fetched.push(Fetched::Messages(index, found.messages)),
                None => {}
            }
        }
        fetched
    }
}

#[async_trait]
impl Reader for LogReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let places = Vec::from_iter(wants.iter().map(|want| (&want.shard, want.from)));
        let mut streams = Vec::from_iter(wants.iter().map(|want| want.shard.stream()));
        streams.dedup();
        let streams = Vec::from_iter(streams.iter().map(ToString::to_string));
        let pages = self.database.distance.read_factor(READ_BYTES as usize, self.prefetch);
        let question = Question::new(&places, pages as i64);
        loop {
            let connection = self.listener.watch(&streams).await?;
            let rows = match self.ahead.take().filter(|(asked, _)| *asked == question) {
                Some((_, answer)) => answer.await.map_err(failure::broken)??,
                None => question.ask(&connection).await?,
            };
            self.ahead = question.after(&rows)?.map(|next| {
                let asked = next.clone();
                let answer = tokio::spawn(async move { next.ask(&connection).await });
                (asked, AbortOnDropHandle::new(answer))
            });
            // A task that has just been spawned would wait for this thread.
            tokio::task::yield_now().await;
            let (found, has_outbox) = sort_out(&rows, &places)?;
            if has_outbox {
                outbox::drain_a_page(&self.database, &streams).await?;
            }
            let fetched = self.progress(wants, found);
            if !fetched.is_empty() {
                self.listener.found_something();
                return Ok(fetched);
            } else if !has_outbox {
                self.listener.wait().await;
            }
        }
    }
}
