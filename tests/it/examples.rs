use crate::support::*;

#[test]
fn the_processor_gives_the_same_payloads_between_any_two_backends() {
    let mut random = fastrand::Rng::with_seed(2001);
    let input: String = (0..20_000)
        .map(|n| format!("{{\"flight\":{n},\"delay\":{}}}\n", random.i32(-60..600)))
        .collect();
    let servers = ["stdio://".to_owned(), sqlite_url(), redis_url(), kafka_url()];
    for source in servers.iter().map(|server| fresh_url(server)) {
        let as_lines = sea(&["produce", &source]).output_for(&input).text();
        for target in servers.iter().map(|server| fresh_url(server)) {
            let mut processor = example(
                "processor",
                &["--input", &format!("{source}?until=end"), "--output", &target],
            );
            let as_lines = processor.output_for(&as_lines).text();
            let output = sea(&["consume", &target, "--until", "end"]).output_for(as_lines).text();
            assert!(output == input, "{source} to {target} gave {} lines", output.lines().count());
        }
    }
}

#[test]
fn the_producer_feeds_the_consumer_through_a_pipe() {
    let lines =
        example("producer", &["--output", "stdio:///orders", "--count", "2"]).output_for("").text();
    for name in ["consumer", "resumable", "balanced"] {
        let output = example(name, &["--input", "stdio:///orders"]).output_for(&lines).text();
        assert_eq!(
            output.lines().map(|line| &line[line.len() - 7..]).collect::<Vec<_>>(),
            ["order 0", "order 1"]
        );
    }
}

#[test]
fn the_resumable_example_prints_each_message_once() {
    let url = fresh_url(&redis_url());
    for count in ["2", "1"] {
        example("producer", &["--output", &url, "--count", count]).output_for("").text();
        let output = example("resumable", &["--input", &url]).output_for("").text();
        assert_eq!(output.lines().count().to_string(), count);
    }
}

#[test]
fn the_generic_example_makes_a_round_trip() {
    let mut generic =
        example("generic", &["--server", &redis_url(), "--stream", &unique_name("stream")]);
    assert_eq!(generic.output_for("").text(), "hello\n");
}

#[test]
fn the_dead_letter_example_sets_bad_orders_aside() {
    let urls = [
        "--input",
        "stdio:///orders",
        "--output",
        "stdio:///invoices",
        "--dead-letters",
        "stdio:///rejected",
    ];
    let output = example("dead_letters", &urls)
        .output_for("{\"item\":\"tea\",\"quantity\":2}\noops\n")
        .text();
    let read = |url| sea(&["consume", url]).output_for(&output).text();
    assert_eq!(
        [read("stdio:///invoices"), read("stdio:///rejected")],
        ["{\"cents\":500}\n", "oops\n"]
    );
}

#[test]
fn the_database_example_stores_each_message_once() {
    let file = sqlite_path();
    for _ in 0..2 {
        let mut run =
            example("batch_to_database", &["--input", "stdio:///numbers", "--database", &file]);
        run.output_for(numbered_lines(0..1200)).text();
    }
    let count = rusqlite::Connection::open(file).unwrap().query_row(
        "SELECT count(*) FROM events",
        [],
        |row| row.get(0),
    );
    assert_eq!(count, Ok(1200));
}

#[test]
fn the_compressing_decorators_shrink_a_stream_and_restore_it() {
    let (packed, text) = (fresh_url(&redis_url()), format!("{}\nshort\n", "tea ".repeat(1000)));
    example("compress", &["--input", "stdio:///in?format=raw", "--output", &packed])
        .output_for(&text)
        .text();
    with(&packed, async |redis| {
        let stored = redis.read_to_end(&redis.url_stream().unwrap(), Default::default()).await;
        assert!(stored.len() == 2 && stored[0].size() < 100, "{stored:?}");
    });
    let input = format!("{packed}?group=g&until=end");
    let arguments = ["--restore", "--input", &input, "--output", "stdio:///out?format=raw"];
    for expected in [&*text, ""] {
        assert_eq!(example("compress", &arguments).output_for("").text(), expected);
    }
}

#[test]
fn the_spool_example_deletes_just_the_files_that_it_has_relayed() {
    let directory = tempfile::tempdir().unwrap();
    let files = || std::fs::read_dir(&directory).unwrap().count();
    let run =
        |url: &str| example("spool", &[directory.path().to_str().unwrap(), url]).output_for("");
    std::fs::write(directory.path().join("order"), vec![0; 2 << 20]).unwrap();
    run(&fresh_url(&kafka_url())).failed_with("too large");
    assert_eq!(files(), 1);
    std::fs::write(directory.path().join("order"), "tea").unwrap();
    assert_eq!((&*run("stdio:///files?format=raw").text(), files()), ("tea\n", 0));
}
