//! Where an exactly-once processor stands in one input shard. It is a row in that shard's task, on
//! the output's server: the format version, the stream's identity, the next sequence and the
//! ordinal or nothing, on a line each.

use sea_streamer_types::{
    Error, ErrorKind, Position, Result, ShardId,
    backend::{Backend, Cursor},
};

pub(crate) const KEY: &str = "checkpoint";
pub(crate) const RESET_ADVICE: &str =
    "reset the application, with `sea-streamer reset` or its reset method";
/// Long enough for a member that has lost its shard to hear so, and not fence the new owner in turn.
pub(crate) const PAUSE_BEFORE_REOPENING: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) fn task_name(shard: &ShardId) -> String {
    format!("{}/{}", shard.stream(), shard.index())
}

pub(crate) fn encode(identity: &str, cursor: Cursor) -> String {
    let ordinal = cursor.ordinal.map(|ordinal| ordinal.to_string());
    format!("1\n{identity}\n{}\n{}", cursor.next, ordinal.unwrap_or_default())
}

/// The identity and the cursor.
pub(crate) fn decode(row: &[u8]) -> Result<(&str, Cursor)> {
    let parse = || {
        let ["1", identity, next, ordinal] =
            str::from_utf8(row).ok()?.split('\n').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let ordinal = if ordinal.is_empty() { None } else { Some(ordinal.parse().ok()?) };
        Some((identity, Cursor::new(next.parse().ok()?, ordinal)))
    };
    parse().ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "a checkpoint has a newer format version; upgrade this program",
        )
    })
}

/// The checkpoint's cursor, if it belongs to this very stream.
pub(crate) async fn verify(
    row: &[u8],
    input: &dyn Backend,
    identity: &str,
    shard: &ShardId,
) -> Result<Cursor> {
    let (recorded, cursor) = decode(row)?;
    let edge = async |position| {
        Ok::<_, Error>(
            input.locate(std::slice::from_ref(shard), position).await?.pop().unwrap_or(cursor),
        )
    };
    let (first, end) = (edge(Position::Earliest).await?, edge(Position::Latest).await?);
    // An identity can outlive a key that another client deletes, but the counts then cannot add up.
    let has_too_short_a_past = first.next >= cursor.next
        && first.ordinal.is_some_and(|removed| removed < cursor.ordinal.unwrap_or(1));
    if recorded == identity && cursor.next <= end.next && !has_too_short_a_past {
        return Ok(cursor);
    }
    let message = format!(
        "the checkpoint for shard {} belongs to another input: the stream has been recreated, or is \
         on another server; {RESET_ADVICE}, or use another group",
        shard.index()
    );
    Err(input.address().error(ErrorKind::InvalidData, message).with_stream(shard.stream()))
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
            prop_assert!(decode(row.replacen('1', "2", 1).as_bytes()).is_err());
        }
    }
}
