//! PostgreSQL's text for a value, as JSON that a table sink reads back exactly.

use std::borrow::Cow;

use sea_streamer_types::Result;
use tokio_postgres::types::Type;

use crate::{connection::Columns, database::Database};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scalar {
    Boolean,
    Number,
    Json,
    Timestamp,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Form {
    pub(super) scalar: Scalar,
    pub(super) is_array: bool,
}

const TEXT: Form = Form { scalar: Scalar::Text, is_array: false };

impl Form {
    /// A domain has the form of its base. An array of JSON or of arrays stays text, as JSON cannot tell its
    /// dimensions from its elements.
    pub(super) async fn of(database: &Database, mut oid: u32) -> Result<Self> {
        let mut is_array = false;
        loop {
            let scalar = match Type::from_oid(oid) {
                Some(Type::BOOL) => Scalar::Boolean,
                Some(
                    Type::INT2
                    | Type::INT4
                    | Type::INT8
                    | Type::FLOAT4
                    | Type::FLOAT8
                    | Type::NUMERIC,
                ) => Scalar::Number,
                Some(Type::JSON | Type::JSONB) if is_array => return Ok(TEXT),
                Some(Type::JSON | Type::JSONB) => Scalar::Json,
                Some(Type::TIMESTAMP | Type::TIMESTAMPTZ) => Scalar::Timestamp,
                Some(Type::TEXT | Type::VARCHAR) => Scalar::Text,
                _ => {
                    let sql = "SELECT typbasetype, CASE WHEN typoutput = 'array_out'::regproc THEN typelem ELSE 0 END, typdelim = ','
                               FROM pg_type WHERE oid = $1";
                    let rows = database.query(sql, &[&oid]).await?;
                    let Some(row) = rows.first() else { return Ok(TEXT) };
                    (oid, is_array) = match (row.at(0)?, row.at(1)?, row.at(2)?) {
                        (0, 0, _) => return Ok(Self { scalar: Scalar::Text, is_array }),
                        (0, element, true) if !is_array => (element, true),
                        (0, ..) => return Ok(TEXT),
                        (base, ..) => (base, is_array),
                    };
                    continue;
                }
            };
            return Ok(Self { scalar, is_array });
        }
    }

    pub(super) fn write(self, text: &str, json: &mut Vec<u8>) {
        match self.is_array {
            false => self.scalar.write(text, json),
            true if text.starts_with('{') => write_array(self.scalar, text, json),
            // It begins with bounds other than the usual.
            true => write_string(text, json),
        }
    }
}

pub(super) fn write_string(text: &str, json: &mut Vec<u8>) {
    // Writing to memory cannot fail.
    _ = serde_json::to_writer(json, text);
}

impl Scalar {
    fn write(self, text: &str, json: &mut Vec<u8>) {
        let ends_in_a_digit = text.ends_with(|c: char| c.is_ascii_digit());
        match self {
            Self::Boolean => json.extend(if text == "t" { "true" } else { "false" }.bytes()),
            Self::Json => json.extend_from_slice(text.as_bytes()),
            // NaN, the infinities and years before Christ stay as they are.
            Self::Number if ends_in_a_digit => json.extend_from_slice(text.as_bytes()),
            Self::Timestamp if ends_in_a_digit => {
                let (date, time) = text.split_once(' ').unwrap_or((text, ""));
                let minutes = if time.ends_with("+00") { ":00" } else { "" };
                ["\"", date, "T", time, minutes, "\""]
                    .iter()
                    .for_each(|part| json.extend_from_slice(part.as_bytes()));
            }
            _ => write_string(text, json),
        }
    }
}

/// Splits off the first element of an array or a row, and tells whether it was in quotes.
fn element<'a>(text: &'a str, ends: [char; 2]) -> (Cow<'a, str>, bool, &'a str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (plain, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        return (plain.into(), false, rest);
    };
    let (mut value, mut characters) = (String::new(), quoted.chars());
    while let Some(character) = characters.next() {
        match character {
            '"' if !characters.as_str().starts_with('"') => break,
            '"' | '\\' => value.extend(characters.next()),
            _ => value.push(character),
        }
    }
    (value.into(), true, characters.as_str())
}

fn write_array(scalar: Scalar, mut text: &str, json: &mut Vec<u8>) {
    while let Some(first) = text.bytes().next() {
        if let Some(place) = b"{},".iter().position(|&it| it == first) {
            json.push(b"[],"[place]);
            text = &text[1..];
            continue;
        }
        let (value, is_quoted, rest) = element(text, [',', '}']);
        match !is_quoted && value == "NULL" {
            true => json.extend(b"null"),
            false => scalar.write(&value, json),
        }
        text = rest;
    }
}

/// The values of a row's text, such as `(1,"a b",)`.
pub(super) fn fields(row: &str) -> Vec<Option<Cow<'_, str>>> {
    let (mut fields, mut text) = (Vec::new(), row);
    while let Some(rest) = text.strip_prefix(['(', ',']) {
        let (value, is_quoted, rest) = element(rest, [',', ')']);
        fields.push((is_quoted || !value.is_empty()).then_some(value));
        text = rest;
    }
    fields
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn json(scalar: Scalar, is_array: bool, text: &str) -> String {
        let mut json = Vec::new();
        Form { scalar, is_array }.write(text, &mut json);
        String::from_utf8(json).unwrap()
    }

    #[test]
    fn values_keep_every_digit() {
        assert_eq!(
            json(Scalar::Number, true, "{{1.10,NULL},{NaN,-1e+20}}"),
            r#"[[1.10,null],["NaN",-1e+20]]"#
        );
        assert_eq!(json(Scalar::Number, true, "[0:1]={1,2}"), r#""[0:1]={1,2}""#);
        assert_eq!(
            json(Scalar::Timestamp, false, "2026-01-31 09:30:00.123456+00"),
            r#""2026-01-31T09:30:00.123456+00:00""#
        );
        assert_eq!(
            json(Scalar::Timestamp, false, "0044-03-15 00:00:00 BC"),
            r#""0044-03-15 00:00:00 BC""#
        );
    }

    proptest! {
        #[test]
        fn any_text_survives_an_array_and_a_row(values in vec(option::of("[a\"\\\\,{}() é]{0,5}|NULL"), 1..5)) {
            let listed = |null: &str, quote: &str| {
                let quoted = |text: &String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', quote));
                Vec::from_iter(values.iter().map(|it| it.as_ref().map_or(null.to_owned(), quoted))).join(",")
            };
            let array = json(Scalar::Text, true, &format!("{{{}}}", listed("NULL", "\\\"")));
            prop_assert_eq!(&serde_json::from_str::<Vec<Option<String>>>(&array).unwrap(), &values);
            let row = format!("({})", listed("", "\"\""));
            prop_assert_eq!(&Vec::from_iter(fields(&row).into_iter().map(|it| it.map(Cow::into_owned))), &values);
        }
    }
}
