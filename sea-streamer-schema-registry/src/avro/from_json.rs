//! Plain JSON as Avro values. A union takes the first branch that holds the value as it is.

use std::{cell::Cell, collections::BTreeMap, str::FromStr};

use apache_avro::{
    BigDecimal, Decimal, Schema,
    schema::{DecimalSchema, RecordField, RecordSchema, SchemaKind},
    types::Value,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer_types::{Result, Timestamp};
use serde_json::value::RawValue;

use super::{Avro, DEEPEST};
use crate::error::misfit;

/// Unions of records within each other could otherwise take exponential time.
const STEPS_PER_BYTE: usize = 100;
const LONGEST_DECIMAL: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Exact,
    /// Also rounds to a float, and takes text for a number, a truth or a time, as CSV has them.
    Lenient,
    /// For a field's default, which has its bytes as Latin-1.
    Default,
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    avro: &'a Avro,
    mode: Mode,
    steps_left: &'a Cell<usize>,
}

type Read = Result<Value, String>;

pub(super) fn document(avro: &Avro, json: &RawValue) -> Result<Value> {
    read(avro, Mode::Lenient, avro.tools().root, json).map_err(misfit)
}

pub(super) fn default(avro: &Avro, field: &RecordField) -> Option<Read> {
    let json = serde_json::value::to_raw_value(field.default.as_ref()?).ok()?;
    Some(read(avro, Mode::Default, &field.schema, &json))
}

fn read(avro: &Avro, mode: Mode, schema: &Schema, json: &RawValue) -> Read {
    let steps_left = &Cell::new(STEPS_PER_BYTE * (1000 + json.get().len()));
    Reader { avro, mode, steps_left }.value(schema, json, 0)
}

fn parse<'a, T: serde::Deserialize<'a>>(json: &'a RawValue) -> Option<T> {
    serde_json::from_str(json.get()).ok()
}

fn big_decimal(text: &str) -> Option<BigDecimal> {
    let number =
        BigDecimal::from_str(Some(text).filter(|text| text.len() <= LONGEST_DECIMAL)?).ok()?;
    (number.fractional_digit_count().unsigned_abs() <= LONGEST_DECIMAL as u64).then_some(number)
}

fn decimal(text: &str, schema: &DecimalSchema) -> Option<Value> {
    let number = big_decimal(text)?;
    let scaled = number.with_scale(schema.scale as i64);
    let digits = (scaled == number).then(|| scaled.into_bigint_and_exponent().0)?;
    Decimal::new(digits.to_signed_bytes_be()).ok().map(Value::Decimal)
}

