//! The ways in which a shard can stop holding what a reader relies on.

use std::fmt;

/// What became of a shard, as [`Error::loss`](crate::Error::loss) tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Unread messages were removed from its beginning: so many, if that is known.
    Trimmed(Option<u64>),
    /// Its stream was deleted, and may have been made again. It is read from its beginning.
    Replaced,
    /// It went back to an earlier state, and other messages may have taken the lost ones' sequences.
    /// Nothing tells where they begin, so it is read again from its beginning.
    RolledBack,
    /// It lost its latest messages, and later ones have sequences of their own. None is read twice.
    Truncated,
}

impl Loss {
    /// Whether reading starts again, so that a checkpoint from before no longer applies.
    pub fn rewinds(self) -> bool {
        matches!(self, Self::Replaced | Self::RolledBack)
    }

    /// What a consumer does about it.
    pub(crate) fn way_on(self) -> &'static str {
        match self {
            Self::Trimmed(_) => {
                "reading goes on with what is left, and a longer retention prevents this"
            }
            Self::Replaced => "whatever has its name now is read from its beginning",
            Self::RolledBack => "it is read again from its beginning",
            Self::Truncated => "reading goes on with what is new",
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Trimmed(Some(count)) => {
                return write!(f, "{count} unread message(s) were trimmed away");
            }
            Self::Trimmed(None) => {
                "the stream was trimmed past this reader, with any unread messages"
            }
            Self::Replaced => "the stream was deleted or replaced, with any unread messages",
            Self::RolledBack => {
                "the stream does not hold what was read up to this position: it was cut short or \
                 restored from a backup, or the position is from another server"
            }
            Self::Truncated => {
                "the stream has lost its latest messages, in a failover, a restart or a restore"
            }
        })
    }
}
