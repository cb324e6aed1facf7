//! What has been read of one stream, on its way to the tasks that each have a shard of it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Acker, Consumer, Error, Loss, Message, ShardId,
    backend::{Cursor, Fetched, Want},
    telemetry::Level,
};
use tokio::sync::Notify;

use super::progress::Progress;

/// Reading pauses here. It may reach twice this while some shards are read and others wait.
const READ_AHEAD: usize = 6 << 20;

pub(super) enum Item {
    Messages(Vec<Message>),
    Jump(Cursor),
    Loss(Loss, Error),
    Error(Error),
}

impl Item {
    fn messages(&self) -> &[Message] {
        if let Self::Messages(messages) = self { messages } else { &[] }
    }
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
    /// There may be room, or a new shard to read.
    pub(super) demand: Notify,
    /// A read that is under way asks for the wrong things.
    pub(super) redirect: Notify,
    /// Some shard's end is unknown.
    pub(super) ends_needed: Notify,
    /// A queue's consumer, which takes acknowledgements after the reading has ended.
    pub(super) queue: OnceLock<Arc<Consumer>>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) queues: BTreeMap<u64, Queue>,
    last_id: u64,
    /// Where each shard finishes, once that is known.
    pub(super) untils: Option<Vec<Cursor>>,
}

pub(super) struct Queue {
    pub(super) shard: ShardId,
    items: VecDeque<(Item, usize)>,
    bytes: usize,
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
    pub(super) fn push(&mut self, item: Item) {
        let bytes = 256 + item.messages().iter().map(|message| 256 + message.size()).sum::<usize>();
        self.bytes += bytes;
        self.items.push_back((item, bytes));
        self.wake.notify_one();
    }

    /// The messages that the task has yet to take.
    pub(super) fn waiting(&self) -> u64 {
        self.items.iter().map(|(item, _)| item.messages().len() as u64).sum()
    }

    fn jump(&mut self, to: Cursor) {
        self.fetched = to;
        self.push(Item::Jump(to));
    }

    fn accept(&mut self, progress: Fetched, until: Option<Cursor>) {
        match progress {
            _ if until.is_some_and(|until| self.fetched.next >= until.next) => {}
            Fetched::Messages(_, mut messages) => {
                let read = messages.len();
                messages.truncate(messages.partition_point(|message| {
                    until.is_none_or(|until| message.sequence() < until.next)
                }));
                self.fetched = self.fetched.past_all(&messages);
                let overshot = until.filter(|_| messages.len() < read);
                self.push(Item::Messages(messages));
                if let Some(until) = overshot {
                    self.jump(self.fetched.skip_to(until));
                }
            }
            Fetched::Skipped(_, to) if to.next >= self.fetched.next => {
                let to =
                    self.fetched.skip_to(until.filter(|until| until.next < to.next).unwrap_or(to));
                if !to.is_identical(self.fetched) {
                    self.jump(to);
                }
            }
            Fetched::Lost(_, to, error) => {
                let loss = match error.loss() {
                    Some((_, loss)) => loss,
                    None if to.next < self.fetched.next => Loss::RolledBack,
                    None => Loss::Trimmed(None),
                };
                self.push(Item::Loss(loss, error));
                self.jump(to);
            }
            _ => {}
        }
    }
}

impl State {
    pub(super) fn until(&self, shard: &ShardId) -> Option<Cursor> {
        self.untils.as_ref()?.get(shard.index() as usize).copied()
    }

    pub(super) fn is_full(&self) -> bool {
        self.queues.values().map(|queue| queue.bytes).sum::<usize>() >= READ_AHEAD
    }

    /// When it is full, only the shards with less than their share are wanted, because a merge may be
    /// waiting for those.
    pub(super) fn wants(&mut self) -> (Vec<u64>, Vec<Want>) {
        let share = if self.is_full() { READ_AHEAD / self.queues.len() } else { usize::MAX };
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
            (queue.is_left_out, queue.is_read_to_an_end) = (queue.bytes >= share, end.is_some());
            (!queue.is_left_out && !has_ended)
                .then(|| (*id, Want::new(queue.shard.clone(), queue.fetched, end)))
        };
        self.queues.iter_mut().filter_map(want).unzip()
    }

    pub(super) fn accept(&mut self, ids: &[u64], fetched: Vec<Fetched>) {
        for progress in fetched {
            let (Fetched::Messages(index, _)
            | Fetched::Skipped(index, _)
            | Fetched::Lost(index, ..)) = progress
            else {
                continue;
            };
            let until = ids.get(index).and_then(|id| self.until(&self.queues.get(id)?.shard));
            if let Some(queue) = ids.get(index).and_then(|id| self.queues.get_mut(id)) {
                let ends_are_gone = matches!(&progress, Fetched::Lost(_, _, error)
                    if error.loss().is_some_and(|(_, loss)| !matches!(loss, Loss::Trimmed(_))));
                queue.accept(progress, until);
                // A finite run stops here, with the loss as its result, and the next one does the rest.
                if ends_are_gone {
                    queue.end = None;
                    let untils = self.untils.as_deref_mut().unwrap_or_default();
                    if let Some(until) = untils.get_mut(queue.shard.index() as usize) {
                        *until = queue.fetched;
                    }
                }
            }
        }
    }
}

impl Feed {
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
        self.steer();
        Tap { feed: self.clone(), id }
    }

    pub(super) fn finish_at(&self, untils: Vec<Cursor>) {
        let mut state = self.state.lock();
        state.untils = Some(untils);
        state.queues.values().for_each(|queue| queue.wake.notify_one());
        self.steer();
    }

    pub(super) fn steer(&self) {
        self.redirect.notify_waiters();
        self.demand.notify_one();
    }
}

/// One shard of a feed, which is read for as long as this is kept.
pub(super) struct Tap {
    feed: Arc<Feed>,
    id: u64,
}

impl Tap {
    pub(super) fn next(&self) -> Result<Item, Flow> {
        let mut state = self.feed.state.lock();
        let until = state.queues.get(&self.id).and_then(|queue| state.until(&queue.shard));
        let queue = state.queues.get_mut(&self.id).ok_or(Flow::Behind)?;
        if let Some((item, bytes)) = queue.items.pop_front() {
            queue.bytes -= bytes;
            if queue.is_left_out && queue.items.is_empty() {
                self.feed.redirect.notify_waiters();
            }
            self.feed.demand.notify_one();
            return Ok(item);
        }
        let has_more = queue.end.is_none_or(|end| queue.fetched.next < end.next);
        Err(match until {
            Some(until) if queue.fetched.next >= until.next => Flow::Ended { has_more },
            None if !has_more => Flow::CaughtUp,
            _ => Flow::Behind,
        })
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
        self.feed.state.lock().queues.remove(&self.id);
        self.feed.steer();
    }
}
