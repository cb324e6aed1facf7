//! What set some work off. It travels with each record through a repartitioning, so it is kept as bytes,
//! and read only after a failure.

use std::fmt;

use sea_streamer_types::{Message, Sequence, ShardId};

/// Of a key that is only shown.
const LONGEST_KEY: usize = 100;

#[derive(Debug, PartialEq)]
pub(super) enum Cause {
    Message(ShardId, Sequence),
    /// What it was, such as a store's timer, and its key.
    Other(String, String),
}

impl Cause {
    #[inline]
    pub(super) fn write_message(into: &mut Vec<u8>, message: &Message) {
        let (major, minor) = message.sequence().parts();
        let minor = message.sequence().as_u64().is_none().then_some(minor);
        into.push(minor.is_some().into());
        into.extend_from_slice(&message.shard().to_be_bytes());
        into.extend_from_slice(&major.to_be_bytes());
        minor.iter().for_each(|minor| into.extend_from_slice(&minor.to_be_bytes()));
        into.extend_from_slice(message.stream().as_bytes());
    }

    /// `what` is followed by `name`, as in "a timer of" and a store's.
    pub(super) fn write_other(into: &mut Vec<u8>, what: &str, name: &str, key: &[u8]) {
        let key = &key[..key.len().min(LONGEST_KEY)];
        for part in [&[2], what.as_bytes(), b" \"", name.as_bytes(), b"\"\0", key] {
            into.extend_from_slice(part);
        }
    }

    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let (&kind, rest) = bytes.split_first()?;
        if kind == 2 {
            let text = String::from_utf8_lossy(rest);
            let (what, key) = text.split_once('\0')?;
            return Some(Self::Other(what.to_owned(), key.to_owned()));
        }
        let (shard, rest) = rest.split_first_chunk()?;
        let (major, mut rest) = rest.split_first_chunk()?;
        let mut sequence = Sequence::new(u64::from_be_bytes(*major));
        if kind == 1 {
            let minor;
            (minor, rest) = rest.split_first_chunk()?;
            sequence = Sequence::pair(u64::from_be_bytes(*major), u64::from_be_bytes(*minor));
        }
        Some(Self::Message(
            ShardId::new(str::from_utf8(rest).ok()?, u32::from_be_bytes(*shard)),
            sequence,
        ))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(shard, sequence) => write!(f, "message {sequence} of {shard}"),
            Self::Other(what, key) => write!(f, "{what} for the key {key:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sea_streamer_types::Timestamp;

    use super::*;

    proptest! {
        #[test]
        fn a_message_is_named_exactly(stream in ".{1,9}", (index, major, minor) in any::<(u32, u64, Option<u64>)>()) {
            let sequence = minor.map_or(major.into(), |minor| Sequence::pair(major, minor));
            let (shard, mut bytes) = (ShardId::new(stream, index), Vec::new());
            let message = Message::new(shard.clone(), sequence, Timestamp::from_millis(0), "".into());
            Cause::write_message(&mut bytes, &message);
            prop_assert_eq!(Cause::read(&bytes), Some(Cause::Message(shard, sequence)));
        }
    }
}
