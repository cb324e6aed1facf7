//! How a value is spelt, in a row or on its way through a repartitioning.
//!
//! It is [`TAG`], the version of its type, and MessagePack as for a human reader. Serde reads a tagged or
//! flattened field in that way whatever it is told, so a compact `IpAddr` there could not be read back.
//! A second tag before the MessagePack says that it has [nils within `Some`](super::somes).
//! A value without any tag is compact, and of version 1.

use std::{
    any::type_name,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use sea_streamer_types::{BoxError, Error, ErrorKind, Result};
use serde::{Serialize, de::DeserializeOwned};
use serde_reflection::{Tracer, TracerConfig};

use super::somes::{Tree, Within};
use crate::attempt::panic_words;

/// The one byte that MessagePack never uses.
const TAG: u8 = 0xc1;

/// Stored values are not what the program takes them for, which is no fault of the record that meets one.
#[derive(Debug)]
pub(crate) struct Misread;

impl std::fmt::Display for Misread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a stored value has another type")
    }
}

impl std::error::Error for Misread {}

/// Makes a value of the next version from one of the last.
pub(crate) type Migration = Arc<dyn Fn(&[u8]) -> Result<Vec<u8>, BoxError> + Send + Sync>;

pub(crate) fn migration<Old: DeserializeOwned, New: Serialize>(
    version: u8,
    convert: impl Fn(Old) -> New + Send + Sync + 'static,
) -> Migration {
    Arc::new(move |old| {
        let (old, mut packed) = (read(old)?, Vec::new());
        let new = catch_unwind(AssertUnwindSafe(|| convert(old)));
        pack(&mut packed, version, &new.map_err(|panic| panic_words(&*panic))?)?;
        Ok(packed)
    })
}

pub(crate) fn pack(into: &mut Vec<u8>, version: u8, value: &impl Serialize) -> Result<()> {
    into.extend_from_slice(&[TAG, version]);
    let (start, has_extension) = (into.len(), Cell::new(false));
    let mut writer = rmp_serde::Serializer::new(&mut *into).with_struct_map().with_human_readable();
    Within::new(value, &has_extension).serialize(&mut writer).map_err(|cause| {
        Error::new(ErrorKind::InvalidData, "a value cannot be stored")
            .with_source(cause.to_string())
    })?;
    if has_extension.get() {
        into.insert(start, TAG);
    }
    Ok(())
}

/// The version, and the MessagePack.
pub(crate) fn split(packed: &[u8]) -> (u8, &[u8]) {
    match packed {
        [TAG, version, TAG, rest @ ..] | [TAG, version, rest @ ..] => (*version, rest),
        compact => (1, compact),
    }
}

fn read<T: DeserializeOwned>(packed: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    match packed {
        [TAG, _, TAG, rest @ ..] => T::deserialize(Tree(
            rmpv::decode::read_value(&mut &*rest)
                .map_err(<rmp_serde::decode::Error as serde::de::Error>::custom)?,
        )),
        [TAG, _, rest @ ..] => {
            T::deserialize(&mut rmp_serde::Deserializer::from_read_ref(rest).with_human_readable())
        }
        compact => rmp_serde::from_slice(compact),
    }
}

/// `migrations` begins with that to version 2.
#[inline]
pub(crate) fn unpack<T: DeserializeOwned>(
    packed: &[u8],
    migrations: &[Migration],
    owner: &str,
) -> Result<T> {
    let version = split(packed).0;
    let value = match migrations.get(usize::from(version).wrapping_sub(1)..) {
        Some([]) => read(packed).map_err(BoxError::from),
        Some(pending) => (pending.iter().try_fold(packed.to_vec(), |old, migrate| migrate(&old)))
            .and_then(|new| Ok(read(&new)?)),
        None => {
            Err(format!("they have version {version}, which a later deployment has written").into())
        }
    };
    value.map_err(|cause| {
        let message = format!(
            "{owner:?} holds values of another type; change the type back, or declare a migration with Topology::migrate"
        );
        Error::new(ErrorKind::InvalidData, message).with_source(cause.to_string()).with_typed_cause(Misread)
    })
}

