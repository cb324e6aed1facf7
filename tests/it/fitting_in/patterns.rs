//! `match=`, and streams that a handler names.

use sea_streamer::*;

use crate::support::*;

on_each_server!(
    a_pattern_misses_no_stream_that_appears_while_it_runs_or_is_stopped,
    a_handler_routes_what_a_pattern_reads,
);

fn a_pattern_misses_no_stream_that_appears_while_it_runs_or_is_stopped(server: &str) {
    with(server, async |fixture| {
        let name = unique_name("sales");
        let send = async |ending: &str| fixture.send(&format!("{name}{ending}"), [ending]).await;
        let url = format!("{server}?match={name}.*&group={name}&from=latest");
        let take = async |consumer: &mut Consumer, expected: &str| {
            let message = soon(consumer.next()).await.unwrap().unwrap();
            assert_eq!(
                (message.text().unwrap(), message.stream().as_str()),
                (expected, &*format!("{name}{expected}"))
            );
            consumer.ack(&message);
        };
        send(".old").await;
        let mut sales = consumer(&url).await.unwrap();
        send("man").await;
        send(".new").await;
        take(&mut sales, ".new").await;
        sales.close().await.unwrap();

        send(".meanwhile").await;
        let mut sales = consumer(&format!("{url}&until=end")).await.unwrap();
        take(&mut sales, ".meanwhile").await;
        assert!(soon(sales.next()).await.unwrap().is_none());
        let listed = SeaStreamer::connect(&url).await.unwrap().list_streams().await.unwrap();
        assert_eq!(listed.len(), 3);
    });
}

fn a_handler_routes_what_a_pattern_reads(server: &str) {
    with(server, async |fixture| {
        for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce] {
            let name = unique_name("routed");
            let to = |stream: &str| Record::new("x").with_header("to", stream.replace('~', &name));
            fixture
                .send(&format!("{name}.in.1"), [to("~.a"), to("__consumer_offsets"), to("~.b")])
                .await;
            fixture.send(&format!("{name}.in.2"), [to("~.in.3"), to("bad\n"), to("~.a")]).await;
            let processor = Processor::new()
                .input(format!("{server}?match={name}.in.*&until=end"))
                .output(server);
            let processor =
                processor.group(&name).guarantee(guarantee).shutdown_on(Default::default());
            let processor =
                processor.on_failure(OnFailure::DeadLetter(format!("{server}/{name}.dead")));
            let route = async |message: &Message, out: &mut Emitter| {
                out.send_to_stream(str::from_utf8(message.header("to").unwrap())?, message);
                Ok(())
            };
            for processed in [3, 0] {
                assert_eq!(processor.clone().run(route).await.unwrap().processed, processed);
            }
            for (ending, count) in [("a", 2), ("b", 1), ("dead", 3)] {
                assert_eq!(
                    fixture
                        .read_to_end(&format!("{name}.{ending}"), ConsumerOptions::new())
                        .await
                        .len(),
                    count
                );
            }
            processor.clone().reset(Position::Earliest).await.unwrap();
            assert_eq!(processor.run(route).await.unwrap().processed, 3);
        }
    });
}

#[test]
fn a_named_stream_that_cannot_be_written_fails_its_message_and_an_output_stops() {
    let server = redis_url();
    with(&server, async |redis| {
        for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce] {
            let ([input, text, fine], sharded) =
                ([(); 3].map(|()| unique_name("named")), redis.new_stream(2).await);
            redis_cli(&server, &["SET", &text, "1"]);
            redis.send(&input, [&text, &format!("{sharded}:1"), &fine]).await;
            let processor = |group: &str| {
                let url =
                    format!("{server}/{input}?until=end&on_failure=skip&group={input}{group}");
                Processor::new().input(url).guarantee(guarantee).shutdown_on(Default::default())
            };
            let route = async |message: &Message, out: &mut Emitter| {
                out.send_to_stream(message.text()?, "x");
                Ok(())
            };
            assert_eq!(processor("a").output(&server).run(route).await.unwrap().skipped, 2);
            assert_eq!(redis.read_to_end(&fine, ConsumerOptions::new()).await.len(), 1);
            let error =
                processor("b").output(format!("{server}/{text}")).run(route).await.unwrap_err();
            assert!(format!("{error:#}").contains("not a stream"), "{error:#}");
        }
    });
}

#[test]
fn a_pattern_filters_lines_and_its_misuses_are_refused() {
    let lines = "[a.1] one\n[b] two\nthree\n";
    assert_eq!(sea(&["consume", "stdio://?match=a.*"]).output_for(lines).text(), "one\nthree\n");
    let server = sqlite_url();
    sea(&["produce", &format!("{server}/a")]).output_for("x\n").text();
    let (all, url) = (format!("{server}?match=*"), |rest| format!("{server}{rest}"));
    for (arguments, words) in [
        (&["consume", &url("?match=b*"), "-e"][..], r#"no stream matches "b*""#),
        (&["consume", &url("/a?match=b*")], "both streams and match="),
        (&["consume", &url("?match=^a")], "regular expression"),
        (&["produce", &all], "must name its stream"),
        (&["stream", "delete", &all, "--yes"], "must name its stream"),
        (&["relay", &all, &url("/copy"), "-e"], "go round for ever"),
        (&["relay", &all, "stdio:///x", "-e", "--dead-letter", &url("/dead")], "go round for ever"),
    ] {
        sea(arguments).output_for("").failed_with(words);
    }
}
