use std::{collections::HashMap, pin::Pin};

use rusqlite::Connection;
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId,
    backend::{Fetched, Reader, Want, async_trait},
};

use crate::{
    Sqlite,
    log::{Shard, cursor, number},
    page::Page,
    worker::Outcome,
};

const READ_MESSAGES: usize = 2000;
pub(crate) const READ_BYTES: usize = 1 << 20;

pub(crate) struct SqliteReader {
    sqlite: Sqlite,
    /// Each shard's row, which changes if its stream is deleted and made again.
    rows: HashMap<ShardId, i64>,
    /// While there is a backlog, the read that is likely to be asked for next.
    ahead: Option<(Vec<Want>, Answer)>,
}

type Answer = Pin<Box<dyn Future<Output = Result<Found>> + Send>>;

#[derive(Default)]
struct Found {
    /// Each with the index of its want.
    pages: Vec<(usize, Page)>,
    others: Vec<Fetched>,
    rows: Vec<Option<i64>>,
    has_more: bool,
}

impl SqliteReader {
    pub(crate) fn new(sqlite: Sqlite) -> Self {
        Self { sqlite, rows: HashMap::new(), ahead: None }
    }

    async fn ask(&mut self, wants: &[Want]) -> Result<Answer> {
        let with_row = |want: &Want| (want.clone(), self.rows.get(&want.shard).copied());
        let asked: Vec<_> = wants.iter().map(with_row).collect();
        Ok(Box::pin(self.sqlite.database.begin_read(move |db| fetch(db, &asked)).await?))
    }

    async fn take_in(&mut self, wants: &[Want], answer: Answer) -> Result<Vec<Fetched>> {
        let Found { pages, others: mut fetched, rows, has_more } = answer.await?;
        if has_more && fetched.is_empty() {
            // The rows are noted last, so that being cancelled here cannot hide a deletion.
            let mut asked: Vec<_> = wants.iter().cloned().zip(rows.iter().copied()).collect();
            for (index, page) in &pages {
                page.end().into_iter().for_each(|end| asked[*index].0.from = cursor(end));
            }
            let next = asked.iter().map(|(want, _)| want.clone()).collect();
            let answer = self.sqlite.database.begin_read(move |db| fetch(db, &asked)).await?;
            self.ahead = Some((next, Box::pin(answer)));
        }
        for (want, row) in wants.iter().zip(rows) {
            match row {
                Some(row) => self.rows.insert(want.shard.clone(), row),
                None => self.rows.remove(&want.shard),
            };
        }
        for (index, page) in pages {
            fetched.push(Fetched::Messages(index, page.into_messages()?));
        }
        Ok(fetched)
    }
}

pub(crate) fn loss(shard: &ShardId, what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::DataLoss, format!("{what} in shard {}", shard.index()))
        .with_stream(shard.stream())
}

fn fetch(db: &Connection, wants: &[(Want, Option<i64>)]) -> Outcome<Found> {
    let shards =
        wants.iter().map(|(want, _)| Shard::find(db, &want.shard)).collect::<Outcome<Vec<_>>>()?;
    let is_busy = |((want, _), shard): &(&(Want, _), &Option<Shard>)| {
        shard.is_some_and(|s| s.next > number(want.from.next))
    };
    let busy = wants.iter().zip(&shards).filter(is_busy).count().max(1);

    let (mut pages, mut fetched, mut has_more) = (Vec::new(), Vec::new(), false);
    for (index, ((want, known_row), shard)) in wants.iter().zip(&shards).enumerate() {
        let from = number(want.from.next);
        if from == 0 && known_row.is_some() && *known_row != shard.map(|shard| shard.id) {
            tracing::warn!(
                "{} was deleted while being read; any messages unread then are lost",
                want.shard
            );
        }
        let is_same =
            |shard: &Shard| known_row.is_none_or(|row| row == shard.id) && from <= shard.next;
        let Some(shard) = shard.filter(|shard| from == 0 || is_same(shard)) else {
            if from > 0 {
                let error = loss(&want.shard, "the stream was deleted, with any unread messages");
                fetched.push(Fetched::Lost(
                    index,
                    cursor(shard.map_or(0, |shard| shard.first)),
                    error,
                ));
            }
            continue;
        };
        if from < shard.first {
            let error = loss(
                &want.shard,
                format_args!("{} unread message(s) were trimmed away", shard.first - from),
            );
            fetched.push(Fetched::Lost(index, cursor(shard.first), error));
        } else if from < shard.next {
            let (count, bytes) = (READ_MESSAGES.div_ceil(busy), READ_BYTES.div_ceil(busy));
            let page = Page::read(db, (&shard, &want.shard), from..shard.next, count, bytes)?;
            let finish = want.until.map_or(shard.next, |until| number(until.next).min(shard.next));
            match page.end() {
                Some(end) => {
                    has_more |= end < finish;
                    pages.push((index, page));
                }
                None => fetched.push(Fetched::Skipped(index, cursor(shard.next))),
            }
        }
    }
    let rows = shards.iter().map(|shard| shard.map(|shard| shard.id)).collect();
    Ok(Found { pages, others: fetched, rows, has_more })
}

#[async_trait]
impl Reader for SqliteReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        if let Some((_, answer)) = self.ahead.take().filter(|(expected, _)| expected == wants) {
            return self.take_in(wants, answer).await;
        }
        let mut changes = self.sqlite.database.changes();
        loop {
            let answer = self.ask(wants).await?;
            let fetched = self.take_in(wants, answer).await?;
            if !fetched.is_empty() || changes.changed().await.is_err() {
                return Ok(fetched);
            }
        }
    }
}
