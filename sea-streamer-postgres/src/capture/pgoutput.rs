//! The messages of `pgoutput`, in version 1 of its protocol and with values as text. A publication of ours
//! has one table, so no message needs its relation's ID.

use bytes::Buf;
use sea_streamer_types::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value<'a> {
    Null,
    /// A large value that an update has left as it was, and that is not sent.
    Unchanged,
    Text(&'a str),
}

pub(super) type Tuple<'a> = Vec<Value<'a>>;

#[derive(Debug, PartialEq)]
pub(super) enum Change<'a> {
    /// The columns from now on, each with its type; and the names of those in the replica identity.
    Relation(Vec<(String, u32)>, Vec<String>),
    Insert(Tuple<'a>),
    /// The old row has the key alone, if that has changed, unless the replica identity is full.
    Update {
        old: Option<Tuple<'a>>,
        new: Tuple<'a>,
    },
    Delete(Tuple<'a>),
    Truncate,
    Other,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Change<'_>> {
    Input(bytes).change().ok_or_else(|| {
        Error::new(ErrorKind::InvalidData, "the server sent a change that cannot be read")
    })
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn change(&mut self) -> Option<Change<'a>> {
        let tag = self.0.try_get_u8().ok()?;
        self.take(4)?;
        Some(match tag {
            b'R' => {
                let _schema_and_table = (self.name()?, self.name()?);
                self.take(1)?;
                let count = self.0.try_get_u16().ok()?;
                let (columns, identity): (_, Vec<_>) =
                    (0..count).map(|_| self.column()).collect::<Option<_>>()?;
                Change::Relation(columns, identity.into_iter().flatten().collect())
            }
            b'I' => Change::Insert(self.tuple()?),
            b'U' => {
                let old = if self.0.first() == Some(&b'N') { None } else { Some(self.tuple()?) };
                Change::Update { old, new: self.tuple()? }
            }
            b'D' => Change::Delete(self.tuple()?),
            b'T' => Change::Truncate,
            b'Y' | b'O' => Change::Other,
            _ => return None,
        })
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn name(&mut self) -> Option<&'a str> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.0).ok()?;
        self.take(name.count_bytes() + 1)?;
        name.to_str().ok()
    }

    fn column(&mut self) -> Option<((String, u32), Option<String>)> {
        let (flags, name, type_id, _modifier) =
            (self.take(1)?, self.name()?, self.0.try_get_u32().ok()?, self.take(4)?);
        Some(((name.to_owned(), type_id), (flags[0] & 1 == 1).then(|| name.to_owned())))
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        self.take(1)?;
        let count = self.0.try_get_u16().ok()?;
        let mut tuple = Vec::with_capacity(count.into());
        for _ in 0..count {
            tuple.push(match self.0.try_get_u8().ok()? {
                b'n' => Value::Null,
                b'u' => Value::Unchanged,
                b't' => {
                    let length = self.0.try_get_u32().ok()?;
                    Value::Text(str::from_utf8(self.take(length as usize)?).ok()?)
                }
                _ => return None,
            });
        }
        Some(tuple)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x01K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";

    #[test]
    fn an_update_is_read_whole_or_not_at_all() {
        let (old, new) =
            (vec![Value::Text("1"), Value::Null], vec![Value::Text("2"), Value::Unchanged]);
        assert_eq!(parse(UPDATE).unwrap(), Change::Update { old: Some(old), new });
        (0..UPDATE.len()).for_each(|length| assert!(parse(&UPDATE[..length]).is_err()));
    }

    proptest! {
        #[test]
        fn damage_never_yields_more_than_was_sent(tag in "[RIUDT]", place in 1..UPDATE.len(), byte in any::<u8>()) {
            let mut bytes = UPDATE.to_vec();
            (bytes[0], bytes[place]) = (tag.as_bytes()[0], byte);
            if let Ok(Change::Insert(tuple) | Change::Delete(tuple) | Change::Update { new: tuple, .. }) = parse(&bytes) {
                prop_assert!(tuple.len() < bytes.len());
            }
        }
    }
}
