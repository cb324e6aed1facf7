//! MessagePack spells `None`, `Some(None)` and `Some(())` alike, as nil. Here a nil within `Some` is an
//! extension that counts the `Some`s around it.

use std::cell::Cell;

use rmp_serde::{MSGPACK_EXT_STRUCT_NAME, decode::Error};
use rmpv::Value;
use serde::{
    Deserializer, Serialize, Serializer,
    de::{
        self, IntoDeserializer, Visitor,
        value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any, ser,
};

pub(crate) const EXTENSION: i8 = 127;

/// A value, or a serializer, within so many `Some`s.
pub(super) struct Within<'a, T> {
    inner: T,
    somes: u8,
    has_extension: &'a Cell<bool>,
}

impl<'a, T> Within<'a, T> {
    #[inline]
    pub(super) fn new(inner: T, has_extension: &'a Cell<bool>) -> Self {
        Self { inner, somes: 0, has_extension }
    }
}

impl<T: Serialize> Serialize for Within<'_, T> {
    #[inline]
    fn serialize<S: Serializer>(&self, inner: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(Within { inner, somes: self.somes, has_extension: self.has_extension })
    }
}

macro_rules! scalars {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method(self, $($name: $type),*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($name),*)
        }
    )*};
}

macro_rules! compounds {
    ($($kind:ident $method:ident($($name:ident: $type:ty),*))*) => {$(
        type $kind = Within<'a, S::$kind>;

        #[inline]
        fn $method(self, $($name: $type),*) -> Result<Self::$kind, S::Error> {
            Ok(Within::new(self.inner.$method($($name),*)?, self.has_extension))
        }
    )*};
}

type Name = &'static str;

impl<'a, S: Serializer> Serializer for Within<'a, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    scalars! {
        serialize_bool(it: bool) serialize_char(it: char) serialize_str(it: &str) serialize_bytes(it: &[u8])
        serialize_i8(it: i8) serialize_i16(it: i16) serialize_i32(it: i32) serialize_i64(it: i64)
        serialize_u8(it: u8) serialize_u16(it: u16) serialize_u32(it: u32) serialize_u64(it: u64)
        serialize_i128(it: i128) serialize_u128(it: u128) serialize_f32(it: f32) serialize_f64(it: f64)
        serialize_unit_struct(name: Name) serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    compounds! {
        SerializeSeq serialize_seq(len: Option<usize>)
        SerializeTuple serialize_tuple(len: usize)
        SerializeTupleStruct serialize_tuple_struct(name: Name, len: usize)
        SerializeTupleVariant serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize)
        SerializeMap serialize_map(len: Option<usize>)
        SerializeStruct serialize_struct(name: Name, len: usize)
        SerializeStructVariant serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize)
    }

    #[inline]
    fn serialize_none(self) -> Result<S::Ok, S::Error> {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit(self) -> Result<S::Ok, S::Error> {
        if self.somes == 0 {
            return self.inner.serialize_unit();
        }
        self.has_extension.set(true);
        self.inner.serialize_newtype_struct(MSGPACK_EXT_STRUCT_NAME, &(EXTENSION, Byte(self.somes)))
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        value.serialize(Self { somes: self.somes.saturating_add(1), ..self })
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let Self { inner, somes, has_extension } = self;
        inner.serialize_newtype_struct(name, &Within { inner: value, somes, has_extension })
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_variant(
            name,
            index,
            variant,
            &Within::new(value, self.has_extension),
        )
    }
}

macro_rules! parts {
    ($($kind:ident { $($method:ident($($key:ident)?))* })*) => {$(
        impl<S: ser::$kind> ser::$kind for Within<'_, S> {
            type Ok = S::Ok;
            type Error = S::Error;
            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), S::Error> {
                    self.inner.$method($($key,)? &Within::new(value, self.has_extension))
                }
            )*
            #[inline]
            fn end(self) -> Result<S::Ok, S::Error> {
                self.inner.end()
            }
        }
    )*};
}

parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(key) }
    SerializeStructVariant { serialize_field(key) }
}

struct Byte(u8);

impl Serialize for Byte {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&[self.0])
    }
}

/// Reads a value that has the extension.
pub(super) struct Tree(pub(super) Value);

impl IntoDeserializer<'_, Error> for Tree {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn entries<'de>(
    entries: Vec<(Value, Value)>,
) -> MapDeserializer<'de, impl Iterator<Item = (Tree, Tree)>, Error> {
    MapDeserializer::new(entries.into_iter().map(|(key, value)| (Tree(key), Tree(value))))
}

impl Tree {
    fn wide(self) -> Result<[u8; 16], Error> {
        self.0
            .as_slice()
            .and_then(|bytes| bytes.try_into().ok())
            .ok_or(de::Error::custom("expected 128 bits"))
    }
}

impl<'de> Deserializer<'de> for Tree {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor)
            }
            Value::Map(map) => entries(map).deserialize_any(visitor),
            Value::Ext(EXTENSION, somes) => visitor.visit_some(Self(match somes[..] {
                [somes @ (2..)] => Value::Ext(EXTENSION, vec![somes - 1]),
                _ => Value::Nil,
            })),
            Value::Ext(..) => Err(de::Error::custom("an unknown extension")),
            Value::Nil => visitor.visit_unit(),
            Value::Boolean(truth) => visitor.visit_bool(truth),
            Value::Integer(number) => match number.as_u64() {
                Some(number) => visitor.visit_u64(number),
                None => visitor.visit_i64(number.as_i64().unwrap_or_default()),
            },
            Value::F32(number) => visitor.visit_f32(number),
            Value::F64(number) => visitor.visit_f64(number),
            Value::String(text) => match text.as_str() {
                Some(text) => visitor.visit_str(text),
                None => visitor.visit_bytes(text.as_bytes()),
            },
            Value::Binary(bytes) => visitor.visit_byte_buf(bytes),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Nil => visitor.visit_none(),
            Value::Ext(EXTENSION, _) => self.deserialize_any(visitor),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: Name,
        variants: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let map = match self.0 {
            Value::Map(map) => map,
            unit => vec![(unit, Value::Nil)],
        };
        MapAccessDeserializer::new(entries(map)).deserialize_enum(name, variants, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i128(i128::from_be_bytes(self.wide()?))
    }

    fn deserialize_u128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u128(u128::from_be_bytes(self.wide()?))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit seq tuple tuple_struct map
        struct identifier ignored_any
    }
}
