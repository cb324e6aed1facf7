use crate::support::*;

#[test]
fn the_processor_gives_the_same_payloads_between_any_two_backends() {
    let mut random = fastrand::Rng::with_seed(2001);
    let input: String = (0..20_000)
        .map(|n| format!("{{\"flight\":{n},\"delay\":{}}}\n", random.i32(-60..600)))
        .collect();
    let servers = ["stdio://".to_owned(), redis_url(), kafka_url()];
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
