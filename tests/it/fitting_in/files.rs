//! The command, beside kcat and spreadsheets.

use sea_streamer::*;

use super::kcat;
use crate::support::*;

on_each_server!(last_and_until_count_messages_and_not_sequences);

fn last_and_until_count_messages_and_not_sequences(server: &str) {
    with(server, async |fixture| {
        let stream = fixture.new_stream(3).await;
        let url = format!("{server}/{stream}");
        sea(&["produce", &url, "--shard", "1"]).output_for("lone\n").text();
        // More than a search reads in one go. On Kafka, each transaction then leaves a gap.
        let receipts = fixture
            .send(&stream, (0..15_000).map(|n| Record::new(n.to_string()).with_shard(0)))
            .await;
        let mut task = fixture.open_task(&stream, "task", TaskOptions::new()).await.unwrap();
        for word in ["a", "b", "c"] {
            let mut transaction = task.begin();
            transaction.send(&*stream, Record::new(word).with_shard(0)).unwrap();
            transaction.commit().await.unwrap();
        }
        let consume = |flags: &[&str]| {
            let printed = sea(&["consume", &url]).args(flags).output_for("").text();
            let mut lines = Vec::from_iter(printed.lines());
            lines.sort_by_key(|line| *line == "lone");
            lines.join(" ")
        };
        assert_eq!(consume(&["--last", "5", "-e"]), "14998 14999 a b c lone");
        assert_eq!(consume(&["--last", "0", "-e"]), "");
        assert_eq!(consume(&["--last", "1", "--count", "2"]), "c lone");
        assert_eq!(consume(&["--last", "99999", "-e"]).split(' ').count(), 15_004);
        let [from, until] = [2, 5].map(|place| receipts[place].sequence().unwrap().to_string());
        let first = format!("{url}?assign=0");
        for (flags, expected) in [(["--from", &from], "2\n3\n4\n"), (["--last", "2"], "3\n4\n")] {
            assert_eq!(
                sea(&["consume", &first, "--until", &until]).args(flags).output_for("").text(),
                expected
            );
        }
    });
}

#[test]
fn kcats_lines_are_read_and_written() {
    let server = kafka_url();
    with(&server, async |kafka| {
        let (topic, copy) = (kafka.new_stream(1).await, kafka.new_stream(1).await);
        let odd = Record::new(b"\xff\"\\\n\x01\xc3\xa9").with_key(b"\xfe").with_header("a", "1");
        let odd = odd
            .with_headers([Header::new("null", None)])
            .with_timestamp(Timestamp::from_millis(77));
        kafka.send(&topic, [odd, Record::tombstone().with_key(""), Record::new("")]).await;
        let theirs = kcat(&["-C", "-e", "-J", "-t", &topic]).output_for("").bytes();
        let ours = sea(&["consume", &format!("{server}/{topic}"), "-e", "-f", "kcat"])
            .output_for("")
            .bytes();
        let shown = |lines: &[u8]| lines.escape_ascii().to_string();
        assert_eq!(shown(&ours), shown(&theirs).replace(r#"broker\":1"#, r#"broker\":-1"#));

        sea(&["produce", &format!("{server}/{copy}"), "-f", "kcat"]).output_for(theirs).text();
        let records = async |topic| {
            Vec::from_iter(
                kafka.read_to_end(topic, ConsumerOptions::new()).await.iter().map(Record::from),
            )
        };
        assert_eq!(records(&copy).await, records(&topic).await);
    });
    sea(&["produce", "stdio:///a", "-f", "kcat"])
        .output_for(r#"{"key":"k"}"#)
        .failed_with("missing field `payload`");
}

#[test]
fn keys_come_from_nested_fields_and_from_columns() {
    let produce = |flags: &[&str], input: &str| {
        sea(&["produce", "stdio:///a?format=kcat"]).args(flags).output_for(input)
    };
    let keys = |finished: Finished| {
        let lines = finished.text();
        String::from_iter(lines.lines().map(|line| {
            serde_json::from_str::<serde_json::Value>(line).unwrap()["key"].to_string()
        }))
    };
    let changes = "{\"after\":{\"id\":7}}\n{\"after\":null}\n";
    assert_eq!(
        keys(produce(&["--key-field", "/after/id", "--allow-null-key"], changes)),
        r#""7"null"#
    );
    produce(&["--key-field", "after.id"], changes)
        .failed_with("input line 2: the key field \"after.id\" is null; --allow-null-key");

    let sheet = "\u{feff}id;note\r\n007;\"a\r\nb\"\r\n8;c";
    assert_eq!(
        keys(produce(&["-f", "csv", "--delimiter", ";", "--key-field", "id"], sheet)),
        r#""007""8""#
    );
    assert!(produce(&["-f", "csv"], sheet).failed_with("--delimiter ';'").stdout.is_empty());
    produce(&["-f", "csv", "--key-field", "x"], "a\n\n1\n").failed_with("input line 3");
    let cut_short = produce(&["-f", "csv"], &format!("a,b\n{}3\n4,5\n", "1,2\n".repeat(30)))
        .failed_with("line 32 of the CSV");
    assert_eq!(cut_short.stdout.iter().filter(|byte| **byte == b'\n').count(), 30);
    sea(&["consume", "stdio:///a", "-f", "csv"]).output_for("").failed_with("for produce alone");
}
