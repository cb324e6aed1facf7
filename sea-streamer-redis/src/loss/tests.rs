use proptest::{collection::vec, prelude::*};
use sea_streamer_types::{Record, ShardId};

use super::*;
use crate::extent::ORIGIN;

const NOW: u64 = 1_800_000_000_000;

/// A stream key, as Redis keeps it.
#[derive(Clone, Default)]
struct Stream {
    entries: Vec<Message>,
    added: u64,
    last: u64,
    deleted: Option<Sequence>,
}

fn id(millis: u64) -> Sequence {
    Sequence::pair(millis, 0)
}

impl Stream {
    fn of(ids: impl IntoIterator<Item = u64>, payload: &str) -> Self {
        let mut stream = Self::default();
        ids.into_iter().for_each(|millis| stream.add(millis, payload));
        stream
    }

    fn add(&mut self, millis: u64, payload: &str) {
        let (time, record) = (Timestamp::from_millis(0), Record::new(payload.to_owned()));
        self.entries.push(Message::new(ShardId::new("s", 0), id(millis), time, record));
        (self.added, self.last) = (self.added + 1, millis);
    }

    fn delete(&mut self, place: usize) {
        self.deleted = self.deleted.max(Some(self.entries.remove(place).sequence()));
    }

    fn extent(&self) -> Extent {
        let end = match self.entries.last().filter(|last| last.sequence() == id(self.last)) {
            Some(last) => Cursor::new(last.sequence(), Some(self.added - 1)).past_message(last),
            None => Cursor::new(id(self.last).successor(), Some(self.added)),
        };
        Extent {
            length: self.entries.len() as u64,
            added: self.added,
            first: self.entries.first().map_or(ORIGIN, Message::sequence),
            deleted: self.deleted,
            end,
            has_large_entry: false,
        }
    }

    fn read(&self, from: Cursor, until: Option<Cursor>, count: usize) -> (Verdict, Vec<Message>) {
        let ahead = self.entries.iter().filter(|entry| entry.sequence() >= from.next);
        let messages: Vec<_> = ahead.take(count).cloned().collect();
        let page = Page { is_last: messages.len() < count, messages };
        let held = self.entries.iter().find(|entry| Some(entry.sequence()) == from.previous());
        let previous = match (from.previous(), held) {
            (None, _) => Previous::Unknown,
            (_, None) => Previous::Missing,
            _ if from.check(from, held).is_none() => Previous::Same,
            _ => Previous::Other,
        };
        (account(from, until, &page, evidence(previous, self.extent())), page.messages)
    }

    fn judge(&self, from: Cursor) -> Verdict {
        self.read(from, None, 100).0
    }

    fn read_again(&self, loss: Loss) -> Verdict {
        Verdict::Lost(self.extent().beginning(), loss)
    }
}

fn evidence(previous: Previous, extent: Extent) -> Evidence {
    Evidence { previous, extent, now: Timestamp::from_millis(NOW as i64) }
}

fn bare(cursor: Cursor) -> Cursor {
    Cursor::new(cursor.next, cursor.ordinal)
}

#[test]
fn a_deleted_key_is_reported_once_wherever_the_cursor_was() {
    let (full, missing) = (Stream::of(1..4, "old").extent(), Extent::of_missing_key());
    let judge = |from| diagnose(from, 0, evidence(Previous::Unknown, missing));
    for from in [full.beginning(), full.end, Stream::default().extent().beginning()] {
        assert_eq!(judge(from), Some((missing.end, Loss::Replaced)));
    }
    assert_eq!(judge(missing.end), None);
    assert_eq!(Stream::of(1..4, "new").judge(missing.end), Verdict::Sound);
}

#[test]
fn a_refilled_key_is_read_from_its_beginning() {
    let old = Stream::of(11..16, "old").extent();
    let uncounted = Cursor::new(old.end.next, None);
    let fresh = Stream::of(21..29, "new");
    for from in [old.beginning(), old.end, bare(old.end), uncounted] {
        assert_eq!(fresh.judge(from), fresh.read_again(Loss::Replaced));
    }
    for ids in [11..16, 11..19, 11..13, 1..9, 1..30] {
        let refilled = Stream::of(ids, "new");
        assert_eq!(refilled.judge(old.end), refilled.read_again(Loss::RolledBack));
    }
    let lower = Stream::of(1..30, "new");
    assert_eq!(lower.judge(old.beginning()), lower.read_again(Loss::Replaced));
}

