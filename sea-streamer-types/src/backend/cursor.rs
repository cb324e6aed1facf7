//! A place in a shard, with the evidence that tells whether it still means what it did.

use std::{fmt, num::NonZeroU32, str::FromStr};

use crate::{Error, ErrorKind, Loss, Message, Sequence};

/// A place between two messages of a shard.
///
/// A sequence alone would also fit a stream that replaced this one, or a restored backup that has
/// grown since. So a cursor also carries its stream's [identity](Self::in_stream) and a
/// [fingerprint](Self::past_message) of the message before it, where those are known.
///
/// Its text form has all of that, and every later release parses it. Equality ignores the identity,
/// the fingerprint and [`has_checkpoint`](Self::has_checkpoint).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cursor {
    /// Messages from this sequence on lie ahead.
    pub next: Sequence,
    /// How many messages the shard has ever held before this place. It lets a backend whose
    /// sequences do not count messages tell lag and loss; others leave it out.
    pub ordinal: Option<u64>,
    /// Marks a group's stored position that only follows a checkpoint kept elsewhere, so that
    /// resetting it would do nothing. A backend stores the mark with the position.
    pub is_mirror: bool,
    /// Marks a mirror whose checkpoint has been written, so that it is a loss if that is missing.
    /// A backend stores this mark too.
    pub has_checkpoint: bool,
    pub(crate) identity: Option<NonZeroU32>,
    pub(crate) fingerprint: Option<Fingerprint>,
    /// How many sequences without a message lie between the fingerprinted one and `next`.
    pub(crate) gap: u32,
}

/// Tells a message from another that has taken its sequence. The lowest bit says whether the
/// content is covered, which costs too much to do for every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint(NonZeroU32);

impl Fingerprint {
    /// So much of each end of the key and the payload is covered.
    const SAMPLE: usize = 256;

    /// Fingerprints are stored, so this and [`of_content`](Self::of_content) must never change.
    #[inline]
    fn of_outline(message: &Message) -> Self {
        let time = if message.is_stamped { message.timestamp().as_millis() as u64 } else { 0 };
        let length = |part: Option<&[u8]>| part.map_or(0, |part| part.len() as u64 + 1);
        let outline =
            time ^ length(message.payload()) << 42 ^ length(message.key()).rotate_right(8);
        // Multiplying by 2^64 over the golden ratio spreads every bit into the upper half.
        Self::from_hash((outline.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32, false)
    }

    fn of_content(message: &Message) -> Self {
        let mut hash = Self::of_outline(message).0.get();
        for part in [message.key(), message.payload()].into_iter().flatten() {
            let sample = Self::SAMPLE.min(part.len());
            hash = murmur2::murmur2(&part[..sample], hash);
            hash = murmur2::murmur2(&part[part.len() - sample..], hash);
        }
        Self::from_hash(hash, true)
    }

    #[inline]
    fn from_hash(hash: u32, covers_content: bool) -> Self {
        let bits = (hash & !1).max(2) | u32::from(covers_content);
        Self(NonZeroU32::new(bits).unwrap_or(NonZeroU32::MAX))
    }

    fn matches(self, message: &Message) -> bool {
        let covers_content = self.0.get() & 1 == 1;
        self == if covers_content { Self::of_content(message) } else { Self::of_outline(message) }
    }
}

impl Cursor {
    /// The place just before `next`.
    #[inline]
    pub fn new(next: Sequence, ordinal: Option<u64>) -> Self {
        Self {
            next,
            ordinal,
            is_mirror: false,
            has_checkpoint: false,
            identity: None,
            fingerprint: None,
            gap: 0,
        }
    }

    /// The place just after a message that a consumer has received: a checkpoint to
    /// [resume at](crate::Consumer::resume_at).
    pub fn after(message: &Message) -> Self {
        let before = Self::new(message.sequence(), message.ticket.ordinal);
        Self { identity: message.ticket.identity, ..before }.past_message(message)
    }

    /// Sets [`is_mirror`](Self::is_mirror).
    #[must_use]
    pub fn mirror(self, is_mirror: bool) -> Self {
        Self { is_mirror, has_checkpoint: self.has_checkpoint && is_mirror, ..self }
    }

    /// Ties it to the stream that has this [identity](super::Backend::stream_identity).
    #[must_use]
    pub fn in_stream(self, identity: &str) -> Self {
        Self { identity: NonZeroU32::new(murmur2::murmur2(identity.as_bytes(), 0).max(1)), ..self }
    }

