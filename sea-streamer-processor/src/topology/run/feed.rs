//! What has been read of one stream, on its way to the tasks that each have a shard of it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Acker, Consumer, Error, Loss, Message, ShardId,
    backend::{Cursor, Fetched, Want},
    internal::{Steering, Step, advance},
    telemetry::Level,
};
use tokio::sync::Notify;

use super::progress::Progress;

const MOST_OVER_PREFETCH: usize = 12 << 20;

/// What is next in a shard, or a line of a pipe that is no message.
pub(super) type Item = Result<Step, Error>;

fn messages_in(item: &Item) -> &[Message] {
    if let Ok(Step::Messages(messages)) = item { messages } else { &[] }
}

/// Why a shard has nothing to give.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Behind,
    CaughtUp,
    /// It is at its `until`, beyond which it may have more.
    Ended {
        has_more: bool,
    },
}

#[derive(Default)]
pub(super) struct Feed {
    pub(super) state: Mutex<State>,
    pub(super) steering: Steering,
    /// Some shard's end is unknown.
    pub(super) ends_needed: Notify,
    /// A queue's consumer, which takes acknowledgements after the reading has ended.
    pub(super) queue: OnceLock<Arc<Consumer>>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) queues: BTreeMap<u64, Queue>,
    last_id: u64,
    /// In all the queues.
    bytes: usize,
    /// From here on, only the shards with less than their share are read.
    prefetch: usize,
    /// Where each shard finishes, once that is known.
    pub(super) untils: Option<Vec<Cursor>>,
}

pub(super) struct Queue {
    pub(super) shard: ShardId,
    items: VecDeque<(Item, usize)>,
    bytes: usize,
    /// The part of `bytes` that the task has taken, and holds until it asks for more.
    taken: usize,
    /// The task has a record of another shard, and cannot go on before it has had this one's next.
    is_awaited: bool,
    pub(super) fetched: Cursor,
    /// The shard's end when last seen.
    pub(super) end: Option<Cursor>,
    /// It is not being read, because it has enough waiting.
    is_left_out: bool,
    /// Whether the read that is under way names an end.
    pub(super) is_read_to_an_end: bool,
    pub(super) wake: Arc<Notify>,
    pub(super) lag: Option<Level>,
    pub(super) progress: Progress,
}

impl Queue {
    /// The messages that the task has yet to take.
    pub(super) fn waiting(&self) -> u64 {
        self.items.iter().map(|(item, _)| messages_in(item).len() as u64).sum()
    }
}

impl State {
    pub(super) fn until(&self, shard: &ShardId) -> Option<Cursor> {
        self.untils.as_ref()?.get(shard.index() as usize).copied()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= self.prefetch.max(1)
    }

    fn is_over_limit(&self) -> bool {
        self.bytes >= self.prefetch.saturating_add(MOST_OVER_PREFETCH)
    }

    /// When it is full, the shards with less than their share are still wanted, so that a slow task holds
    /// up no other. Each may get a whole read, though, so beyond a limit only what a merge awaits is read.
    pub(super) fn wants(&mut self) -> (Vec<u64>, Vec<Want>) {
        let is_over_limit = self.is_over_limit();
        let fair = (self.prefetch / self.queues.len().max(1)).max(1);
        let share = if self.is_full() { fair } else { usize::MAX };
        let want = |(id, queue): (&u64, &mut Queue)| {
            let until = self
                .untils
                .as_ref()
                .and_then(|untils| untils.get(queue.shard.index() as usize).copied());
            let is_ahead = |end: &Cursor| queue.fetched.next < end.next;
            // Naming the end makes the reader report a gap that leads up to it.
            let (end, has_ended) = (
                until.or(queue.end.filter(is_ahead)),
                until.is_some_and(|until| !is_ahead(&until)),
            );
            queue.is_left_out = queue.bytes >= share || is_over_limit && !queue.is_awaited;
            queue.is_read_to_an_end = end.is_some();
            (!queue.is_left_out && !has_ended)
                .then(|| (*id, Want::new(queue.shard.clone(), queue.fetched, end)))
        };
        self.queues.iter_mut().filter_map(want).unzip()
    }

    pub(super) fn push(&mut self, id: u64, item: Item) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let bytes =
            256 + messages_in(&item).iter().map(|message| 256 + message.size()).sum::<usize>();
        queue.bytes += bytes;
        self.bytes += bytes;
        queue.items.push_back((item, bytes));
        queue.is_awaited = false;
        queue.wake.notify_one();
    }

    pub(super) fn accept(&mut self, id: u64, fetched: Fetched) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let untils = self.untils.as_deref_mut().unwrap_or_default();
        let until = untils.get_mut(queue.shard.index() as usize);
        let steps: Vec<_> =
            advance(&queue.shard, &mut queue.fetched, until.as_deref().copied(), fetched).collect();
        // The ends were found in what is gone. A finite run stops here, with the loss as its result, and
        // the next one does the rest.
        if matches!(steps[..], [Step::Loss(_, loss, _)] if !matches!(loss, Loss::Trimmed(_))) {
            queue.end = None;
            until.into_iter().for_each(|until| *until = queue.fetched);
        }
        steps.into_iter().for_each(|step| self.push(id, Ok(step)));
    }
}

impl Feed {
    pub(super) fn new(prefetch: usize) -> Self {
        Self { state: Mutex::new(State { prefetch, ..State::default() }), ..Self::default() }
    }

