//! Compares the history with what the streams hold at the end.

use std::collections::{BTreeMap, HashMap};

use sea_streamer::Sequence;

use crate::history::{Event, Id};

/// A stream's messages, each shard's in order, with their shard and sequence.
pub type Contents = Vec<(Id, u32, Sequence)>;

#[derive(Clone, Default)]
pub struct Streams {
    /// What the producers write.
    pub input: Contents,
    /// The exactly-once copy of that.
    pub output: Contents,
    /// Each transaction writes one message to each.
    pub joint: [Contents; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    /// Confirmed, and not in its stream.
    Lost,
    /// In its stream more than once.
    Duplicated,
    /// Stored, or first delivered, after a later message with its key.
    Reordered,
    /// Stored or delivered, though it was aborted or said to have failed.
    AbortedButRead,
    /// Not in the exactly-once output just as often as in the input.
    Inexact,
    /// Stored without being sent, or delivered without being stored.
    Phantom,
    /// Stored, and passed over by the group.
    Undelivered,
    /// Only one of a transaction's two messages is stored.
    Torn,
    /// Not where its receipt says.
    Misplaced,
}

#[derive(Default)]
pub struct Verdict {
    pub anomalies: BTreeMap<Anomaly, Vec<Id>>,
    pub confirmed: usize,
    pub transactions: usize,
    /// Deliveries after a message's first, which at-least-once allows.
    pub redeliveries: usize,
}

impl Verdict {
    fn note(&mut self, anomaly: Anomaly, id: Id) {
        self.anomalies.entry(anomaly).or_default().push(id);
    }

