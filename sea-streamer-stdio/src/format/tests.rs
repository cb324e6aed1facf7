use proptest::{collection::vec, option, prelude::*};
use sea_streamer_types::Header;

use super::*;

fn read(format: Format, line: &str) -> Result<Line, String> {
    Decoder::new(format).read(Bytes::copy_from_slice(line.as_bytes()))
}

fn log(line: &str) -> Line {
    read(Format::Log, line).unwrap()
}

#[test]
fn a_plain_message_is_the_familiar_line() {
    let time = "2022-01-01T00:00:00.123".parse().unwrap();
    let message = Message::new(ShardId::new("orders", 0), 7.into(), time, Record::new("hello"));
    let mut lines = Vec::new();
    Format::Log.write_lines(std::slice::from_ref(&message), &mut lines);
    Format::Json.write_lines(&[message], &mut lines);
    assert_eq!(
        String::from_utf8(lines).unwrap(),
        "[2022-01-01T00:00:00.123 | orders | 7 | 0] hello\n\
         {\"stream\":\"orders\",\"shard\":0,\"sequence\":\"7\",\"timestamp\":\"2022-01-01T00:00:00.123Z\",\
         \"key\":null,\"headers\":[],\"payload\":\"hello\"}\n"
    );
}

#[test]
fn header_fields_may_be_left_out() {
    let time: Timestamp = "2022-01-01".parse().unwrap();
    let hi = || Record::new("hi");
    for (line, record, sequence) in [
        ("[a] hi", hi().with_stream("a"), None),
        ("[a|5] hi", hi().with_stream("a"), Some(5)),
        ("[2024-orders | 5 | 2] hi", hi().with_stream("2024-orders").with_shard(2), Some(5)),
        ("[a | key=k] hi", hi().with_stream("a").with_key("k"), None),
        ("[2022-01-01T00:00:00] hi", hi().with_timestamp(time), None),
        ("[2022-01-01T00:00:00Z | 1] hi", hi().with_timestamp(time).with_stream("1"), None),
        ("[a]   hi ", Record::new("  hi ").with_stream("a"), None),
        ("[a | 5]", Record::new("").with_stream("a"), Some(5)),
    ] {
        assert_eq!(log(line), Line { record, sequence: sequence.map(Sequence::new) }, "{line}");
    }
}

#[test]
fn a_bracket_that_is_no_header_is_payload() {
    for line in [
        "[Sun Dec 04 04:47:44 2005] [notice] ok",
        "[1,2,3]",
        "[1]",
        "[1] first",
        "[1e5] x",
        "[15ms] GET /",
        "[true]",
        "[\"a\"] x",
        "[{}] x",
        "[] x",
        "[a]x",
        "[a | b] x",
        "[a | 1 | 2 | 3] x",
        "[2022-01-01 09:30:00] started",
        "[2022-13-01T09:30:00Z] started",
        "[12:30:45] started",
        "[unclosed",
    ] {
        assert_eq!(log(line), Line::bare(Bytes::from(line)), "{line}");
    }
}

#[test]
fn json_needs_only_a_payload() {
    let record = |line| read(Format::Json, line).unwrap().record;
    assert_eq!(record(r#"{"payload":"hi"}"#), Record::new("hi"));
    assert_eq!(record(r#"{"payload":null,"key":7}"#), Record::tombstone().with_key("7"));
    assert_eq!(record(r#"{"payload":{"a": 1.10}}"#), Record::new(r#"{"a": 1.10}"#));
    assert_eq!(record(r#"{"payload":["aGk="]}"#), Record::new(r#"["aGk="]"#));
}

#[test]
fn bad_lines_name_the_cause() {
    for (format, line, cause) in [
        (Format::Json, "{oops", "not a JSON object"),
        (Format::Json, r#"{"value":1}"#, "payload"),
        (Format::Json, r#"{"payload":{"base64":"!"}}"#, "base64"),
        (Format::Json, r#"{"payload":"","timestamp":"noon"}"#, "RFC 3339"),
        (Format::Json, r#"{"payload":"","headers":{"a":"b"}}"#, "pairs"),
        (Format::Log, "[a | payload=base64] !", "base64"),
        (Format::Log, "[a | payload=null] x", "payload=null"),
    ] {
        let problem = read(format, line).unwrap_err();
        assert!(problem.contains(cause), "{line}: {problem}");
    }
}

fn any_bytes() -> impl Strategy<Value = Option<Vec<u8>>> {
    let awkward = "[ a|=%\\[\\]\r\n\t\"é]{0,8}".prop_map(String::into_bytes);
    option::of(prop_oneof![vec(any::<u8>(), 0..12), awkward])
}

proptest! {
    #[test]
    fn every_message_survives_a_round_trip(
        stream in "[^\\p{Cc}]{1,8}|[0-9]{1,3}",
        shard: u32,
        (major, minor) in (any::<u64>(), option::of(any::<u64>())),
        millis in prop_oneof![any::<i64>(), 0i64..4_000_000_000_000],
        key in any_bytes(),
        headers in vec(("(?s).{0,5}", any_bytes()), 0..3),
        payload in any_bytes(),
    ) {
        let sequence = minor.map_or(Sequence::new(major), |minor| Sequence::pair(major, minor));
        let time = Timestamp::from_millis(millis);
        let mut record = payload.map_or_else(Record::tombstone, Record::new)
            .with_headers(headers.into_iter().map(|(n, v)| Header::new(n, v.map(Bytes::from))))
            .with_timestamp(time)
            .with_stream(&stream)
            .with_shard(shard);
        if let Some(key) = key {
            record = record.with_key(key);
        }
        for format in [Format::Log, Format::Json] {
            let mut line = Vec::new();
            Encoder::new(format).write(&ShardId::new(&stream, shard), sequence, time, &record, &mut line);
            prop_assert_eq!(line.pop(), Some(b'\n'));
            prop_assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
            let read = Decoder::new(format).read(line.into()).unwrap();
            prop_assert_eq!(&read.record, &record);
            prop_assert_eq!(read.sequence.unwrap().to_string(), sequence.to_string());
        }
    }

    #[test]
    fn a_line_reads_the_same_after_any_other(
        lines in prop::collection::vec(
            r"\[(2022-01-01T00:00:0[01] \| )?(a|b) ?\| ?([0-9]|1-2|9{19,20}|) \| (0|7|9{10})?( \| key=k)?\] ?x?",
            2..6,
        )
    ) {
        let mut decoder = Decoder::new(Format::Log);
        for line in lines {
            prop_assert_eq!(decoder.read(line.clone().into()), read(Format::Log, &line));
        }
    }

    #[test]
    fn no_line_loses_its_tail(line in "[\\[\\] |aT1:%-]{0,16}") {
        let read = log(&line);
        let payload = read.record.payload().unwrap();
        prop_assert!(line.as_bytes().ends_with(payload));
        let has_header = read.record.stream().is_some() || read.record.timestamp().is_some();
        prop_assert!(has_header || payload == line.as_bytes());
    }
}
