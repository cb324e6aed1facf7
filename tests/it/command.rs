//! The `sea-streamer` command on real servers.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;
use sea_streamer_testkit::servers::free_port;
use serde_json::json;

use crate::support::*;

on_each_server!(
    every_part_of_a_message_survives_json_log_and_a_relay,
    consume_moves_its_group_by_just_what_it_printed,
    a_signal_commits_what_was_printed,
    an_idle_consumer_ends_when_its_reader_goes,
    a_loss_is_reported_and_fails_the_command,
    produce_sets_keys_and_headers,
    a_relay_pairs_several_streams_by_name,
    streams_and_groups_are_administered,
);

fn every_part_of_a_message_survives_json_log_and_a_relay(server: &str) {
    let message = json!({
        "timestamp": "2022-01-01T00:00:00.123Z",
        "key": {"base64": "/w=="},
        "headers": [["a", "1"], ["a", null]],
        "payload": null,
    });
    let [first, second, third] = [server, &redis_url(), server].map(fresh_url);
    sea(&["produce", &first, "--format", "json"]).output_for(message.to_string()).text();
    sea(&["relay", &first, &second, "--until", "end"]).output_for("").text();
    let as_log =
        sea(&["consume", &second, "--until", "end", "--format", "log"]).output_for("").text();
    sea(&["produce", &third, "--format", "log"]).output_for(as_log).text();
    let read =
        sea(&["consume", &third, "--until", "end", "--format", "json"]).output_for("").json();
    for field in ["timestamp", "key", "headers", "payload"] {
        assert_eq!(read[field], message[field], "{field}");
    }
}

fn consume_moves_its_group_by_just_what_it_printed(server: &str) {
    let (url, group) = (fresh_url(server), unique_name("group"));
    sea(&["produce", &url]).output_for(numbered_lines(0..20)).text();
    for (printed, left) in [(0..7, 13), (7..14, 6)] {
        let output =
            sea(&["consume", &url, "--group", &group, "--count", "7"]).output_for("").text();
        assert_eq!((output, lag(&url, &group)), (numbered_lines(printed), left));
    }
    // Nothing can be written to this, so nothing may be acknowledged.
    let full = std::fs::File::create("/dev/full").unwrap();
    sea(&["consume", &url, "--group", &group])
        .start_writing_to(full)
        .finish()
        .failed_with("stdout");
    assert_eq!(lag(&url, &group), 6);
}

fn a_signal_commits_what_was_printed(server: &str) {
    for signal in [Signal::INT, Signal::TERM] {
        let (url, group) = (fresh_url(server), unique_name("group"));
        sea(&["produce", &url]).output_for("a\nb\n").text();
        let mut consume =
            sea(&["consume", &format!("{url}?commit_interval=1h"), "--group", &group]).start();
        assert_eq!([consume.line(), consume.line()], ["a", "b"]);
        consume.signal(signal);
        assert_eq!((consume.finish().code, lag(&url, &group)), (Some(0), 0));
    }
}

fn an_idle_consumer_ends_when_its_reader_goes(server: &str) {
    let url = fresh_url(server);
    sea(&["produce", &url]).output_for("a\n").text();
    let mut consume = sea(&["consume", &url, "--from", "-15m"]).start();
    assert_eq!(BufReader::new(consume.take_stdout()).lines().next().unwrap().unwrap(), "a");
    let finished = consume.finish();
    assert_eq!((finished.code, finished.stderr.as_str()), (Some(0), ""));
}

fn a_loss_is_reported_and_fails_the_command(server: &str) {
    let (url, group) = (fresh_url(server), unique_name("group"));
    sea(&["produce", &url]).output_for("a\nb\nc\n").text();
    sea(&["consume", &url, "--group", &group, "--count", "1"]).output_for("").text();
    sea(&["stream", "trim", &url, "--before", "latest", "--yes"]).output_for("").text();
    sea(&["produce", &url]).output_for("d\n").text();
    let finished = sea(&["consume", &url, "--group", &group, "--until", "end"]).output_for("");
    assert_eq!(finished.failed_with("unread").stdout, b"d\n");
}

fn produce_sets_keys_and_headers(server: &str) {
    let url = fresh_url(server);
    let input = "{\"id\":\"a\"}\n  \n{\"id\": 1.50}\n{\"other\":1}\n";
    let mut produce = sea(&["produce", &url, "--key-field", "id", "--header", "from=a=b"]);
    produce.output_for(input).failed_with("line 4").failed_with("has no field \"id\"");
    let output =
        sea(&["consume", &url, "--until", "end", "--format", "json"]).output_for("").text();
    let messages: Vec<serde_json::Value> =
        output.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(messages.iter().map(|message| &message["key"]).collect::<Vec<_>>(), ["a", "1.50"]);
    assert_eq!(messages[1]["headers"], json!([["from", "a=b"]]));
}

fn a_relay_pairs_several_streams_by_name(server: &str) {
    let (source, [a, b]) = (sqlite_url(), ["a", "b"].map(unique_name));
    for stream in [&a, &b] {
        sea(&["produce", &format!("{source}/{stream}")]).output_for(stream).text();
    }
    let (from, to) = (format!("{source}/{a},{b}"), format!("{server}/{b},{a}"));
    sea(&["relay", &from, &to, "-e"]).output_for("").text();
    sea(&["relay", &from, &to, "-e", "--exactly-once", "--group", &a]).output_for("").text();
    for stream in [&a, &b] {
        let copy = sea(&["consume", &format!("{server}/{stream}"), "-e"]).output_for("").text();
        assert_eq!(copy, format!("{stream}\n{stream}\n"));
    }
}