#[test]
fn a_rollback_of_clock_ids_repeats_nothing() {
    let end = Stream::of(NOW..NOW + 5, "old").extent().end;
    let mut restored = Stream::of(NOW..NOW + 3, "old");
    for from in [end, bare(end)] {
        assert_eq!(restored.judge(from), Verdict::Lost(restored.extent().end, Loss::Truncated));
    }
    (NOW + 10..NOW + 20).for_each(|millis| restored.add(millis, "new"));
    for from in [end, bare(end)] {
        assert_eq!(
            restored.judge(from),
            Verdict::Lost(Cursor::new(end.next, None), Loss::Truncated)
        );
    }
}

#[test]
fn a_position_that_nobody_reached_skips_nothing() {
    let stream = Stream::of(NOW - 9..NOW - 5, "unread");
    for (millis, ordinal) in [(NOW, None), (2 * NOW, None), (2 * NOW, Some(100))] {
        let from = Cursor::new(id(millis), ordinal);
        assert_eq!(stream.judge(from), stream.read_again(Loss::RolledBack));
    }
}

#[test]
fn a_shard_that_has_lost_the_end_of_a_finite_read_says_so() {
    let whole = Stream::of(NOW..NOW + 5, "old").extent();
    let (from, mut restored) = (whole.beginning(), Stream::of(NOW..NOW + 3, "old"));
    let truncated = Verdict::Lost(from, Loss::Truncated);
    assert_eq!(restored.read(from, Some(bare(whole.end)), 100).0, truncated);
    (NOW + 10..NOW + 20).for_each(|millis| restored.add(millis, "new"));
    assert_eq!(restored.read(from, Some(whole.end), 2).0, Verdict::Sound);
    assert_eq!(restored.read(from, Some(whole.end), 5).0, truncated);
}

#[test]
fn trimming_is_a_loss_unless_the_counts_cannot_tell() {
    let (from, mut stream) = (Stream::of(1..3, "m").extent().end, Stream::of(1..10, "m"));
    let uncounted = Cursor::new(from.next, None);
    stream.delete(0);
    stream.entries.drain(..4);
    let to = Cursor::new(from.next, Some(5));
    assert_eq!(stream.judge(from), Verdict::Lost(to, Loss::Trimmed(None)));
    assert_eq!(stream.judge(uncounted), Verdict::Doubtful(to));
    stream.delete(2);
    assert!(matches!(stream.judge(from), Verdict::Doubtful(_)));
    stream.entries.clear();
    assert_eq!(stream.judge(uncounted), stream.read_again(Loss::Trimmed(None)));
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Add,
    Read(usize),
    Trim(usize),
    Delete(usize),
    Save,
    Restore,
    Replace,
}

fn ordinary_step() -> impl Strategy<Value = Step> {
    prop_oneof![4 => Just(Step::Add), 2 => (1..4_usize).prop_map(Step::Read), 1 => (1..5_usize).prop_map(Step::Trim)]
}

/// A stream with IDs from the clock, and a reader that follows each verdict.
struct Run {
    stream: Stream,
    saved: Stream,
    clock: u64,
    cursor: Cursor,
    read: Vec<Sequence>,
    losses: Vec<Loss>,
    doubts: usize,
}

impl Run {
    fn new() -> Self {
        let (stream, saved, clock) = (Stream::default(), Stream::default(), NOW - 1000);
        let cursor = stream.extent().beginning();
        Self { stream, saved, clock, cursor, read: Vec::new(), losses: Vec::new(), doubts: 0 }
    }

