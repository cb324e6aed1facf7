//! What a consumer's connections have received, and which of it may be acknowledged to the broker.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use sea_streamer_types::{Error, Message, Result, ShardId, Timestamp};
use tokio::time::Instant;

use crate::{
    TopicKey,
    client::{Ack, Link, Received},
};

/// Reading stops at this many bytes, and goes on at half of it.
const READ_AHEAD: usize = 4 << 20;
/// What a message takes beyond its own bytes.
const OVERHEAD: usize = 256;
const OVERDUE: Duration = Duration::from_secs(60);
/// From an acknowledgement to the message that it makes room for. At QoS 1 it is one fewer.
const ROUND_TRIPS_TO_NEXT: u8 = 2;

/// How a consumer's sessions behave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A message is acknowledged when it arrives.
    RealTime,
    /// A message is acknowledged when the program has, and otherwise comes again.
    Resumable,
    /// A message is acknowledged when the program has, and never comes again.
    Shared,
}

/// The messages from the oldest unacknowledged one on. MQTT wants acknowledgements in the order of arrival.
pub(crate) struct AckWindow<T>(VecDeque<(u64, T, bool)>);

impl<T> AckWindow<T> {
    fn open(&mut self, sequence: u64, ack: T) {
        self.0.push_back((sequence, ack, false));
    }

    /// Marks one as done, and returns those that may be acknowledged now.
    fn close(&mut self, sequence: u64) -> impl Iterator<Item = T> {
        let place = match self.0.front() {
            Some((first, ..)) if *first == sequence => Ok(0),
            _ => self.0.binary_search_by_key(&sequence, |(sequence, ..)| *sequence),
        };
        if let Ok(place) = place {
            self.0[place].2 = true;
        }
        self.finished()
    }

    fn finished(&mut self) -> impl Iterator<Item = T> {
        let count = self.0.iter().take_while(|(.., is_done)| *is_done).count();
        self.0.drain(..count).map(|(_, ack, _)| ack)
    }
}

struct Entry {
    item: Result<Message>,
    weight: usize,
    comes_again: bool,
}

/// One session's state, as its task has last told it.
#[derive(Default)]
pub(crate) struct Status {
    pub(crate) link: Option<Arc<Link>>,
    /// Why it is not connected.
    pub(crate) outage: Option<Error>,
    /// The broker will queue nothing more for it.
    pub(crate) is_unsubscribed: bool,
}

pub(crate) struct Inbox {
    kind: Kind,
    key: Option<TopicKey>,
    entries: VecDeque<Entry>,
    bytes: usize,
    next_sequence: u64,
    /// Without an `Ack` where that has been [sent early](Self::ack_early).
    window: AckWindow<(Arc<Link>, Option<Ack>)>,
    /// The oldest unacknowledged message, when it was first seen to be that, and whether that was warned of.
    oldest: Option<(u64, Instant, bool)>,
    /// The last topic, since the next message mostly has it too.
    last_shard: Option<ShardId>,
    pub(crate) sessions: Vec<Status>,
    /// How many round trips must still bring nothing, to show that the broker holds no more.
    pub(crate) round_trips_left: u8,
    pub(crate) is_full: bool,
    pub(crate) is_stopped: bool,
    pub(crate) failure: Option<Error>,
}

