//! Avro values as plain JSON: unions without a wrapper, every number exact, and bytes in base64.

use apache_avro::{BigDecimal, Schema, types::Value};
use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer_types::Result;
use serde::Serialize;

use super::Avro;
use crate::error::misfit;

fn plain(value: impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(out, &value).map_err(misfit)
}

/// JSON has no number for the others.
fn float(value: impl Serialize + Copy + Into<f64>, out: &mut Vec<u8>) -> Result<()> {
    match value.into() {
        f64::INFINITY => plain("Infinity", out),
        f64::NEG_INFINITY => plain("-Infinity", out),
        number if number.is_nan() => plain("NaN", out),
        _ => plain(value, out),
    }
}

/// Members of an object, or without names those of an array.
fn list<'a>(
    avro: &Avro,
    [open, close]: [u8; 2],
    members: impl Iterator<Item = ((Option<String>, Value), &'a Schema)>,
    out: &mut Vec<u8>,
) -> Result<()> {
    out.push(open);
    for (place, ((name, value), schema)) in members.enumerate() {
        out.extend((place > 0).then_some(b','));
        if let Some(name) = name {
            plain(name, out)?;
            out.push(b':');
        }
        write(avro, schema, value, out)?;
    }
    out.push(close);
    Ok(())
}

pub(super) fn write(avro: &Avro, schema: &Schema, value: Value, out: &mut Vec<u8>) -> Result<()> {
    use Value::*;
    let named = |(name, value)| (Some(name), value);
    match (value, avro.defined(schema)) {
        (Null, _) => plain((), out),
        (Boolean(truth), _) => plain(truth, out),
        (Int(number) | Date(number) | TimeMillis(number), _) => plain(number, out),
        (
            Long(number)
            | TimeMicros(number)
            | TimestampMillis(number)
            | TimestampMicros(number)
            | TimestampNanos(number)
            | LocalTimestampMillis(number)
            | LocalTimestampMicros(number)
            | LocalTimestampNanos(number),
            _,
        ) => plain(number, out),
        (Float(number), _) => float(number, out),
        (Double(number), _) => float(number, out),
        (String(text) | Enum(_, text), _) => plain(text, out),
        (Uuid(id), _) => plain(id.to_string(), out),
        (Bytes(bytes) | Fixed(_, bytes), _) => plain(BASE64_STANDARD.encode(bytes), out),
        (Duration(duration), _) => plain(BASE64_STANDARD.encode(<[u8; 12]>::from(duration)), out),
        (Decimal(digits), Schema::Decimal(decimal)) => {
            out.extend(
                self::BigDecimal::new(digits.into(), decimal.scale as i64)
                    .to_plain_string()
                    .bytes(),
            );
            Ok(())
        }
        (Value::BigDecimal(number), _) => {
            out.extend(number.to_string().bytes());
            Ok(())
        }
        (Union(branch, value), Schema::Union(union)) => {
            write(avro, union.get_variant(branch as usize).map_err(misfit)?, *value, out)
        }
        (Array(items), Schema::Array(array)) => {
            list(avro, *b"[]", items.into_iter().map(|item| ((None, item), &*array.items)), out)
        }
        (Map(entries), Schema::Map(map)) => {
            let sorted = std::collections::BTreeMap::from_iter(entries);
            list(avro, *b"{}", sorted.into_iter().map(|entry| (named(entry), &*map.types)), out)
        }
        (Record(fields), Schema::Record(record)) => list(
            avro,
            *b"{}",
            fields.into_iter().map(named).zip(record.fields.iter().map(|it| &it.schema)),
            out,
        ),
        _ => Err(misfit("a value is not of its schema's type")),
    }
}