    fn passed(&self) -> usize {
        self.stream.entries.partition_point(|entry| entry.sequence() < self.cursor.next)
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Add => {
                self.clock += 1;
                self.stream.add(self.clock, "m");
            }
            Step::Trim(count) => {
                drop(self.stream.entries.drain(..count.min(self.stream.entries.len())))
            }
            Step::Delete(place) if place < self.stream.entries.len() => self.stream.delete(place),
            Step::Delete(_) => {}
            Step::Save => self.saved = self.stream.clone(),
            Step::Restore => self.stream = self.saved.clone(),
            Step::Replace => self.stream = Stream::default(),
            Step::Read(count) => {
                let (verdict, mut messages) = self.stream.read(self.cursor, None, count);
                match verdict {
                    Verdict::Sound => {}
                    Verdict::Doubtful(to) => (self.cursor, self.doubts) = (to, self.doubts + 1),
                    Verdict::Lost(to, loss) => {
                        let again = self.stream.judge(to);
                        assert!(!matches!(again, Verdict::Lost(..)), "{loss:?}, then {again:?}");
                        self.cursor = to;
                        self.losses.push(loss);
                        messages.retain(|_| matches!(loss, Loss::Trimmed(_)));
                    }
                }
                self.read.extend(messages.iter().map(Message::sequence));
                self.cursor = self.cursor.past_all(&messages);
            }
        }
    }

    fn finish(&mut self) {
        (0..2).for_each(|_| self.step(Step::Read(1000)));
    }
}

proptest! {
    #[test]
    fn removing_what_was_read_raises_nothing(
        steps in vec(prop_oneof![4 => ordinary_step(), 1 => (0..4_usize).prop_map(Step::Delete)], 0..60),
    ) {
        let mut run = Run::new();
        for step in steps {
            match step {
                Step::Trim(count) => run.step(Step::Trim(count.min(run.passed()))),
                Step::Delete(place) if place >= run.passed() => {}
                step => run.step(step),
            }
        }
        run.finish();
        prop_assert_eq!((run.losses, run.doubts, run.read.len() as u64), (vec![], 0, run.stream.added));
    }

    #[test]
    fn every_entry_is_read_or_counted_as_trimmed(steps in vec(ordinary_step(), 0..60)) {
        let mut run = Run::new();
        steps.into_iter().for_each(|step| run.step(step));
        run.finish();
        let count = |loss: &Loss| if let Loss::Trimmed(Some(count)) = loss { *count } else { panic!("{loss:?}") };
        prop_assert_eq!(run.read.len() as u64 + run.losses.iter().map(count).sum::<u64>(), run.stream.added);
    }

    #[test]
    fn whatever_happens_all_that_is_left_is_read(
        steps in vec(prop_oneof![
            12 => ordinary_step(),
            1 => (0..4_usize).prop_map(Step::Delete),
            1 => Just(Step::Save),
            1 => Just(Step::Restore),
            1 => Just(Step::Replace),
        ], 0..60),
        deletes: bool,
    ) {
        // After XDEL any entry may be missing, so a backup that brings one back behind the reader leaves
        // no evidence.
        let mut run = Run::new();
        let steps = steps.into_iter().filter(|step| match step {
            Step::Delete(_) => deletes,
            Step::Restore => !deletes,
            _ => true,
        });
        steps.for_each(|step| run.step(step));
        run.finish();
        let is_whole = run.stream.entries.iter().all(|entry| run.read.contains(&entry.sequence()));
        prop_assert!(is_whole || !run.losses.is_empty());
    }

    #[test]
    fn a_rollback_of_what_was_read_is_reported_however_far_the_stream_grows_back(
        (kept, lost, grown) in (0..5_usize, 1..5_usize, 0..12_usize),
    ) {
        let mut run = Run::new();
        let adds = |count| vec![Step::Add; count];
        let steps = [adds(kept), vec![Step::Save], adds(lost), vec![Step::Read(99), Step::Restore], adds(grown)];
        steps.concat().into_iter().for_each(|step| run.step(step));
        run.finish();
        prop_assert_eq!(run.losses, [if kept > 0 { Loss::Truncated } else { Loss::Replaced }]);
        prop_assert!(run.read.len() == kept + lost + grown && run.read.is_sorted_by(|a, b| a < b));
    }
}