    pub(super) fn tap(self: &Arc<Self>, shard: ShardId, from: Cursor, wake: Arc<Notify>) -> Tap {
        let mut state = self.state.lock();
        state.last_id += 1;
        let (id, items) = (state.last_id, VecDeque::new());
        state.queues.insert(
            id,
            Queue {
                shard,
                items,
                bytes: 0,
                taken: 0,
                is_awaited: false,
                fetched: from,
                end: None,
                is_left_out: false,
                is_read_to_an_end: false,
                wake,
                lag: None,
                progress: Progress::new(from),
            },
        );
        self.ends_needed.notify_one();
        self.steering.steer();
        Tap { feed: self.clone(), id }
    }

    pub(super) fn finish_at(&self, untils: Vec<Cursor>) {
        let mut state = self.state.lock();
        state.untils = Some(untils);
        state.queues.values().for_each(|queue| queue.wake.notify_one());
        self.steering.steer();
    }
}

/// One shard of a feed, which is read for as long as this is kept.
pub(super) struct Tap {
    feed: Arc<Feed>,
    id: u64,
}

impl Tap {
    pub(super) fn next(&self) -> Result<Item, Flow> {
        let state = &mut *self.feed.state.lock();
        let until = state.queues.get(&self.id).and_then(|queue| state.until(&queue.shard));
        let queue = state.queues.get_mut(&self.id).ok_or(Flow::Behind)?;
        let (item, bytes) = queue.items.pop_front().unzip();
        let freed = std::mem::replace(&mut queue.taken, bytes.unwrap_or(0));
        if freed > 0 {
            queue.bytes -= freed;
            state.bytes -= freed;
            if queue.is_left_out && queue.items.is_empty() {
                self.feed.steering.redirect.notify_waiters();
            }
            self.feed.steering.demand.notify_one();
        }
        if let Some(item) = item {
            return Ok(item);
        }
        let has_more = queue.end.is_none_or(|end| queue.fetched.next < end.next);
        Err(match until {
            Some(until) if queue.fetched.next >= until.next => Flow::Ended { has_more },
            None if !has_more => Flow::CaughtUp,
            _ => Flow::Behind,
        })
    }

    /// Has the shard read however full the feed is, because the task holds other records until then.
    pub(super) fn await_next(&self) {
        if let Some(queue) = self.feed.state.lock().queues.get_mut(&self.id)
            && queue.items.is_empty()
            && !std::mem::replace(&mut queue.is_awaited, true)
            && queue.is_left_out
        {
            self.feed.steering.steer();
        }
    }

    /// Notes that the effects of all before `cursor` are committed.
    pub(super) fn commit(&self, cursor: Cursor) {
        if let Some(queue) = self.feed.state.lock().queues.get_mut(&self.id) {
            queue.progress.commit(cursor);
        }
    }

    /// See [`Progress::done_until`].
    pub(super) fn done_until(&self) -> Option<i64> {
        self.feed.state.lock().queues.get(&self.id)?.progress.done_until()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.feed.state.lock().queues.get(&self.id).is_none_or(|queue| queue.items.is_empty())
    }

    pub(super) fn acker(&self) -> Option<Acker> {
        self.feed.queue.get().map(|consumer| consumer.acker())
    }

    /// Whether `cursor` is where the shard finishes, or beyond.
    pub(super) fn ends_at(&self, shard: &ShardId, cursor: Cursor) -> bool {
        self.feed.state.lock().until(shard).is_some_and(|until| cursor.next >= until.next)
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let mut state = self.feed.state.lock();
        state.bytes -= state.queues.remove(&self.id).map_or(0, |queue| queue.bytes);
        self.feed.steering.steer();
    }
}

#[cfg(test)]
mod tests {
    use sea_streamer_types::Timestamp;

    use super::*;

    /// Gives the wanted shards a mebibyte at a time, and returns how many have something waiting.
    fn fill(feed: &Feed, taps: &[Tap]) -> usize {
        let (payload, mut state) =
            (sea_streamer_types::Bytes::from(vec![0; 1 << 20]), feed.state.lock());
        while let (ids, wants) = state.wants()
            && let Some((id, want)) = ids.last().zip(wants.last())
        {
            let (time, record) = (Timestamp::from_millis(0), payload.clone().into());
            let message = Message::new(want.shard.clone(), want.from.next, time, record);
            state.accept(*id, Fetched::Messages(0, vec![message]));
        }
        drop(state);
        taps.iter().filter(|tap| !tap.is_empty()).count()
    }

    #[test]
    fn reading_stops_at_a_limit_except_for_what_a_merge_awaits() {
        let (feed, start) = (Arc::new(Feed::new(4 << 20)), Cursor::new(0.into(), None));
        let tap = |index| feed.tap(ShardId::new("s", index), start, Arc::default());
        let taps: Vec<_> = (0..100).map(tap).collect();
        assert_eq!(fill(&feed, &taps), 13);
        taps[0].await_next();
        assert_eq!((fill(&feed, &taps), taps[0].is_empty()), (14, false));

        // What a task has taken counts until it asks for more.
        let taken = taps[90..99].iter().filter(|tap| tap.next().is_ok()).count();
        assert_eq!((taken, fill(&feed, &taps)), (9, 5));
        assert!(taps[90..99].iter().all(|tap| tap.next().is_err()));
        assert_eq!(fill(&feed, &taps), 13);
    }
}
