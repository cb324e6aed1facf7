//! Typed keys, and the bytes that stand for them.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::{RawValue, to_raw_value};

use crate::{Error, ErrorKind, IntoBytes, Result};

/// What can be a key. Equal keys have equal bytes, which decide their shard.
///
/// Text and bytes are themselves. An integer is its decimal digits, so `7_u32`, `7_i64` and `"7"` are one
/// key. A tuple is a JSON array, and [`JsonKey`] takes any other serde type.
///
/// ```
/// # use sea_streamer_types::{FromKey, IntoKey};
/// let key = ("paris", 7).into_key()?;
/// assert_eq!(key, r#"["paris",7]"#);
/// assert_eq!(<(String, u8)>::from_key(&key)?, ("paris".to_owned(), 7));
/// # sea_streamer_types::Result::<()>::Ok(())
/// ```
#[diagnostic::on_unimplemented(
    note = "give owned text or bytes, an integer, a tuple, or any serde type as `JsonKey(value)`"
)]
pub trait IntoKey {
    /// The key's bytes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if JSON cannot express it.
    fn into_key(self) -> Result<Bytes>;
}

/// What a key's bytes can be read as. It undoes [`IntoKey`].
pub trait FromKey: Sized {
    /// The key that these bytes stand for.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`], showing the key, if it is of another type.
    fn from_key(key: &[u8]) -> Result<Self>;
}

/// A serde type as a key: compact JSON with each object's members in order, or the bare text if that is a string.
///
/// Values that print alike are one key, such as `None` and `Some("null")`. A `HashSet` has no one order, so use a `BTreeSet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JsonKey<T>(pub T);

/// Of a key in an error.
const LONGEST_SHOWN: usize = 100;

fn misread<K>(key: &[u8], cause: impl ToString) -> Error {
    let shown = String::from_utf8_lossy(&key[..key.len().min(LONGEST_SHOWN)]);
    let problem = format!("the key {shown:?} is no {}", std::any::type_name::<K>());
    Error::new(ErrorKind::InvalidData, problem).with_source(cause.to_string())
}

impl<T: IntoBytes> IntoKey for T {
    #[inline]
    fn into_key(self) -> Result<Bytes> {
        Ok(self.into_bytes())
    }
}

impl FromKey for Bytes {
    fn from_key(key: &[u8]) -> Result<Self> {
        Ok(Self::copy_from_slice(key))
    }
}

impl FromKey for Vec<u8> {
    fn from_key(key: &[u8]) -> Result<Self> {
        Ok(key.to_vec())
    }
}

impl FromKey for String {
    fn from_key(key: &[u8]) -> Result<Self> {
        str::from_utf8(key).map(str::to_owned).map_err(|cause| misread::<Self>(key, cause))
    }
}

macro_rules! integer_keys {
    ($($integer:ty),*) => {$(
        impl IntoKey for $integer {
            #[inline]
            fn into_key(self) -> Result<Bytes> {
                Ok(Bytes::copy_from_slice(itoa::Buffer::new().format(self).as_bytes()))
            }
        }

        impl FromKey for $integer {
            fn from_key(key: &[u8]) -> Result<Self> {
                let number: Self = (String::from_utf8_lossy(key).parse())
                    .map_err(|cause| misread::<Self>(key, cause))?;
                // Such as "007", whose shard and state are not those of 7.
                if itoa::Buffer::new().format(number).as_bytes() != key {
                    return Err(misread::<Self>(key, format!("that would be written {number}")));
                }
                Ok(number)
            }
        }
    )*};
}

integer_keys!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! tuple_keys {
    ($(($($part:ident),*)),*) => {$(
        impl<$($part: Serialize),*> IntoKey for ($($part,)*) {
            fn into_key(self) -> Result<Bytes> {
                JsonKey(self).into_key()
            }
        }

        impl<$($part: DeserializeOwned),*> FromKey for ($($part,)*) {
            fn from_key(key: &[u8]) -> Result<Self> {
                serde_json::from_slice(key).map_err(|cause| misread::<Self>(key, cause))
            }
        }
    )*};
}

tuple_keys!((A, B), (A, B, C), (A, B, C, D));

impl<T: Serialize> IntoKey for JsonKey<T> {
    fn into_key(self) -> Result<Bytes> {
        let unfit = |cause: serde_json::Error| {
            Error::new(ErrorKind::InvalidData, "a key cannot be written as JSON")
                .with_source(cause.to_string())
        };
        let json = to_raw_value(&self.0).map_err(unfit)?;
        let spelt = if json.get().starts_with('"') {
            serde_json::from_str(json.get())
        } else {
            sorted(&json).map(|json| String::from(Box::<str>::from(json)))
        };
        spelt.map(Bytes::from).map_err(unfit)
    }
}

/// Puts each object's members in order. A `Value` would do that too, but cannot hold every number.
fn sorted(json: &RawValue) -> serde_json::Result<Box<RawValue>> {
    let text = json.get();
    if text.starts_with('{') {
        let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)?.into_iter();
        let members = members.map(|(name, value)| Ok((name, sorted(value)?)));
        to_raw_value(&members.collect::<serde_json::Result<BTreeMap<_, _>>>()?)
    } else if text.starts_with('[') && text.contains('{') {
        let items = serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter();
        to_raw_value(&items.map(sorted).collect::<serde_json::Result<Vec<_>>>()?)
    } else {
        Ok(json.to_owned())
    }
}

impl<T: DeserializeOwned> FromKey for JsonKey<T> {
    fn from_key(key: &[u8]) -> Result<Self> {
        let as_text = serde_json::from_value(String::from_key(key)?.into());
        let read = as_text.or_else(|_| serde_json::from_slice(key));
        read.map(Self).map_err(|cause| misread::<T>(key, cause))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::Deserialize;

    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Name(String);

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Seat {
        row: u64,
        name: Name,
    }

    fn again<K: IntoKey + FromKey>(key: K) -> K {
        K::from_key(&key.into_key().unwrap()).unwrap()
    }

    proptest! {
        #[test]
        fn every_key_comes_back((row, signed, text) in any::<(u64, i128, String)>()) {
            let (name, pair) = (Name(text.clone()), (text.clone(), signed));
            let seat = JsonKey(Seat { row, name: name.clone() });
            prop_assert_eq!((again(row), again(signed), again(pair.clone())), (row, signed, pair));
            prop_assert_eq!((again(seat.clone()), again(JsonKey(name.clone())).0), (seat, name.clone()));
            prop_assert_eq!(JsonKey(name).into_key().unwrap(), text);
            prop_assert_eq!(JsonKey(row).into_key().unwrap(), row.to_string());
            prop_assert_eq!(row.into_key().unwrap(), row.to_string());
        }
    }

    #[test]
    fn equal_maps_are_one_key() {
        let map = std::collections::HashMap::<_, _>::from_iter(
            ["d", "b", "e", "a", "c"].map(|name| (name, 0)),
        );
        assert_eq!((1, map).into_key().unwrap(), r#"[1,{"a":0,"b":0,"c":0,"d":0,"e":0}]"#);
    }

    #[test]
    fn a_key_of_another_type_is_shown() {
        for key in ["007", "+7", " 7", "", "256", "seven"] {
            let error = u8::from_key(key.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(&format!("the key {key:?} is no u8")), "{error}");
        }
    }
}