    /// Whether it is [tied to a stream](Self::in_stream).
    pub fn has_identity(self) -> bool {
        self.identity.is_some()
    }

    /// The place after the first message ahead, which has this `sequence`.
    #[must_use]
    #[inline]
    pub fn past(self, sequence: Sequence) -> Self {
        let ordinal = self.ordinal.map(|n| n.saturating_add(1));
        Self { identity: self.identity, ..Self::new(sequence.successor(), ordinal) }
    }

    /// The place after the first message ahead, with that message's fingerprint.
    #[must_use]
    pub fn past_message(self, message: &Message) -> Self {
        Self {
            fingerprint: Some(Fingerprint::of_content(message)),
            ..self.past(message.sequence())
        }
    }

    /// [`past_message`](Self::past_message) with a weaker fingerprint, which every message can afford.
    #[inline]
    pub(crate) fn step(self, message: &Message) -> Self {
        Self {
            fingerprint: Some(Fingerprint::of_outline(message)),
            ..self.past(message.sequence())
        }
    }

    /// The place after these messages, which are the first ahead.
    #[must_use]
    pub fn past_all(self, messages: &[Message]) -> Self {
        let Some((last, others)) = messages.split_last() else { return self };
        let ordinal = self.ordinal.map(|n| n.saturating_add(others.len() as u64));
        Self { ordinal, ..self }.past_message(last)
    }

    /// The place of `to`, which no message lies before, with the evidence of both cursors.
    #[must_use]
    pub fn skip_to(self, to: Self) -> Self {
        let distance = match (self.next.as_u64(), to.next.as_u64()) {
            (Some(from), Some(to)) => to.checked_sub(from).and_then(|n| u32::try_from(n).ok()),
            _ => (self.next == to.next).then_some(0),
        };
        let mut skipped = Self { identity: self.identity.or(to.identity), ..to };
        if let Some(gap) = distance.and_then(|distance| distance.checked_add(self.gap))
            && self.fingerprint.is_some()
        {
            (skipped.fingerprint, skipped.gap) = (self.fingerprint, gap);
        }
        skipped
    }

    /// The sequence of the message that it has a fingerprint of.
    pub fn previous(self) -> Option<Sequence> {
        self.fingerprint?;
        Some(match (self.next.as_u64(), self.next.parts()) {
            (Some(next), _) => Sequence::new(next.checked_sub(u64::from(self.gap) + 1)?),
            (None, (major, 0)) => Sequence::pair(major.checked_sub(1)?, u64::MAX),
            (None, (major, minor)) => Sequence::pair(major, minor - 1),
        })
    }

    /// Why it no longer belongs to the shard that now ends at `end`, if it does not. `previous` is
    /// what the shard holds at [that sequence](Self::previous), if anything.
    ///
    /// After either answer, [`Loss::Replaced`] or [`Loss::RolledBack`], reading goes on from the
    /// shard's beginning.
    pub fn check(self, end: Self, previous: Option<&Message>) -> Option<Loss> {
        if self.identity.zip(end.identity).is_some_and(|(ours, theirs)| ours != theirs) {
            return Some(Loss::Replaced);
        }
        let previous = previous.filter(|message| Some(message.sequence()) == self.previous());
        let has_changed = self.fingerprint.zip(previous).is_some_and(|(f, m)| !f.matches(m));
        (self.next > end.next || has_changed).then_some(Loss::RolledBack)
    }

    /// The number of messages from here to `end`, where that can be told.
    pub fn distance_to(self, end: Self) -> Option<u64> {
        if self.next >= end.next {
            return Some(0);
        }
        let count = |cursor: Self| cursor.ordinal.or(cursor.next.as_u64());
        Some(count(end)?.saturating_sub(count(self)?))
    }

