//! Keys whose bytes sort as their values do. No key's bytes begin another's, so tuples sort too.

use std::cmp::Reverse;

use sea_streamer_types::Timestamp;

pub(super) use sealed::Spelling;

/// What the entries of a [`MapState`](super::MapState) or a table's [`top`](super::Table::top) are sorted by:
/// an integer, `f64`, `bool`, `String`, `Vec<u8>` or [`Timestamp`], a tuple of up to four such, or any of
/// these in [`Reverse`].
pub trait OrderedKey: Spelling + 'static {}

impl<T: Spelling + 'static> OrderedKey for T {}

mod sealed {
    pub trait Spelling: Sized {
        /// It is stored, so that another type cannot misread the keys.
        fn describe() -> String;
        fn write(&self, into: &mut Vec<u8>);
        fn read(bytes: &mut &[u8]) -> Option<Self>;

        fn spelt(&self) -> Vec<u8> {
            let mut bytes = Vec::new();
            self.write(&mut bytes);
            bytes
        }
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Spelling for $integer {
            fn describe() -> String {
                stringify!($integer).into()
            }

            fn write(&self, into: &mut Vec<u8>) {
                into.extend_from_slice(&(self ^ Self::MIN).to_be_bytes());
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                let own;
                (own, *bytes) = bytes.split_first_chunk()?;
                Some(Self::from_be_bytes(*own) ^ Self::MIN)
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

/// Types that are spelt as another is.
macro_rules! converted {
    ($($name:literal: $own:ty => $other:ty, $to:expr, $from:expr;)*) => {$(
        impl Spelling for $own {
            fn describe() -> String {
                $name.into()
            }

            fn write(&self, into: &mut Vec<u8>) {
                <$other>::write(&$to(self), into);
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                <$other>::read(bytes).and_then($from)
            }
        }
    )*};
}

/// Between a float's bits and a number in the order of `total_cmp`, either way.
fn flip_negative(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

converted! {
    "u64": usize => u64, |it: &usize| *it as u64, |it| usize::try_from(it).ok();
    "bool": bool => u8, |it: &bool| u8::from(*it), |it| Some(it != 0);
    "time": Timestamp => i64, |it: &Timestamp| it.as_millis(), |it| Some(Timestamp::from_millis(it));
    "f64": f64 => i64, |it: &f64| flip_negative(it.to_bits() as i64), |it| Some(f64::from_bits(flip_negative(it) as u64));
    "text": String => Vec<u8>, |it: &String| it.as_bytes().to_vec(), |it| String::from_utf8(it).ok();
}

/// A zero is followed by 255, and two zeros end it.
impl Spelling for Vec<u8> {
    fn describe() -> String {
        "bytes".into()
    }

    fn write(&self, into: &mut Vec<u8>) {
        for &byte in self {
            into.push(byte);
            into.extend((byte == 0).then_some(u8::MAX));
        }
        into.extend_from_slice(&[0, 0]);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let mut own = Self::new();
        loop {
            let byte = u8::read(bytes)?;
            if byte == 0 && u8::read(bytes)? == 0 {
                return Some(own);
            }
            own.push(byte);
        }
    }
}

impl<K: Spelling> Spelling for Reverse<K> {
    fn describe() -> String {
        format!("reversed {}", K::describe())
    }

    fn write(&self, into: &mut Vec<u8>) {
        into.extend(self.0.spelt().iter().map(|byte| !byte));
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let inverted: Vec<_> = bytes.iter().map(|byte| !byte).collect();
        let mut rest = &inverted[..];
        let key = K::read(&mut rest)?;
        *bytes = &bytes[bytes.len() - rest.len()..];
        Some(Self(key))
    }
}

macro_rules! tuples {
    ($(($($part:ident $place:tt),*)),*) => {$(
        impl<$($part: Spelling),*> Spelling for ($($part,)*) {
            fn describe() -> String {
                format!("({})", [$($part::describe()),*].join(" and "))
            }

            fn write(&self, into: &mut Vec<u8>) {
                $(self.$place.write(into);)*
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                Some(($($part::read(bytes)?,)*))
            }
        }
    )*};
}

tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    type Mixed = (Vec<u8>, Reverse<(Vec<u8>, i8)>, bool, Reverse<String>);

    fn mixed() -> impl Strategy<Value = Mixed> {
        let bytes = || vec(prop_oneof![Just(0), Just(1), Just(255)], 0..3);
        (bytes(), bytes(), -1..2i8, any::<bool>(), "[\0aé]{0,2}").prop_map(
            |(first, second, number, truth, text)| {
                (first, Reverse((second, number)), truth, Reverse(text))
            },
        )
    }

    proptest! {
        #[test]
        fn bytes_sort_as_values_do(mut keys in vec(mixed(), 0..50), floats: (f64, f64), junk: Vec<u8>) {
            keys.sort();
            prop_assert!(keys.iter().map(Spelling::spelt).is_sorted());
            for key in keys {
                prop_assert_eq!(Mixed::read(&mut &key.spelt()[..]), Some(key));
            }
            prop_assert_eq!(floats.0.spelt().cmp(&floats.1.spelt()), floats.0.total_cmp(&floats.1));
            prop_assert_eq!(<(f64, f64)>::read(&mut &floats.spelt()[..]), Some(floats));
            _ = Mixed::read(&mut &junk[..]);
        }
    }
}
