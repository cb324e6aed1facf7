//! Redis entries for other programs.

use sea_streamer::{codec::Json, topology::*, *};

use super::python;
use crate::support::*;

/// The options that the manual gives for this reader.
fn documented_for(reader: &str) -> String {
    let page = std::fs::read_to_string(repository().join("docs/redis.md")).unwrap();
    let row = page.lines().find(|line| line.starts_with(&format!("| {reader} |"))).unwrap();
    row.split_once("/orders").unwrap().1.split('`').next().unwrap().to_owned()
}

/// Each entry's names and values.
fn fields(stream: &str) -> Vec<String> {
    let all = redis_cli(&redis_url(), &["--csv", "XRANGE", stream, "-", "+"]).replace('"', "");
    let is_id = |part: &str| part.contains('-') && part.parse::<Sequence>().is_ok();
    let parts: Vec<_> = all.trim().split(',').collect();
    parts.split(|part| is_id(part)).skip(1).map(|entry| entry.join(" ")).collect()
}

#[test]
fn headers_become_fields_in_small_and_large_batches() {
    for (count, options) in [(1, ""), (50, ""), (2, "&idempotent=false")] {
        let stream = unique_name("plain");
        let url = format!("{}/{stream}{}{options}", redis_url(), documented_for("Watermill"));
        let mut produce = sea(&[
            "produce",
            &url,
            "-K:",
            "-H",
            "_watermill_message_uuid=7",
            "-H",
            "a=1",
            "-H",
            "a=2",
        ]);
        produce.output_for("key:tea\n".repeat(count)).text();
        assert_eq!(
            fields(&stream),
            ["payload tea _watermill_message_uuid 7 a 1 a 2"].repeat(count)
        );
        for (line, words) in [
            ("payload=null", "tombstone"),
            ("header=h", "cannot be null"),
            ("header=payload=x", "hide the payload"),
        ] {
            sea(&["produce", &url, "-f", "log"])
                .output_for(format!("[a | 0 | 0 | {line}] \n"))
                .failed_with(words);
        }
    }
}

#[test]
fn faststream_reads_an_objects_members() {
    let (server, stream) = (redis_url(), unique_name("plain"));
    let url = format!("{server}/{stream}{}", documented_for("FastStream"));
    let produce = |line: &str| sea(&["produce", &url, "-H", "a=1"]).output_for(line);
    produce(r#"{"item":"tea","id":9007199254740993,"tags":[1],"raw":{"base64":"eA=="}}"#).text();
    assert_eq!(fields(&stream), ["item tea id 9007199254740993 tags [1] raw x"]);
    let read = python("faststream_peer.py", &[&server, &stream]).output_for("").json();
    assert!(read["item"] == "tea" && read.as_object().unwrap().len() == 4, "{read}");
    let wide = format!("{{{}}}", [r#""a":1"#; 3001].join(","));
    for (line, words) in
        [("[1]", "must be a JSON object"), ("{}", "is empty"), (&wide, "3,000 fields")]
    {
        produce(line).failed_with(words);
    }
}

#[test]
fn state_repartitionings_and_dead_letters_stay_whole_beside_a_plain_output() {
    let server = redis_url();
    with(&server, async |redis| {
        let (input, [output, letters]) =
            (redis.new_stream(2).await, [(); 2].map(|()| unique_name("plain")));
        redis
            .send(
                &input,
                [r#""a""#, r#""b""#, r#""a""#].map(|word| Record::new(word).with_shard(0)),
            )
            .await;
        let (topology, disk) = (Topology::new(), tempfile::tempdir().unwrap());
        let words =
            topology.stream(Source::<String>::new(format!("{server}/{input}?until=end"), Json));
        let results = words.key_by(String::clone).count("counts").to_stream();
        results
            .map_with(|meta, count| {
                if meta.key() == Some(b"a") {
                    serde_json::json!({"count": count})
                } else {
                    count.into()
                }
            })
            .to(format!("{server}/{output}?plain=json"), Json);
        let application =
            Application::new(&topology).group(unique_name("app")).guarantee(Guarantee::ExactlyOnce);
        let policy = OnFailure::DeadLetter(format!("{server}/{letters}?plain=json"));
        application
            .on_failure(policy)
            .state_dir(disk.path())
            .shutdown_on(Default::default())
            .run()
            .await
            .unwrap();

        assert_eq!(fields(&output), ["count 1", "count 2"]);
        let [letter] = &redis.read_to_end(&letters, ConsumerOptions::new()).await[..] else {
            panic!()
        };
        assert_eq!(letter.key(), Some(&b"b"[..]));
    });
}
