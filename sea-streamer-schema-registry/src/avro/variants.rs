//! The library writes an enum's variant as the union's branch with the same number, whatever their names. So a
//! value that was written that way is checked against its names.

use apache_avro::{Schema, types::Value};
use serde_json::Value as Json;

use super::Avro;

/// The variant that went into another branch than the one of its name, if there is any. `json` is the same
/// value as serde spells it, where a variant is its name, or an object with that as its only member.
pub(super) fn misplaced<'a>(
    avro: &Avro,
    schema: &Schema,
    value: &Value,
    json: &'a Json,
) -> Option<&'a str> {
    match (avro.defined(schema), value) {
        (Schema::Record(record), Value::Record(values)) => {
            let mut fields = record.fields.iter().zip(values);
            fields.find_map(|(field, (_, value))| {
                misplaced(avro, &field.schema, value, json.get(&field.name)?)
            })
        }
        (Schema::Array(array), Value::Array(items)) => items
            .iter()
            .zip(json.as_array()?)
            .find_map(|(item, json)| misplaced(avro, &array.items, item, json)),
        (Schema::Map(map), Value::Map(entries)) => entries
            .iter()
            .find_map(|(key, value)| misplaced(avro, &map.types, value, json.get(key)?)),
        (Schema::Union(union), Value::Union(number, value)) => {
            let chosen = avro.defined(union.variants().get(*number as usize)?);
            let (name, inner) = match (json, &**value) {
                (Json::String(name), Value::Null) => (name, json),
                (Json::Object(members), value) if members.len() == 1 => {
                    let (name, inner) = members.iter().next()?;
                    let is_a_member = match value {
                        Value::Record(fields) => fields.iter().any(|(field, _)| field == name),
                        Value::Map(entries) => entries.contains_key(name),
                        _ => false,
                    };
                    if is_a_member {
                        return misplaced(avro, chosen, value, json);
                    }
                    (name, inner)
                }
                _ => return misplaced(avro, chosen, value, json),
            };
            let has_the_name = |branch: &Schema| branch.name().is_some_and(|it| it.name() == name);
            let is_misplaced = !has_the_name(chosen) && union.variants().iter().any(has_the_name);
            if is_misplaced { Some(name) } else { misplaced(avro, chosen, value, inner) }
        }
        _ => None,
    }
}