    /// Whether the two are equal, and so is all that equality ignores.
    pub fn is_identical(self, other: Self) -> bool {
        self == other
            && (self.has_checkpoint, self.identity) == (other.has_checkpoint, other.identity)
            && (self.fingerprint, self.gap) == (other.fingerprint, other.gap)
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Self) -> bool {
        (self.next, self.ordinal, self.is_mirror) == (other.next, other.ordinal, other.is_mirror)
    }
}

impl Eq for Cursor {}

/// The sequence, then each part that is known, after a slash and a letter: `42/n40/s9c1e07b3/f51d0a3c7/g1`.
/// The two marks of a mirror are left out.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.next)?;
        if let Some(ordinal) = self.ordinal {
            write!(f, "/n{ordinal}")?;
        }
        if let Some(identity) = self.identity {
            write!(f, "/s{identity:08x}")?;
        }
        if let Some(Fingerprint(fingerprint)) = self.fingerprint {
            write!(f, "/f{fingerprint:08x}")?;
        }
        if self.gap > 0 {
            write!(f, "/g{}", self.gap)?;
        }
        Ok(())
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // A value that a narrow column has cut short must not pass for another.
        let hash = |digits: &str| {
            NonZeroU32::new(u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 8)?)
        };
        let parse = || {
            let mut parts = text.trim().split('/');
            let mut cursor = Self::new(parts.next()?.parse().ok()?, None);
            for part in parts {
                match part.split_at_checked(1)? {
                    ("n", ordinal) => cursor.ordinal = Some(ordinal.parse().ok()?),
                    ("s", identity) => cursor.identity = Some(hash(identity)?),
                    ("f", fingerprint) => {
                        cursor.fingerprint = Some(Fingerprint(hash(fingerprint)?))
                    }
                    ("g", gap) => cursor.gap = gap.parse().ok()?,
                    _ => return None,
                }
            }
            Some(cursor)
        };
        parse().ok_or_else(|| {
            let message = format!("{text:?} is not a cursor, or is one of a newer format");
            Error::new(ErrorKind::InvalidData, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Record, ShardId, Timestamp};

    fn message(sequence: impl Into<Sequence>, time: i64, payload: &str) -> Message {
        let record = Record::new(payload.to_owned()).with_key("key");
        Message::new(ShardId::new("s", 0), sequence.into(), Timestamp::from_millis(time), record)
    }

    fn at(next: u64) -> Cursor {
        Cursor::new(next.into(), None)
    }

    #[test]
    fn stored_cursors_keep_their_meaning() {
        let (start, tea) = (at(0).in_stream("first"), message(4, 1_700_000_000_000, "tea"));
        assert_eq!(start.past_message(&tea).skip_to(at(7)).to_string(), "7/s0af713e2/f12f12551/g2");
        assert_eq!(start.step(&tea).to_string(), "5/s0af713e2/fcdfe3812");
    }

    #[test]
    fn tells_another_stream_a_shorter_one_and_one_that_grew_back() {
        let (tea, end) = (message(4, 1, "tea"), at(9).in_stream("first"));
        let cursor = at(0).in_stream("first").past_message(&tea).skip_to(at(6));
        assert_eq!(cursor.previous(), Some(tea.sequence()));
        assert_eq!(cursor.check(end, Some(&tea)), None);
        assert_eq!(cursor.check(at(6), None), None);
        assert_eq!(cursor.check(end, Some(&message(5, 2, "not the previous one"))), None);
        assert_eq!(cursor.check(end.in_stream("second"), Some(&tea)), Some(Loss::Replaced));
        assert_eq!(cursor.check(at(5), Some(&tea)), Some(Loss::RolledBack));
        for other in [message(4, 2, "tea"), message(4, 1, "sea")] {
            assert_eq!(cursor.check(end, Some(&other)), Some(Loss::RolledBack));
        }
    }

    proptest! {
        #[test]
        fn survives_its_text_and_accepts_its_own_message(
            (major, minor, ordinal) in (0..u64::MAX - 9, any::<Option<u32>>(), any::<Option<u64>>()),
            (time, payload, gap, is_thorough) in (any::<i64>(), ".{0,600}", 0..5u64, any::<bool>()),
        ) {
            let sequence = minor.map_or(major.into(), |minor| Sequence::pair(major, minor.into()));
            let (start, last) = (Cursor::new(sequence, ordinal).in_stream("s"), message(sequence, time, &payload));
            let mut cursor = if is_thorough { start.past_message(&last) } else { start.step(&last) };
            if minor.is_none() {
                cursor = cursor.skip_to(at(major + 1 + gap));
            }
            prop_assert!(cursor.to_string().parse::<Cursor>().unwrap().is_identical(cursor));
            prop_assert_eq!(cursor.previous(), Some(sequence));
            prop_assert_eq!(cursor.check(cursor, Some(&last)), None);
        }

        #[test]
        fn any_text_is_parsed_or_refused(text in "[0-9]{0,3}(/[nsfgé]?[0-9a-f]{0,9}){0,4}") {
            if let Ok(cursor) = text.parse::<Cursor>() {
                _ = cursor.previous();
                prop_assert!(cursor.to_string().parse::<Cursor>().unwrap().is_identical(cursor));
            }
        }
    }
}
