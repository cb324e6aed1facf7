use proptest::prelude::*;

use super::*;
use crate::SchemaError;

const DECIMAL: &str = r#"{"type":"bytes","logicalType":"decimal","precision":30,"scale":2}"#;

fn avro(text: &str) -> Avro {
    Avro::new(text, &Vec::new()).unwrap()
}

fn record(name: &str, fields: &str) -> String {
    format!(r#"{{"type":"record","name":"{name}","namespace":"shop","fields":[{fields}]}}"#)
}

/// Writes `json` with one schema, and reads it with another.
fn carried(json: &str, writer: &str, reader: &str) -> Result<String> {
    let (writer, mut body) = (avro(writer), Vec::new());
    writer.write_json(json.as_bytes(), &mut body)?;
    Ok(String::from_utf8(writer.to_json(&body, &avro(reader))?).unwrap())
}

#[test]
fn plain_json_comes_back_exactly() {
    let node = record("Node", r#"{"name":"next","type":["null","Node"]}"#);
    let either = format!(
        "[{},{}]",
        record("A", r#"{"name":"a","type":"int"}"#),
        record("B", r#"{"name":"b","type":"int"}"#)
    );
    for (schema, json) in [
        (r#"["null","int","double","long"]"#, "9007199254740993"),
        (r#"["float","double"]"#, "0.1234567890123"),
        (r#"["double","string"]"#, r#""NaN""#),
        (r#""float""#, r#""-Infinity""#),
        (r#"["long","string"]"#, r#""7""#),
        (r#"{"type":"map","values":{"type":"array","items":"bytes"}}"#, r#"{"a":["/wA="],"b":[]}"#),
        (DECIMAL, "-1234567890123456789012345.60"),
        (r#"{"type":"string","logicalType":"uuid"}"#, r#""67e55044-10b1-426f-9247-bb680e5fe0c8""#),
        (&node, r#"{"next":{"next":null}}"#),
        (&either, r#"{"b":1}"#),
    ] {
        assert_eq!(carried(json, schema, schema).unwrap(), json);
    }
}

#[test]
fn text_is_taken_for_what_it_spells_and_nothing_is_dropped() {
    let row = record(
        "Row",
        r#"{"name":"n","type":"long"},{"name":"at","type":{"type":"long","logicalType":"timestamp-micros"}},
           {"name":"x","type":["null","double"]},{"name":"ok","type":"boolean","default":true}"#,
    );
    let read = carried(r#"{"n":"7","at":"1970-01-01T00:00:01Z","x":""}"#, &row, &row);
    assert_eq!(read.unwrap(), r#"{"n":7,"at":1000000,"x":null,"ok":true}"#);
    for (schema, json, words) in [
        (&*row, r#"{"n":1,"at":1,"y":1}"#, r#"no field "y""#),
        (&row, r#"{"at":1}"#, r#"field "n": it is missing"#),
        (&row, r#"{"n":1.5,"at":1}"#, "1.5 does not fit"),
        (&row, r#"{"n":1,"at":"1970-01-01T00:00:01.000001Z"}"#, "does not fit"),
        (r#""int""#, "2147483648", "does not fit"),
        (r#""float""#, "1e39", "does not fit"),
        (DECIMAL, "0.001", "2 of them after the point"),
        (DECIMAL, "1e999999999", "does not fit"),
        (r#"{"type":"enum","name":"E","symbols":["A"],"default":"A"}"#, r#""B""#, "does not fit"),
    ] {
        let error = carried(json, schema, schema).unwrap_err().to_string();
        assert!(error.contains(words), "{json}: {error}");
    }
}

#[test]
fn a_writers_schema_is_resolved_to_the_readers() {
    let same = r#"{"name":"n","type":"int"}"#;
    let old = record(
        "Order",
        r#"{"name":"qty","type":"int"},{"name":"gone","type":"string"},
        {"name":"state","type":{"type":"enum","name":"State","symbols":["NEW","ODD"]}}"#,
    );
    let new = record(
        "Order",
        r#"{"name":"state","type":{"type":"enum","name":"State","symbols":["OTHER","NEW"],"default":"OTHER"}},
        {"name":"quantity","aliases":["qty"],"type":["null","long"],"default":null},{"name":"tag","type":"bytes","default":"\u00ff"}"#,
    );
    let read = carried(r#"{"qty":2,"gone":"x","state":"ODD"}"#, &old, &new);
    assert_eq!(read.unwrap(), r#"{"state":"OTHER","quantity":2,"tag":"/w=="}"#);

    let told_apart =
        record("B", &format!(r#"{same},{{"name":"is_b","type":"boolean","default":true}}"#));
    let read =
        carried(r#"{"n":1}"#, &record("B", same), &format!("[{},{told_apart}]", record("A", same)));
    assert_eq!(read.unwrap(), r#"{"n":1,"is_b":true}"#);

    let time = |unit| format!(r#"{{"type":"long","logicalType":"timestamp-{unit}"}}"#);
    assert_eq!(carried("5", &time("millis"), r#""long""#).unwrap(), "5");
    for (json, writer, reader) in [
        ("5", &*time("millis"), &*time("micros")),
        ("5", r#""long""#, r#""int""#),
        ("5", DECIMAL, &DECIMAL.replace(":2", ":3")),
        ("null", r#"["null","int"]"#, r#""int""#),
        (r#"{"n":1}"#, &record("A", same), &record("B", same)),
        ("{}", &record("A", ""), &record("A", same)),
    ] {
        let error = carried(json, writer, reader).unwrap_err();
        assert_eq!(error.cause_as(), Some(&SchemaError::Incompatible), "{writer}: {error}");
    }
}

#[test]
fn rounding_one_field_changes_no_other() {
    let row = record(
        "Row",
        r#"{"name":"a","type":"float"},{"name":"b","type":["double","long"]},{"name":"c","type":["long","string"]},
           {"name":"d","type":["float","double"]},{"name":"e","type":{"type":"int","logicalType":"date"}}"#,
    );
    let json = r#"{"a":0.123456789,"b":9007199254740993,"c":"007","d":0.12345678901234567891,"e":"1970-01-03"}"#;
    let expected =
        r#"{"a":0.12345679,"b":9007199254740993,"c":"007","d":0.12345678901234568,"e":2}"#;
    assert_eq!(carried(json, &row, &row).unwrap(), expected);
    assert!(carried(&json.replace("1970-01-03", "19700103"), &row, &row).is_err());
}

#[test]
fn a_list_that_can_be_written_can_be_read() {
    let (node, mut json) =
        (avro(&record("Node", r#"{"name":"n","type":["null","Node"]}"#)), "null".to_owned());
    for length in 1.. {
        json = format!(r#"{{"n":{json}}}"#);
        let mut body = Vec::new();
        if node.write_json(json.as_bytes(), &mut body).is_err() {
            return assert!(length > 40);
        }
        assert_eq!(node.to_json(&body, &node).unwrap(), json.as_bytes());
    }
}

#[test]
fn a_list_without_end_is_refused() {
    #[derive(Debug, serde::Deserialize)]
    struct Node {
        #[serde(rename = "n")]
        _next: Option<Box<Node>>,
    }
    let next = r#"{"name":"n","type":["null","Node"]}"#;
    let reader = avro(&record("Node", next));
    let writer = avro(&record("Node", &format!(r#"{next},{{"name":"more","type":"null"}}"#)));
    let list = |length| [vec![2; length], vec![0]].concat();
    for writer in [&reader, &writer] {
        writer.read::<Node>(&list(40), &reader).unwrap();
        writer.read::<Node>(&list(1_000_000), &reader).unwrap_err();
        writer.to_json(&list(1_000_000), &reader).unwrap_err();
    }
}

#[test]
fn a_variant_never_goes_into_a_branch_of_another_name() {
    #[derive(Serialize)]
    struct Id {
        id: i64,
    }
    #[derive(Serialize)]
    enum Change {
        Created(Id),
        Deleted(Id),
    }
    let list_of = |names: [&str; 2]| {
        let [first, second] = names.map(|name| record(name, r#"{"name":"id","type":"long"}"#));
        avro(&format!(r#"{{"type":"array","items":[{first},{second}]}}"#))
    };
    let (changes, mut body) =
        (vec![Change::Deleted(Id { id: 1 }), Change::Created(Id { id: 2 })], Vec::new());
    list_of(["Created", "Deleted"]).write(&changes, &mut body).unwrap();
    assert!(body.ends_with(&[2, 2, 0, 4, 0]), "{body:?}");
    let error = list_of(["Deleted", "Created"]).write(&changes, &mut body).unwrap_err();
    assert!(error.to_string().contains("the variant Deleted"), "{error}");
}

proptest! {
    #[test]
    fn numbers_are_exact_and_noise_is_refused_or_read_whole(long: i64, double: f64, noise: Vec<u8>) {
        let schema = record("R", r#"{"name":"a","type":["null","long"]},{"name":"b","type":"double"},{"name":"c","type":["null","R"]}"#);
        let json = format!(r#"{{"a":{long},"b":{},"c":null}}"#, serde_json::json!(double));
        prop_assert_eq!(carried(&json, &schema, &schema).unwrap(), json);
        let schema = avro(&schema);
        let read = schema.to_json(&noise, &schema);
        prop_assert!(read.iter().all(|json| serde_json::from_slice::<serde_json::Value>(json).is_ok()));
    }
}
