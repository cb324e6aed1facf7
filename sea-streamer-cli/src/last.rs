//! `--last`: finds where each shard's last messages begin.
//!
//! Sequences have gaps, so the messages are counted. A search steps back from the end by doubling distances,
//! and halves its range once it has found too many.

use std::collections::VecDeque;

use sea_streamer::{
    Position, Result, Sequence, ShardId,
    backend::{Backend, Cursor, Fetched, Subscription, Want},
};

use crate::extent::{end_of, shards_of};

/// So many more than are wanted may be read, before the search tries a later start.
const SURPLUS: usize = 10_000;

struct Search {
    shard: ShardId,
    first: Cursor,
    end: Cursor,
    /// The larger parts of sequences: the start that is being tried, and those with too few and too many after.
    tried: u64,
    too_late: u64,
    too_early: Option<u64>,
    at: Cursor,
    count: usize,
    last: VecDeque<Sequence>,
    is_done: bool,
}

impl Search {
    /// Whether it should stop reading, and try another start.
    fn has_overshot(&self, wanted: usize) -> bool {
        self.count > wanted.saturating_add(SURPLUS) && self.too_late > self.tried + 1
    }

    fn next_start(&mut self, wanted: usize) -> Option<Position> {
        let (first, end) = (self.first.next.parts().0, self.end.next.parts().0);
        if self.has_overshot(wanted) {
            self.too_early = Some(self.tried);
        } else if self.count >= wanted || self.tried <= first {
            return None;
        } else {
            self.too_late = self.tried;
        }
        let distance = end.saturating_sub(self.tried).saturating_mul(4).max(wanted as u64);
        self.tried = match self.too_early {
            Some(early) => early.midpoint(self.too_late),
            None => end.saturating_sub(distance).max(first),
        };
        (self.count, self.last) = (0, VecDeque::new());
        Some(Position::Sequence(match self.end.next.as_u64() {
            Some(_) => Sequence::new(self.tried),
            None => Sequence::pair(self.tried, 0),
        }))
    }
}

/// The first of the `wanted` last messages in each shard, or else its end.
pub(crate) async fn starts(
    backend: &dyn Backend,
    subscription: &Subscription,
    wanted: usize,
) -> Result<Vec<(ShardId, Sequence)>> {
    let (mut reader, shards) =
        (backend.reader(subscription).await?, shards_of(backend, subscription).await?);
    let firsts = backend.locate(&shards, Position::Earliest).await?;
    let ends = backend.locate(&shards, end_of(subscription).unwrap_or(Position::Latest)).await?;
    let search = |((shard, first), end): ((_, Cursor), Cursor)| {
        let beyond = end.next.parts().0.saturating_add(1);
        let (last, is_done) = (VecDeque::new(), first.next >= end.next);
        Search {
            shard,
            first,
            end,
            tried: beyond,
            too_late: beyond,
            too_early: None,
            at: end,
            count: 0,
            last,
            is_done,
        }
    };
    let mut searches: Vec<_> = shards.into_iter().zip(firsts).zip(ends).map(search).collect();
    loop {
        for search in &mut searches {
            while !search.is_done
                && (search.at.next >= search.end.next || search.has_overshot(wanted))
            {
                match search.next_start(wanted) {
                    Some(start) => {
                        search.at = backend
                            .locate(std::slice::from_ref(&search.shard), start)
                            .await?
                            .pop()
                            .unwrap_or(search.end)
                    }
                    None => search.is_done = true,
                }
            }
        }
        let mut open: Vec<_> = searches.iter_mut().filter(|search| !search.is_done).collect();
        if open.is_empty() {
            let start = |it: Search| (it.shard, it.last.front().copied().unwrap_or(it.end.next));
            return Ok(searches.into_iter().map(start).collect());
        }
        let wants: Vec<_> =
            open.iter().map(|it| Want::new(it.shard.clone(), it.at, Some(it.end))).collect();
        for fetched in reader.read(&wants).await? {
            match fetched {
                Fetched::Messages(place, messages) => {
                    let search = &mut open[place];
                    search.at =
                        messages.iter().fold(search.at, |at, message| at.past_message(message));
                    for message in messages.iter().filter(|it| it.sequence() < search.end.next) {
                        search.last.push_back(message.sequence());
                        search.count += 1;
                    }
                    search.last.drain(..search.last.len().saturating_sub(wanted));
                }
                Fetched::Skipped(place, to) => open[place].at = to,
                Fetched::Lost(place, to, error) => {
                    match error.loss().is_some_and(|(_, loss)| loss.rewinds()) {
                        true => return Err(error),
                        false => open[place].at = to,
                    }
                }
                _ => {}
            }
        }
    }
}
