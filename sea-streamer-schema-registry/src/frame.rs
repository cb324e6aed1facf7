//! How a message names its schema: before its payload, or in a header.
//!
//! That is the byte 0 and an ID in four bytes, or the byte 1 and a GUID. For Protobuf, the place of the
//! message's type in its file follows, as zigzag varints with their count first. The first type is a lone 0.

use prost::encoding::{decode_varint, encode_varint};
use sea_streamer_types::Result;
use uuid::Uuid;

use crate::{SchemaError, error::misfit};

const DEEPEST_TYPE: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

impl SchemaId {
    /// Also returns what follows.
    #[inline]
    pub(crate) fn read(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let found = match bytes {
            [0, rest @ ..] => rest
                .split_first_chunk()
                .map(|(id, rest)| (Self::Number(u32::from_be_bytes(*id)), rest)),
            [1, rest @ ..] => {
                rest.split_first_chunk().map(|(id, rest)| (Self::Guid(Uuid::from_bytes(*id)), rest))
            }
            _ => None,
        };
        found.ok_or_else(|| {
            SchemaError::NotFramed.because("no schema's ID is at its start or in a header")
        })
    }

    pub(crate) fn write(self) -> Vec<u8> {
        match self {
            Self::Number(id) => [&[0][..], &id.to_be_bytes()].concat(),
            Self::Guid(id) => [&[1][..], id.as_bytes()].concat(),
        }
    }
}

pub(crate) fn read_indexes(bytes: &mut &[u8]) -> Result<Vec<usize>> {
    let mut number = || {
        let zigzag = decode_varint(bytes).ok().filter(|zigzag| zigzag % 2 == 0);
        zigzag.map(|zigzag| zigzag / 2).ok_or_else(|| misfit("its message indexes are damaged"))
    };
    match number()? {
        0 => Ok(vec![0]),
        count @ ..=DEEPEST_TYPE => {
            (0..count).map(|_| number().map(|index| index as usize)).collect()
        }
        _ => Err(misfit("it has over 100 message indexes")),
    }
}

pub(crate) fn write_indexes(indexes: &[usize], into: &mut Vec<u8>) {
    let indexes = if indexes == [0] { &[] } else { indexes };
    [indexes.len()]
        .iter()
        .chain(indexes)
        .for_each(|&number| encode_varint(2 * number as u64, into));
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn indexes_are_spelt_as_other_clients_do() {
        for (indexes, bytes) in [(&[0][..], &[0][..]), (&[1], &[2, 2]), (&[1, 0], &[4, 2, 0])] {
            let mut written = Vec::new();
            write_indexes(indexes, &mut written);
            assert_eq!(written, bytes);
        }
    }

    proptest! {
        #[test]
        fn a_frame_is_read_back(number: u32, guid: Option<u128>, indexes in vec(0..300usize, 1..5), body: Vec<u8>) {
            let id = guid.map_or(SchemaId::Number(number), |guid| SchemaId::Guid(Uuid::from_u128(guid)));
            let mut bytes = id.write();
            write_indexes(&indexes, &mut bytes);
            bytes.extend(&body);
            let (read, mut rest) = SchemaId::read(&bytes).unwrap();
            prop_assert_eq!((read, read_indexes(&mut rest).unwrap(), rest), (id, indexes, &body[..]));
            prop_assert!(read_indexes(&mut &body[..]).iter().all(|indexes| indexes.len() <= 100));
        }
    }
}