    /// Looks only at each message's first appearance.
    fn check_order(&mut self, ids: impl IntoIterator<Item = Id>) {
        let (mut seen, mut latest) = (std::collections::HashSet::new(), HashMap::new());
        for id in ids.into_iter().filter(|&id| seen.insert(id)) {
            let latest = latest.entry(id.key()).or_insert(id);
            if id < *latest {
                self.note(Anomaly::Reordered, id);
            }
            *latest = id.max(*latest);
        }
    }
}

/// All that is known of one message or transaction.
#[derive(Default)]
struct Fate {
    is_begun: bool,
    is_confirmed: bool,
    is_aborted: bool,
    receipt: Option<(u32, Option<Sequence>)>,
    is_at_receipt: bool,
    deliveries: usize,
    /// In the input, the output, and each of the joint streams.
    copies: [usize; 4],
}

pub fn check(events: &[Event], streams: &Streams) -> Verdict {
    let (mut verdict, mut fates) = (Verdict::default(), BTreeMap::<Id, Fate>::new());
    for event in events {
        match *event {
            Event::Send(id) | Event::Begin(id) => fates.entry(id).or_default().is_begun = true,
            Event::Receipt(id, shard, sequence) => {
                let fate = fates.entry(id).or_default();
                (fate.is_confirmed, fate.receipt) = (true, Some((shard, sequence)));
                verdict.confirmed += 1;
            }
            Event::Commit(id) => {
                fates.entry(id).or_default().is_confirmed = true;
                verdict.transactions += 1;
            }
            Event::Abort(id) => fates.entry(id).or_default().is_aborted = true,
            Event::Deliver(id) => fates.entry(id).or_default().deliveries += 1,
            Event::StorePosition(_) => {}
        }
    }
    let [left, right] = &streams.joint;
    for (stream, contents) in [&streams.input, &streams.output, left, right].iter().enumerate() {
        for &(id, shard, sequence) in *contents {
            let fate = fates.entry(id).or_default();
            fate.copies[stream] += 1;
            let is_here =
                |(said, at): (u32, Option<_>)| said == shard && at.is_none_or(|at| at == sequence);
            fate.is_at_receipt |= stream == 0 && fate.receipt.is_some_and(is_here);
        }
        verdict.check_order(contents.iter().map(|(id, ..)| *id));
    }
    verdict.check_order(events.iter().filter_map(|event| match event {
        Event::Deliver(id) => Some(*id),
        _ => None,
    }));

    for (id, fate) in fates {
        let [input, output, left, right] = fate.copies;
        let (is_stored, is_delivered) = (input + left + right > 0, fate.deliveries > 0);
        verdict.redeliveries += fate.deliveries.saturating_sub(1);
        for (anomaly, applies) in [
            (Anomaly::Lost, fate.is_confirmed && !is_stored),
            (Anomaly::Duplicated, input.max(left).max(right) > 1),
            (Anomaly::AbortedButRead, fate.is_aborted && (is_stored || is_delivered)),
            (Anomaly::Inexact, output != input),
            (Anomaly::Phantom, if is_stored { !fate.is_begun } else { is_delivered }),
            (Anomaly::Undelivered, input + left > 0 && !is_delivered),
            (Anomaly::Torn, (left > 0) != (right > 0)),
            (Anomaly::Misplaced, fate.receipt.is_some() && is_stored && !fate.is_at_receipt),
        ] {
            if applies {
                verdict.note(anomaly, id);
            }
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::{Anomaly::*, *};

    const COMMITTED: Id = Id { sender: 2, number: 0 };
    const ABORTED: Id = Id { sender: 2, number: 1 };
    const IN_DOUBT: Id = Id { sender: 2, number: 2 };

    fn message(number: u32) -> Id {
        Id { sender: 1, number }
    }

    fn stored(id: Id) -> (Id, u32, Sequence) {
        (id, 0, Sequence::new(id.number.into()))
    }

    /// Forty messages, of which the last has no receipt; one that never arrived; three transactions.
    fn clean() -> (Vec<Event>, Streams) {
        let mut events: Vec<_> = (0..=40).map(|n| Event::Send(message(n))).collect();
        events.extend((0..39).map(|n| Event::Receipt(message(n), 0, Some(stored(message(n)).2))));
        events.extend((0..30).chain(10..40).map(|n| Event::Deliver(message(n))));
        events.extend([COMMITTED, ABORTED, IN_DOUBT].map(Event::Begin));
        events.extend([Event::Commit(COMMITTED), Event::Abort(ABORTED), Event::Deliver(COMMITTED)]);
        let input: Contents = (0..40).map(|n| stored(message(n))).collect();
        let joint = [vec![stored(COMMITTED)], vec![stored(COMMITTED)]];
        (events, Streams { output: input.clone(), input, joint })
    }

    #[track_caller]
    fn finds(expected: &[(Anomaly, Id)], plant: impl FnOnce(&mut Vec<Event>, &mut Streams)) {
        let (mut events, mut streams) = clean();
        plant(&mut events, &mut streams);
        let found = check(&events, &streams).anomalies.into_iter();
        let found = found.flat_map(|(anomaly, ids)| ids.into_iter().map(move |id| (anomaly, id)));
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }

    fn undeliver(events: &mut Vec<Event>, id: Id) {
        events.retain(|event| *event != Event::Deliver(id));
    }

    #[test]
    fn redelivery_and_either_outcome_of_a_doubt_are_allowed() {
        finds(&[], |_, _| {});
        finds(&[], |events, streams| {
            streams.joint.iter_mut().for_each(|stream| stream.push(stored(IN_DOUBT)));
            events.push(Event::Deliver(IN_DOUBT));
        });
        let (events, streams) = clean();
        let verdict = check(&events, &streams);
        assert_eq!((verdict.confirmed, verdict.transactions, verdict.redeliveries), (39, 1, 20));
    }

    #[test]
    fn finds_loss() {
        finds(&[(Lost, message(5))], |events, streams| {
            undeliver(events, message(5));
            _ = (streams.input.remove(5), streams.output.remove(5));
        });
        finds(&[(Lost, IN_DOUBT)], |events, _| events.push(Event::Commit(IN_DOUBT)));
        finds(&[(Undelivered, message(5))], |events, _| undeliver(events, message(5)));
    }

    #[test]
    fn finds_duplicates() {
        finds(&[(Duplicated, message(5))], |_, streams| {
            streams.input.push(stored(message(5)));
            streams.output.push(stored(message(5)));
        });
        finds(&[(Duplicated, COMMITTED)], |_, streams| streams.joint[1].push(stored(COMMITTED)));
    }

    #[test]
    fn finds_disorder_within_a_key_only() {
        finds(&[], |_, streams| streams.input.swap(3, 4));
        finds(&[(Reordered, message(3))], |_, streams| streams.input.swap(3, 19));
        finds(&[(Reordered, message(3))], |_, streams| streams.output.swap(3, 19));
        finds(&[(Reordered, message(3))], |events, _| {
            events.insert(0, Event::Deliver(message(19)))
        });
    }

    #[test]
    fn finds_what_was_aborted_but_read() {
        finds(&[(AbortedButRead, message(39))], |events, _| events.push(Event::Abort(message(39))));
        let expected = [(AbortedButRead, ABORTED), (Phantom, ABORTED)];
        finds(&expected, |events, _| events.push(Event::Deliver(ABORTED)));
    }

    #[test]
    fn finds_inexact_output() {
        finds(&[(Inexact, message(5))], |_, streams| _ = streams.output.remove(5));
        finds(&[(Inexact, message(5))], |_, streams| streams.output.push(stored(message(5))));
        finds(&[(Inexact, message(40))], |_, streams| streams.output.push(stored(message(40))));
    }

    #[test]
    fn finds_phantoms_torn_transactions_and_false_receipts() {
        finds(&[(Phantom, message(40))], |events, _| events.push(Event::Deliver(message(40))));
        finds(&[(Phantom, message(0))], |events, _| _ = events.remove(0));
        finds(&[(Torn, COMMITTED)], |_, streams| streams.joint[1].clear());
        finds(&[(Misplaced, message(5))], |_, streams| streams.input[5].1 = 1);
        finds(&[(Misplaced, message(5))], |_, streams| streams.input[5].2 = 99.into());
    }
}
