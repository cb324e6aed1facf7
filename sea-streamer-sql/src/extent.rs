//! Whether a cursor still belongs to its shard, which may have been trimmed, made again or restored from a backup.

use sea_streamer_types::{
    Error, ErrorKind, Loss, Message, Position, Result, Sequence,
    backend::{Address, Cursor, Fetched, Want},
};

pub type Verdict = (Cursor, Option<Loss>);

pub fn cursor(sequence: i64) -> Cursor {
    Cursor::new(sequence.unsigned_abs().into(), None)
}

/// Far beyond any shard's end, and low enough to add to.
pub fn number(sequence: Sequence) -> i64 {
    sequence.parts().0.min(1 << 62) as i64
}

pub fn check_position(position: Position) -> Result<()> {
    match position {
        Position::Sequence(sequence) if sequence.as_u64().is_none() => Err(Error::new(
            ErrorKind::Config,
            format!("a sequence here is one number, not {sequence}"),
        )),
        _ => Ok(()),
    }
}

/// The sequence of the message that a cursor is checked against.
pub fn previous(at: Cursor) -> i64 {
    at.previous().map_or(number(at.next) - 1, number)
}

/// The verdict on a cursor in a shard that does not exist.
pub fn without_shard(at: Cursor) -> Verdict {
    let has_existed = at.has_identity() || number(at.next) > 0;
    (cursor(0), has_existed.then_some(Loss::Replaced))
}

/// The sequences that a shard spans.
#[derive(Clone, Copy)]
pub struct Extent {
    pub first: i64,
    pub next: i64,
    /// Sequence 0, tied to the stream's identity.
    pub origin: Cursor,
}

impl Extent {
    pub fn new(first: i64, next: i64, identity: &str) -> Self {
        Self { first, next, origin: cursor(0).in_stream(identity) }
    }

    /// The place before `sequence` in this very shard.
    pub fn cursor(&self, sequence: i64) -> Cursor {
        self.origin.skip_to(cursor(sequence))
    }

    /// Where to go on, and why if that is another place. A cursor that passes gains the evidence that it
    /// lacked. `message` is what the shard has at [`previous`].
    pub fn check(&self, at: Cursor, message: Option<&Message>) -> Verdict {
        if let Some(loss) = at.check(self.cursor(self.next), message) {
            return (self.cursor(self.first), Some(loss));
        }
        let known = match message.filter(|_| at.previous().is_none()) {
            Some(message) => self.cursor(previous(at)).past_message(message),
            None => self.cursor(number(at.next)),
        };
        (at.skip_to(known), None)
    }
}

/// What a reader has to report before any message. After [`Fetched::Lost`], it returns none.
pub fn report(
    address: &Address,
    (index, want): (usize, &Want),
    extent: Option<Extent>,
    (checked, mut loss): Verdict,
) -> Option<Fetched> {
    let (from, mut go_on) = (number(want.from.next), checked);
    if let Some(extent) = extent.filter(|_| loss.is_none()) {
        if from < extent.first {
            let count = extent.first.abs_diff(from);
            (go_on, loss) = (extent.cursor(extent.first), Some(Loss::Trimmed(Some(count))));
        } else if want.until.is_some_and(|until| number(until.next) > extent.next) {
            loss = Some(Loss::Truncated);
        }
    }
    match loss {
        Some(loss) => Some(Fetched::Lost(index, go_on, address.loss(&want.shard, loss))),
        None if extent.is_some() && !checked.is_identical(want.from) => {
            Some(Fetched::Skipped(index, checked))
        }
        None => None,
    }
}