#[test]
fn a_relay_merges_into_one_stream_and_refuses_names_that_do_not_pair() {
    let relay = |from: &str, to: &str| sea(&["relay", from, to]).output_for("[a] 1\n[b] 2\n");
    let target = sqlite_url();
    for (from, to) in
        [("a,b", "x,y"), ("a,b", "a,x"), ("a,b", "a,b,c"), ("a,b,c", "a,b"), ("a", "a,b")]
    {
        let refused = relay(&format!("stdio:///{from}"), &format!("{target}/{to}"));
        assert_eq!(refused.failed_with("name the same streams").code, Some(2), "{from} to {to}");
    }
    assert_eq!(sea(&["stream", "list", &target, "--json"]).output_for("").json(), json!([]));
    // Only the messages of one shard have an order.
    let merged = relay("stdio:///a,b", "stdio:///all?format=raw").text();
    assert!(["1\n2\n", "2\n1\n"].contains(&&*merged), "{merged}");
    let paired = relay("stdio:///a,b", "stdio:///a,b").text();
    assert!(paired.contains("| a | 0 | 0] 1") && paired.contains("| b | 0 | 0] 2"), "{paired}");
}

fn streams_and_groups_are_administered(server: &str) {
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let url = format!("{server}/{stream}");
    let run = |arguments: &[&str]| sea(arguments).output_for("");
    let lists = |what, name: &str| {
        run(&[what, "list", server, "--json"]).json().as_array().unwrap().contains(&json!(name))
    };

    run(&["stream", "create", &url, "--shards", "2", "--max-age", "7d"]).text();
    run(&["stream", "create", &url]).failed_with("exists");
    sea(&["produce", &url]).output_for(numbered_lines(0..6)).text();
    let described = run(&["stream", "describe", &url, "--json"]).json();
    assert_eq!(
        (&described["shards"][1]["messages"], &described["max_age_ms"]),
        (&json!(3), &json!(604_800_000))
    );
    assert!(run(&["stream", "describe", &url]).text().contains("7days"));
    assert!(
        lists("stream", &stream)
            && run(&["stream", "list", server]).text().lines().any(|line| line == stream)
    );

    let table = run(&["group", "reset", &url, &group, "--to", "earliest"]).text();
    assert!(table.contains("LAG") && lag(&url, &group) == 6 && lists("group", &group), "{table}");
    run(&["group", "delete", server, &group]).failed_with("--yes");
    run(&["group", "delete", &format!("{url}?group={group}"), "--yes"]).text();
    run(&["group", "describe", &url, &group]).failed_with("does not exist");

    run(&["stream", "delete", &url]).failed_with("--yes");
    assert!(lists("stream", &stream));
    run(&["stream", "delete", &url, "--yes"]).text();
    assert!(!lists("stream", &stream));
}

#[test]
fn wrong_urls_name_the_cause_and_never_the_password() {
    let nobody = format!("127.0.0.1:{}", free_port());
    for (url, cause) in [
        (format!("redis://:hunter2@{nobody}/s"), "refused"),
        (format!("kafka://{nobody}/s?sasl.password=hunter2"), "security.protocol=sasl_ssl"),
        (
            format!(
                "kafka://u:hunter2@{nobody}/s?security.protocol=sasl_plaintext&sasl.mechanism=PLAIN"
            ),
            "refused",
        ),
        (format!("reddis://:hunter2@{nobody}/s"), "did you mean redis://"),
        (format!("redis://:hunter2@{nobody}/s?form=earliest"), "did you mean \"from\""),
        (format!("redis://:hunter2@{nobody}/s?lease=10"), "such as 500ms"),
        (format!("redis://:hunter2/x@{nobody}/s"), "%2F"),
        (format!("kafka://{nobody}/s?sasl.pasword=hunter2"), "did you mean \"sasl.password\""),
        (format!("kafka://{nobody}/s?enable.auto.commit=true"), "ack=auto"),
        ("stdio://s".to_owned(), "three slashes"),
        ("stdio:///".to_owned(), "names no stream"),
    ] {
        let refused = sea(&["-v", "consume", &url]).output_for("").failed_with(cause);
        let misplaced =
            sea(&["consume", "stdio:///s", &url]).output_for("").failed_with("unexpected");
        assert!(!(refused.stderr + &misplaced.stderr).contains("hunter2"), "{url}");
    }
}

/// The command ends while its clients are being destroyed, and shares OpenSSL with their threads.
#[test]
fn ending_beside_kafka_clients_does_not_crash() {
    let (input, output, group) =
        (fresh_url(&kafka_url()), fresh_url(&sqlite_url()), unique_name("group"));
    sea(&["produce", &input]).output_for("a\n").text();
    sea(&["relay", &input, &output, "--group", &group, "--exactly-once", "--until", "end"])
        .output_for("")
        .text();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..75 {
                    sea(&["group", "reset", &input, &group, "--to", "earliest"])
                        .output_for("")
                        .failed_with("exactly-once");
                }
            });
        }
    });
}