impl Inbox {
    pub(crate) fn new(kind: Kind, key: Option<TopicKey>, sessions: usize) -> Self {
        Self {
            kind,
            key,
            entries: VecDeque::new(),
            bytes: 0,
            next_sequence: 0,
            window: AckWindow(VecDeque::new()),
            oldest: None,
            last_shard: None,
            sessions: std::iter::repeat_with(Status::default).take(sessions).collect(),
            round_trips_left: 0,
            is_full: false,
            is_stopped: false,
            failure: None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// With `is_wanted` false, the message is only acknowledged, in its turn.
    pub(crate) fn accept(&mut self, link: &Arc<Link>, received: Received, is_wanted: bool) {
        let Received { topic, mut record, ack, .. } = received;
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        match ack {
            Some(ack) if self.kind == Kind::RealTime => link.ack(ack),
            Some(ack) => self.window.open(sequence, (link.clone(), Some(ack))),
            None => {}
        }
        self.round_trips_left = ROUND_TRIPS_TO_NEXT;
        let comes_again = self.kind == Kind::Resumable && ack.is_some();
        if !is_wanted {
            return self.ack(sequence);
        } else if self.is_stopped && self.kind != Kind::Shared {
            return;
        }
        if let Some(key) = self.key.and_then(|key| key.of(&topic)) {
            record = record.with_key(key);
        }
        let weight = OVERHEAD + topic.len() + record.size() + size_of_val(record.headers());
        let known = self.last_shard.take().filter(|shard| *shard.stream() == *topic);
        let shard = self.last_shard.insert(known.unwrap_or_else(|| ShardId::new(topic, 0))).clone();
        let message = Message::unstamped(shard, sequence.into(), Timestamp::now(), record);
        self.push(Entry { item: Ok(message), weight, comes_again });
    }

    pub(crate) fn report(&mut self, loss: Error) {
        self.push(Entry { item: Err(loss), weight: OVERHEAD, comes_again: false });
    }

    fn push(&mut self, entry: Entry) {
        self.bytes += entry.weight;
        self.entries.push_back(entry);
        self.regulate();
    }

    fn regulate(&mut self) {
        let is_full = self.bytes >= if self.is_full { READ_AHEAD / 2 } else { READ_AHEAD };
        if std::mem::replace(&mut self.is_full, is_full) != is_full {
            self.links().for_each(|link| link.flow.set_paused(is_full));
        }
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.sessions.iter().filter_map(|session| session.link.as_ref())
    }

    pub(crate) fn take(&mut self, limit: usize) -> Vec<Result<Message>> {
        let taken = self.entries.drain(..limit.min(self.entries.len()));
        let taken = taken.inspect(|entry| self.bytes -= entry.weight).map(|entry| entry.item);
        let taken = taken.collect();
        self.regulate();
        taken
    }

    pub(crate) fn ack(&mut self, sequence: u64) {
        self.window.close(sequence).for_each(send);
    }

    /// Acknowledges to the broker all that has arrived. It still counts as unacknowledged by the program.
    pub(crate) fn ack_early(&mut self) {
        let first = self.window.0.partition_point(|(_, (_, ack), _)| ack.is_none());
        for (_, (link, ack), _) in self.window.0.range_mut(first..) {
            send((link.clone(), ack.take()));
        }
    }

    /// Its packet identifiers mean nothing to another connection. Returns how many were not acknowledged.
    pub(crate) fn forget(&mut self, link: &Arc<Link>) -> usize {
        let before = self.window.0.len();
        self.window.0.retain(|(_, (of, _), _)| !Arc::ptr_eq(of, link));
        let forgotten = before - self.window.0.len();
        self.window.finished().for_each(send);
        forgotten
    }

    /// Drops what has not been handed out and is not promised to this consumer.
    pub(crate) fn drop_read_ahead(&mut self) {
        let is_promised = self.kind != Kind::RealTime || self.failure.is_some();
        self.entries.retain(|entry| entry.item.is_err() || is_promised && !entry.comes_again);
        self.bytes = self.entries.iter().map(|entry| entry.weight).sum();
        self.regulate();
    }

    /// How many messages the program has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        self.window.0.iter().filter(|(.., is_done)| !is_done).count()
    }

    /// One message that the program has forgotten holds all the later ones up, until the broker stops sending.
    pub(crate) fn warn_if_held_up(&mut self) {
        let Some(&(first, ..)) = self.window.0.front() else { return };
        self.oldest.take_if(|(oldest, ..)| *oldest != first);
        let (_, since, has_warned) = self.oldest.get_or_insert((first, Instant::now(), false));
        if since.elapsed() >= OVERDUE && !std::mem::replace(has_warned, true) {
            tracing::warn!(
                "message {first} has not been acknowledged for a minute, so no later one can be, and the \
                 broker will stop sending"
            );
        }
    }
}

fn send((link, ack): (Arc<Link>, Option<Ack>)) {
    if let Some(ack) = ack {
        link.ack(ack);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn just_the_finished_prefix_is_acknowledged_in_order(
            steps in prop::collection::vec(prop::option::of(0_u64..60), 0..200)
        ) {
            let (mut window, mut opened, mut done, mut sent) =
                (AckWindow(VecDeque::new()), Vec::new(), BTreeSet::new(), Vec::new());
            for step in steps {
                match step {
                    // Messages at QoS 0 leave gaps between the sequences.
                    None => {
                        let sequence = opened.len() as u64 * 2;
                        opened.push(sequence);
                        window.open(sequence, sequence);
                    }
                    Some(sequence) => {
                        done.extend(opened.contains(&sequence).then_some(sequence));
                        sent.extend(window.close(sequence));
                    }
                }
                let prefix = opened.iter().copied().take_while(|it| done.contains(it));
                prop_assert_eq!(&sent, &prefix.collect::<Vec<_>>());
            }
        }
    }
}