/// Changes with the type's name, fields and variants, as far as its `Deserialize` gives them away.
pub(crate) fn fingerprint<T: DeserializeOwned>() -> u64 {
    let mut tracer = Tracer::new(TracerConfig::default().is_human_readable(true));
    // Tracing makes values up, and a type that checks its own may refuse them. What it has seen still counts.
    let traced =
        catch_unwind(AssertUnwindSafe(|| tracer.trace_simple_type::<T>().ok().map(|it| it.0)));
    let shape = format!("{} {:?} {:?}", type_name::<T>(), traced.ok(), tracer.registry_unchecked());
    xxhash_rust::xxh3::xxh3_64(shape.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_map, vec},
        prelude::*,
    };
    use serde::Deserialize;

    use super::*;

    #[test]
    fn a_value_of_any_earlier_version_is_migrated_and_a_later_one_refused() {
        let steps =
            [migration(2, |n: u8| u32::from(n) * 100), migration(3, |n: u32| n.to_string())];
        let packed = |version, number: u8| {
            let mut bytes = Vec::new();
            pack(&mut bytes, version, &number).map(|()| bytes).unwrap()
        };
        let read = |bytes: &[u8]| unpack::<String>(bytes, &steps, "s");
        assert_eq!(read(&rmp_serde::to_vec(&7).unwrap()).unwrap(), "700");
        assert_eq!([1, 2].map(|version| read(&packed(version, 7)).unwrap()), ["700", "7"]);
        for version in [0, 3, 4] {
            assert!(read(&packed(version, 7)).unwrap_err().cause_as::<Misread>().is_some());
        }
    }

    type Nested = Option<Option<Option<u8>>>;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Unit;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Newtype(Nested);

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Only { nested: Nested, address: std::net::IpAddr },
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Any {
        Unit,
        Newtype(Option<Newtype>),
        Scalars(Option<()>, Option<Unit>, (u128, i128, i64, u64, char, String, f32)),
        Map(std::collections::BTreeMap<Nested, Self>),
        Struct { tagged: Tagged, rest: Vec<Self> },
    }

    fn any_value() -> impl Strategy<Value = Any> {
        let scalars = any::<(Option<()>, bool, (u128, i128, i64, u64, char, String, f32))>();
        let leaf = prop_oneof![
            Just(Any::Unit),
            any::<Option<Nested>>().prop_map(|it| Any::Newtype(it.map(Newtype))),
            scalars.prop_map(|(unit, is_some, all)| Any::Scalars(
                unit,
                is_some.then_some(Unit),
                all
            )),
        ];
        leaf.prop_recursive(3, 12, 3, |inner| {
            let tagged = any::<(Nested, std::net::IpAddr)>()
                .prop_map(|(nested, address)| Tagged::Only { nested, address });
            prop_oneof![
                btree_map(any::<Nested>(), inner.clone(), 0..3).prop_map(Any::Map),
                (tagged, vec(inner, 0..3)).prop_map(|(tagged, rest)| Any::Struct { tagged, rest }),
            ]
        })
    }

    proptest! {
        #[test]
        fn any_value_comes_back(value in any_value()) {
            let mut packed = Vec::new();
            pack(&mut packed, 1, &value).unwrap();
            prop_assert_eq!(unpack::<Any>(&packed, &[], "s").unwrap(), value);
        }
    }

    #[test]
    fn a_fingerprint_follows_the_fields_of_a_type_that_keeps_its_name() {
        macro_rules! of {
            ($field:ident: $type:ty) => {{
                #[derive(Deserialize)]
                #[expect(dead_code, reason = "only its shape matters")]
                struct Row {
                    $field: Option<$type>,
                }
                fingerprint::<Row>()
            }};
        }
        let first = of!(a: u8);
        assert!(first == of!(a: u8) && first != of!(b: u8) && first != of!(a: String));
    }
}
