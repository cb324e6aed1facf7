use std::{pin::Pin, sync::Arc};

use sea_streamer_sql::extent;
use sea_streamer_types::{
    Result,
    backend::{Address, Fetched, Reader, Want, async_trait},
};

use crate::{
    Sqlite,
    check::check,
    connection::Connection,
    failure::Outcome,
    log::{Shard, number},
    page::Page,
};

const READ_MESSAGES: usize = 2000;
pub(crate) const READ_BYTES: usize = 1 << 20;

pub(crate) struct SqliteReader {
    sqlite: Sqlite,
    /// While there is a backlog, the read that is likely to be asked for next.
    ahead: Option<(Vec<Want>, Answer)>,
}

type Answer = Pin<Box<dyn Future<Output = Result<Found>> + Send>>;

#[derive(Default)]
struct Found {
    /// Each with the index of its want.
    pages: Vec<(usize, Page)>,
    /// These come before the pages.
    others: Vec<Fetched>,
    has_more: bool,
}

impl SqliteReader {
    pub(crate) fn new(sqlite: Sqlite) -> Self {
        Self { sqlite, ahead: None }
    }

    async fn ask(&mut self, wants: Vec<Want>) -> Result<Answer> {
        let address = Arc::clone(&self.sqlite.address);
        let answer = self.sqlite.database.begin_read(move |db| fetch(db, &address, &wants));
        Ok(Box::pin(answer.await?))
    }

    async fn take_in(&mut self, wants: &[Want], answer: Answer) -> Result<Vec<Fetched>> {
        let Found { pages, others: mut fetched, has_more } = answer.await?;
        if has_more && fetched.is_empty() {
            let mut next = wants.to_vec();
            for (index, page) in &pages {
                if let Some(last) = page.last()? {
                    next[*index].from = next[*index].from.past_message(&last);
                }
            }
            self.ahead = Some((next.clone(), self.ask(next).await?));
        }
        for (index, page) in pages {
            fetched.push(Fetched::Messages(index, page.into_messages()?));
        }
        Ok(fetched)
    }
}

fn fetch(db: &Connection, address: &Address, wants: &[Want]) -> Outcome<Found> {
    let shards =
        wants.iter().map(|want| Shard::find(db, &want.shard)).collect::<Outcome<Vec<_>>>()?;
    let is_busy = |(want, shard): &(&Want, &Option<Shard>)| {
        shard.is_some_and(|shard| shard.next > number(want.from.next))
    };
    let busy = wants.iter().zip(&shards).filter(is_busy).count().max(1);

    let mut found = Found::default();
    for (index, (want, shard)) in wants.iter().zip(&shards).enumerate() {
        let (from, until) = (number(want.from.next), want.until.map(|until| number(until.next)));
        // Reading the previous message of every quiet shard would slow the busy ones down.
        let is_quiet = shard.is_some_and(|shard| {
            let has_evidence = want.from.previous().is_some() || from == shard.first;
            let is_at_end =
                shard.next == from && want.from.check(shard.cursor(from), None).is_none();
            is_at_end && has_evidence && want.from.has_identity()
        });
        let verdict = if is_quiet {
            (want.from, None)
        } else {
            check(db, &want.shard, shard.as_ref(), want.from)?
        };
        let report = extent::report(address, (index, want), shard.map(|it| it.extent()), verdict);
        let is_lost = matches!(report, Some(Fetched::Lost(..)));
        found.others.extend(report);
        if is_lost {
            continue;
        }
        let Some(shard) = shard.filter(|shard| from < shard.next) else { continue };
        let (count, bytes) = (READ_MESSAGES.div_ceil(busy), READ_BYTES.div_ceil(busy));
        let page = Page::read(db, (&shard, &want.shard), from..shard.next, count, bytes)?;
        match page.end() {
            Some(end) => {
                found.has_more |= end < until.unwrap_or(shard.next);
                found.pages.push((index, page));
            }
            None => found.others.push(Fetched::Skipped(index, shard.cursor(shard.next))),
        }
    }
    Ok(found)
}

/// An answer holds only for cursors with the same evidence, which equality ignores.
fn are_the_same(these: &[Want], those: &[Want]) -> bool {
    these == those && these.iter().zip(those).all(|(one, other)| one.from.is_identical(other.from))
}

#[async_trait]
impl Reader for SqliteReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        if let Some((_, answer)) = self.ahead.take().filter(|(asked, _)| are_the_same(asked, wants))
        {
            return self.take_in(wants, answer).await;
        }
        let mut changes = self.sqlite.database.changes();
        loop {
            let answer = self.ask(wants.to_vec()).await?;
            let fetched = self.take_in(wants, answer).await?;
            if !fetched.is_empty() || changes.changed().await.is_err() {
                return Ok(fetched);
            }
        }
    }
}