impl Reader<'_> {
    fn value(&self, schema: &Schema, json: &RawValue, depth: usize) -> Read {
        // As a reader counts.
        let depth = depth + usize::from(matches!(schema, Schema::Ref { .. }));
        let steps = self.steps_left.get().checked_sub(1).filter(|_| depth < *DEEPEST);
        self.steps_left.set(steps.ok_or("it is nested too deeply")?);
        let schema = self.avro.defined(schema);
        let unfit = || format!("{:.40} does not fit {}", json.get(), name_of(schema));
        let inner = |schema, json| self.value(schema, json, depth + 1);
        match schema {
            Schema::Union(union) => {
                let mut problem = None;
                if self.mode == Mode::Lenient
                    && let Ok(value) =
                        (Self { mode: Mode::Exact, ..*self }).value(schema, json, depth)
                {
                    return Ok(value);
                }
                // A double rounds less.
                let is_last =
                    |branch: &Schema| self.mode == Mode::Lenient && matches!(branch, Schema::Float);
                let (last, first): (Vec<_>, Vec<_>) =
                    (0..).zip(union.variants()).partition(|(_, branch)| is_last(branch));
                for (number, branch) in first.into_iter().chain(last) {
                    match inner(branch, json) {
                        Ok(value) => return Ok(Value::Union(number, value.into())),
                        Err(_) if matches!(branch, Schema::Null) => {}
                        Err(words) => {
                            problem = Some(problem.map_or(words.clone(), |earlier| {
                                format!("{earlier:.200}; or {words}")
                            }))
                        }
                    }
                }
                let is_empty = self.mode == Mode::Lenient && json.get() == "\"\"";
                null_in(schema).filter(|_| is_empty).ok_or_else(|| problem.unwrap_or_else(unfit))
            }
            Schema::Record(record) => self.record(record, parse(json).ok_or_else(unfit)?, depth),
            Schema::Array(array) => {
                let items: Vec<&RawValue> = parse(json).ok_or_else(unfit)?;
                items
                    .into_iter()
                    .map(|item| inner(&array.items, item))
                    .collect::<Result<_, _>>()
                    .map(Value::Array)
            }
            Schema::Map(map) => {
                let entries: BTreeMap<String, &RawValue> = parse(json).ok_or_else(unfit)?;
                let entries =
                    entries.into_iter().map(|(key, value)| Ok((key, inner(&map.types, value)?)));
                entries.collect::<Result<_, _>>().map(Value::Map)
            }
            // The library checks sizes and digits, and gives the value its logical type.
            _ => self
                .leaf(schema, json)
                .and_then(|value| value.resolve(schema).ok())
                .ok_or_else(unfit),
        }
    }

    fn record(
        &self,
        record: &RecordSchema,
        mut members: BTreeMap<String, &RawValue>,
        depth: usize,
    ) -> Read {
        let mut fields = Vec::new();
        for field in &record.fields {
            let missing = || null_in(&field.schema).ok_or("it is missing".to_owned());
            let value = match members.remove(&field.name) {
                Some(json) => self.value(&field.schema, json, depth + 1),
                None if self.mode == Mode::Default => Err("a default lacks it".into()),
                None => default(self.avro, field).unwrap_or_else(missing),
            };
            fields.push((
                field.name.clone(),
                value.map_err(|problem| format!("field {:?}: {problem}", field.name))?,
            ));
        }
        match members.into_keys().next().filter(|_| self.mode != Mode::Default) {
            Some(unknown) => Err(format!("{} has no field {unknown:?}", record.name.name())),
            None => Ok(Value::Record(fields)),
        }
    }

    fn leaf(&self, schema: &Schema, json: &RawValue) -> Option<Value> {
        use Schema::*;
        let text =
            json.get().starts_with('"').then(|| parse::<std::string::String>(json)).flatten();
        let (text, is_exact) = (text.as_deref(), self.mode == Mode::Exact);
        let spelt = text.filter(|_| !is_exact).map_or(json.get(), str::trim);
        let number = match text {
            Some(special @ ("NaN" | "Infinity" | "-Infinity")) if !is_exact => {
                special.parse::<f64>().ok()
            }
            _ => spelt.parse::<f64>().ok().filter(|number| number.is_finite()),
        };
        let is_kept = |shortest: std::string::String| {
            !is_exact || big_decimal(&shortest) == big_decimal(spelt)
        };
        let time = |per_milli: i64| {
            // The time's type keeps no more than milliseconds.
            let fraction = spelt.split_once('.').map_or("", |(_, rest)| rest);
            let is_whole =
                fraction.bytes().take_while(u8::is_ascii_digit).skip(3).all(|digit| digit == b'0');
            let written = || {
                text.filter(|_| is_whole && !is_exact)?
                    .parse::<Timestamp>()
                    .ok()?
                    .as_millis()
                    .checked_mul(per_milli)
            };
            spelt.parse().ok().or_else(written).map(Value::Long)
        };
        match schema {
            Null => (json.get() == "null").then_some(Value::Null),
            Boolean => spelt.to_lowercase().parse().ok().map(Value::Boolean),
            // As text, 20240101 is no number of days.
            Date if text.is_some() => {
                let day = Some(spelt)
                    .filter(|it| !is_exact && it.len() == "2024-01-01".len())?
                    .parse::<Timestamp>()
                    .ok()?;
                day.as_millis().div_euclid(86_400_000).try_into().ok().map(Value::Int)
            }
            Int | Date | TimeMillis => spelt.parse().ok().map(Value::Int),
            TimestampMillis => time(1),
            TimestampMicros => time(1000),
            TimestampNanos => time(1_000_000),
            Long | TimeMicros | LocalTimestampMillis | LocalTimestampMicros
            | LocalTimestampNanos => spelt.parse().ok().map(Value::Long),
            Float => {
                let (wide, narrow) = (number?, spelt.parse::<f32>().ok()?);
                (narrow.is_finite() == wide.is_finite() && is_kept(narrow.to_string()))
                    .then_some(Value::Float(narrow))
            }
            Double => number.filter(|number| is_kept(number.to_string())).map(Value::Double),
            String => text.map(Value::from),
            Enum(it) => {
                text.filter(|text| it.symbols.iter().any(|symbol| symbol == text)).map(Value::from)
            }
            Uuid(_) => text?.parse().ok().map(Value::Uuid),
            Decimal(it) if self.mode != Mode::Default => decimal(spelt, it),
            BigDecimal if self.mode != Mode::Default => big_decimal(spelt).map(Value::BigDecimal),
            _ => {
                let bytes: Vec<u8> = match self.mode {
                    Mode::Default => {
                        text?.chars().map(|c| c.try_into().ok()).collect::<Option<_>>()?
                    }
                    _ => BASE64_STANDARD.decode(text?).ok()?,
                };
                Some(if matches!(schema, Duration(_)) {
                    Value::Fixed(bytes.len(), bytes)
                } else {
                    Value::Bytes(bytes)
                })
            }
        }
    }
}

fn null_in(schema: &Schema) -> Option<Value> {
    let Schema::Union(union) = schema else { return None };
    let place = union.variants().iter().position(|branch| matches!(branch, Schema::Null))?;
    Some(Value::Union(place as u32, Value::Null.into()))
}

fn name_of(schema: &Schema) -> String {
    match schema {
        Schema::Decimal(it) => {
            format!("a decimal of {} digits, {} of them after the point", it.precision, it.scale)
        }
        Schema::Bytes | Schema::Fixed(_) => "bytes of that size, in base64".into(),
        _ => schema.name().map_or_else(
            || format!("the type {:?}", SchemaKind::from(schema)),
            |name| name.fullname(None),
        ),
    }
}
