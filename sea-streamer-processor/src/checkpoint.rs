//! Where an exactly-once processor stands in one input shard. It is a row in that shard's task, on
//! the output's server: the format version, the stream's identity and the cursor, on a line each.

use sea_streamer_types::{
    Error, ErrorKind, Loss, Position, Result, ShardId,
    backend::{Address, Cursor},
};

use crate::lookups::Lookups;

pub(crate) const KEY: &str = "checkpoint";
pub(crate) const RESET_ADVICE: &str =
    "reset the application, with `sea-streamer reset` or its reset method";
/// How often a holder with nothing to write commits all the same, which fails if the server has gone back.
pub(crate) const CONFIRM_EVERY: std::time::Duration = std::time::Duration::from_secs(10);

pub(crate) fn task_name(shard: &ShardId) -> String {
    format!("{}/{}", shard.stream(), shard.index())
}

pub(crate) fn encode(identity: &str, cursor: Cursor) -> String {
    format!("2\n{identity}\n{cursor}")
}

/// The identity and the cursor.
pub(crate) fn decode(row: &[u8]) -> Result<(&str, Cursor)> {
    let parse = || match str::from_utf8(row).ok()?.split('\n').collect::<Vec<_>>()[..] {
        ["1", identity, next, ordinal] => {
            let ordinal = if ordinal.is_empty() { None } else { Some(ordinal.parse().ok()?) };
            Some((identity, Cursor::new(next.parse().ok()?, ordinal)))
        }
        ["2", identity, cursor] => Some((identity, cursor.parse().ok()?)),
        _ => None,
    };
    parse().ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "a checkpoint has a newer format version; upgrade this program",
        )
    })
}

/// The identity of the stream that `shard` is in. One that a checkpoint refers to may be gone.
pub(crate) async fn identity_of(
    input: &Lookups,
    shard: &ShardId,
    has_checkpoint: bool,
) -> Result<String> {
    input.identity(shard.stream()).await.map_err(|error| {
        if error.kind() == ErrorKind::NotFound && has_checkpoint {
            refusal(input.backend.address(), shard, Loss::Replaced)
        } else {
            error
        }
    })
}

/// A checkpoint that can be gone on from.
#[cfg_attr(
    not(feature = "topology"),
    expect(dead_code, reason = "a processor has its consumer check again")
)]
pub(crate) struct Verified {
    /// As it was stored.
    pub(crate) stored: Cursor,
    /// Where to go on, with all the evidence that the input has for it.
    pub(crate) next: Cursor,
    /// What the input has lost, if that repeats nothing.
    pub(crate) loss: Option<Loss>,
}

/// Refuses a checkpoint that was not taken in this very stream, as it is now.
pub(crate) async fn verify(
    row: &[u8],
    input: &Lookups,
    identity: &str,
    shard: &ShardId,
) -> Result<Verified> {
    let (recorded, stored) = decode(row)?;
    if recorded != identity && !can_be_compared(stored, input, shard).await? {
        return Err(refusal(input.backend.address(), shard, Loss::Replaced));
    }
    match input.check(shard, stored).await? {
        (_, Some(loss)) if loss.rewinds() => Err(refusal(input.backend.address(), shard, loss)),
        (next, loss) => Ok(Verified { stored, next, loss }),
    }
}

/// A server that gives streams no identity has one recorded for it, and can lose that record while it
/// keeps the stream. Then the message before the cursor decides, if it has not been trimmed.
async fn can_be_compared(cursor: Cursor, input: &Lookups, shard: &ShardId) -> Result<bool> {
    let Some(previous) = cursor.previous().filter(|_| !cursor.has_identity()) else {
        return Ok(false);
    };
    let (_, loss) = input.check(shard, cursor).await?;
    Ok(loss.is_none() && input.locate(shard, Position::Earliest).await?.next <= previous)
}

/// Going on could only skip messages or repeat their output, and which is worse is for a person to say.
pub(crate) fn refusal(input: &Address, shard: &ShardId, loss: Loss) -> Error {
    let cause = match loss {
        Loss::Replaced => {
            "the stream has been deleted or recreated, or is on another server".into()
        }
        loss => loss.to_string(),
    };
    let message = format!(
        "the checkpoint for shard {} belongs to another input: {cause}; {RESET_ADVICE}, to where the messages begin that it has not processed, or use another group",
        shard.index()
    );
    input.error(ErrorKind::InvalidData, message).with_stream(shard.stream())
}

/// For a group whose position follows a checkpoint that `server` does not have. `if_moved` says what to
/// do if it is on another.
pub(crate) fn missing(server: &Address, group: &str, shard: &ShardId, if_moved: &str) -> Error {
    let message = format!(
        "group {group:?} has processed shard {}, but its checkpoint is not on this server. If the server \
         was flushed or restored from a backup, what was written with the checkpoint is lost too: \
         {RESET_ADVICE}, to the earliest position to write it again or to a later one to do without. \
         If the checkpoint is on another server, {if_moved}",
        shard.index()
    );
    server.error(ErrorKind::DataLoss, message).with_stream(shard.stream())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sea_streamer_types::Sequence;

    use super::*;

    proptest! {
        #[test]
        fn survives_storage_and_a_newer_version_is_refused(
            identity in "[ -~]{1,30}",
            (major, minor, ordinal) in any::<(u64, Option<u64>, Option<u64>)>(),
        ) {
            let cursor = Cursor::new(minor.map_or(major.into(), |minor| Sequence::pair(major, minor)), ordinal);
            let row = encode(&identity, cursor);
            prop_assert_eq!(decode(row.as_bytes()).unwrap(), (identity.as_str(), cursor));
            prop_assert!(decode(row.replacen('2', "3", 1).as_bytes()).is_err());
        }
    }

    #[test]
    fn the_first_version_is_read() {
        let redis = Cursor::new(Sequence::pair(17, 3), Some(40));
        assert_eq!(decode(b"1\n1 77\n17-3\n40").unwrap(), ("1 77", redis));
        assert_eq!(decode(b"1\nid\n5\n").unwrap(), ("id", Cursor::new(5.into(), None)));
    }
}
