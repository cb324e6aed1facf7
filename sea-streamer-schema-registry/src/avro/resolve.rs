//! Avro's schema resolution. The library's own passes over aliases, and picks a union's branch by a value's
//! shape, so it would give a default or the wrong record in silence.

use apache_avro::{
    Schema,
    schema::{InnerDecimalSchema, SchemaKind, UuidSchema},
    types::Value,
};
use sea_streamer_types::Result;

use super::{Avro, from_json};
use crate::SchemaError;

pub(super) fn resolve(value: Value, writer: &Avro, reader: &Avro) -> Result<Value> {
    let resolved =
        Resolver { writer, reader }.value(value, writer.tools().root, reader.tools().root);
    resolved.map_err(|problem| SchemaError::Incompatible.because(problem))
}

struct Resolver<'a> {
    writer: &'a Avro,
    reader: &'a Avro,
}

/// The type that a logical type is written as.
fn underlying(schema: &Schema) -> SchemaKind {
    use Schema::*;
    match schema {
        Date | TimeMillis => SchemaKind::Int,
        TimeMicros | TimestampMillis | TimestampMicros | TimestampNanos | LocalTimestampMillis
        | LocalTimestampMicros | LocalTimestampNanos => SchemaKind::Long,
        Decimal(it) if matches!(it.inner, InnerDecimalSchema::Bytes) => SchemaKind::Bytes,
        BigDecimal | Uuid(UuidSchema::Bytes) => SchemaKind::Bytes,
        Uuid(UuidSchema::String) => SchemaKind::String,
        Decimal(_) | Uuid(_) | Duration(_) => SchemaKind::Fixed,
        other => other.into(),
    }
}

fn without_logical_type(value: Value, kind: SchemaKind) -> Result<Value, apache_avro::Error> {
    use Value::*;
    Ok(match value {
        Date(number) | TimeMillis(number) => Int(number),
        TimeMicros(number)
        | TimestampMillis(number)
        | TimestampMicros(number)
        | TimestampNanos(number)
        | LocalTimestampMillis(number)
        | LocalTimestampMicros(number)
        | LocalTimestampNanos(number) => Long(number),
        Uuid(id) if kind == SchemaKind::String => String(id.to_string()),
        Uuid(id) => Bytes(id.as_bytes().into()),
        Decimal(number) => Bytes((&number).try_into()?),
        Duration(duration) => Bytes(<[u8; 12]>::from(duration).into()),
        other => other,
    })
}

/// Whether the types are the same, or with `may_promote` whether the reader's can hold the writer's.
fn matches(written: &Schema, wanted: &Schema, may_promote: bool) -> bool {
    use SchemaKind::{Bytes, Double, Float, Int, Long, String};
    let (from, to) = (underlying(written), underlying(wanted));
    let is_named_alike = written.name().zip(wanted.name()).is_none_or(|(old, new)| {
        let mut aliases = wanted.aliases().into_iter().flatten();
        old == new
            || may_promote
                && (old.name() == new.name() || aliases.any(|it| it.name() == old.name()))
    });
    // Milliseconds are not microseconds, and a decimal's digits mean nothing at another scale.
    let means_the_same = match (written, wanted) {
        (Schema::Decimal(old), Schema::Decimal(new)) => old.scale == new.scale,
        _ => {
            from == written.into()
                || to == wanted.into()
                || SchemaKind::from(written) == wanted.into()
        }
    };
    let is_promotion = matches!(
        (from, to),
        (Int, Long | Float | Double)
            | (Long, Float | Double)
            | (Float, Double)
            | (String, Bytes)
            | (Bytes, String)
    );
    is_named_alike && means_the_same && (from == to || may_promote && is_promotion)
}

fn describe(schema: &Schema) -> String {
    match schema {
        Schema::Decimal(it) => format!("a decimal of scale {}", it.scale),
        _ => schema
            .name()
            .map_or_else(|| format!("{:?}", SchemaKind::from(schema)), |name| name.fullname(None)),
    }
}

impl Resolver<'_> {
    fn value(&self, value: Value, written: &Schema, wanted: &Schema) -> Result<Value, String> {
        let (written, wanted) = (self.writer.defined(written), self.reader.defined(wanted));
        let unfit =
            || format!("the writer's {} cannot be read as {}", describe(written), describe(wanted));
        match (value, written, wanted) {
            (Value::Union(branch, value), Schema::Union(union), _) => {
                self.value(*value, union.variants().get(branch as usize).ok_or_else(unfit)?, wanted)
            }
            (value, _, Schema::Union(union)) => {
                let find = |may_promote| {
                    let mut branches = (0..).zip(union.variants());
                    branches.find(|(_, it)| matches(written, self.reader.defined(it), may_promote))
                };
                let (number, branch) = find(false).or_else(|| find(true)).ok_or_else(unfit)?;
                Ok(Value::Union(number, self.value(value, written, branch)?.into()))
            }
            _ if !matches(written, wanted, true) => Err(unfit()),
            (Value::Record(mut values), Schema::Record(old), Schema::Record(new)) => {
                let fields = new.fields.iter().map(|field| {
                    let mut names = [&field.name].into_iter().chain(&field.aliases);
                    let place =
                        names.find_map(|name| old.fields.iter().position(|it| it.name == *name));
                    let value = match place
                        .and_then(|place| Some((values.get_mut(place)?, &old.fields[place])))
                    {
                        Some(((_, value), old)) => self.value(
                            std::mem::replace(value, Value::Null),
                            &old.schema,
                            &field.schema,
                        ),
                        None => from_json::default(self.reader, field)
                            .unwrap_or(Err("the writer lacks it, and it has no default".into())),
                    };
                    Ok((
                        field.name.clone(),
                        value.map_err(|problem| format!("field {:?}: {problem}", field.name))?,
                    ))
                });
                fields.collect::<Result<_, _>>().map(Value::Record)
            }
            (Value::Array(items), Schema::Array(old), Schema::Array(new)) => {
                let items = items.into_iter().map(|item| self.value(item, &old.items, &new.items));
                items.collect::<Result<_, _>>().map(Value::Array)
            }
            (Value::Map(entries), Schema::Map(old), Schema::Map(new)) => {
                let entries = entries
                    .into_iter()
                    .map(|(key, it)| Ok((key, self.value(it, &old.types, &new.types)?)));
                entries.collect::<Result<_, _>>().map(Value::Map)
            }
            (value, ..) if SchemaKind::from(written) != wanted.into() => {
                let plain = without_logical_type(value, underlying(written));
                plain.and_then(|value| value.resolve(wanted)).map_err(|cause| cause.to_string())
            }
            (value, _, Schema::Enum(_) | Schema::Fixed(_) | Schema::Decimal(_)) => {
                value.resolve(wanted).map_err(|cause| cause.to_string())
            }
            (value, ..) => Ok(value),
        }
    }
}
