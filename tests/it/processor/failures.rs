//! Retries, the failure policies, and what a failed run leaves behind.

use super::*;

/// Emits the message, and then fails if it is a 2.
async fn choke_on_two(message: &Message, out: &mut Emitter) -> Result<(), Failure> {
    out.send(message);
    if message.text()? == "2" { Err("no twos".into()) } else { Ok(()) }
}

#[test]
fn an_error_a_panic_and_a_timeout_are_retried_and_their_output_discarded() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1).await;
        let attempts = Cell::new(0);
        let run =
            bench.finite().retries(3).timeout(Duration::from_millis(50)).run(async |_, out| {
                attempts.set(attempts.get() + 1);
                out.send(format!("attempt-{}", attempts.get()));
                match attempts.get() {
                    1 => Err("an error".into()),
                    2 => panic!("a panic"),
                    3 => std::future::pending().await,
                    _ => Ok(()),
                }
            });
        run.await.unwrap();
        assert_eq!(bench.written("out").await, "attempt-4");
        assert!(
            ["an error", "panicked: a panic", "longer than 50ms"]
                .iter()
                .all(|cause| bench.memory.log().contains(cause))
        );
    });
}

#[test]
fn by_default_a_failure_stops_at_its_message_which_can_then_be_skipped() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..5).await;
        let error = bench.reading("in").concurrency(3).run(choke_on_two).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Handler);
        assert!(
            error
                .to_string()
                .contains("message 2 of shard 0 of \"in\" after 3 attempt(s): no twos"),
            "{error}"
        );
        assert_eq!((bench.written("out").await.as_str(), bench.lag().await), ("0 1", 3));

        let summary = bench.finite().on_failure(OnFailure::Skip).run(choke_on_two).await.unwrap();
        assert_eq!(
            (bench.written("out").await.as_str(), summary.skipped, bench.lag().await),
            ("0 1 3 4", 1, 0)
        );
    });
}

#[test]
fn a_dead_letter_has_the_original_bytes_and_says_where_from_and_why() {
    under_both_guarantees(async |bench| {
        let bad = Record::new(b"\xff{").with_key("key").with_header("theirs", "kept");
        bench.memory.send("in", [Record::new("1"), bad.clone(), Record::tombstone()]).await;
        let processor = bench.finite().on_failure(OnFailure::DeadLetter(bench.url("dead")));
        let run = processor.run_typed(Json, async |number: Option<u8>, _, out| {
            out.send(format!("{number:?}"));
            Ok(())
        });
        assert_eq!(
            (run.await.unwrap().dead_lettered, bench.written("out").await.as_str()),
            (1, "Some(1) None")
        );

        let letter = bench.memory.read_to_end("dead", ConsumerOptions::new()).await.remove(0);
        assert_eq!(
            (letter.key(), letter.payload(), &letter.headers()[..1]),
            (bad.key(), bad.payload(), bad.headers())
        );
        let header = |name: &str| {
            String::from_utf8_lossy(letter.header(&format!("sea-streamer.{name}")).unwrap())
        };
        let origin =
            ["origin.server", "origin.stream", "origin.shard", "origin.sequence", "attempts"]
                .map(header);
        assert_eq!(origin, [&bench.memory.server(), "in", "0", "1", "1"]);
        assert!(header("cause").contains("does not decode"));
    });
}

#[test]
fn if_the_dead_letter_cannot_be_written_the_input_stays_unacknowledged() {
    with(&sqlite_url(), async |sqlite| {
        sqlite.send_numbers("in", 2..3).await;
        let server = sea_streamer_testkit::servers::RedisServer::start(&[]);
        server.ask("ACL SETUSER default -xadd");
        let processor = Processor::new()
            .input(format!("{}/in?group=g", sqlite.server()))
            .output("memory://dead/out")
            .retries(0);
        let processor = processor
            .on_failure(OnFailure::DeadLetter(format!("{}/dead?idempotent=false", server.url())));
        let error =
            processor.shutdown_on(CancellationToken::new()).run(choke_on_two).await.unwrap_err();
        assert!(error.to_string().contains("NOPERM"), "{error}");
        assert_eq!(lag(&sqlite.server(), "g"), 1);
    });
}

#[test]
fn sending_to_an_unknown_output_is_a_failure() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1).await;
        let run = bench.finite().run(async |message, out| {
            out.send_to("typo", message);
            Ok(())
        });
        let error = format!("{:#}", run.await.unwrap_err());
        assert!(error.contains("no output \"typo\"; the outputs are [\"out\"]"), "{error}");
    });
}

#[test]
fn a_batch_is_of_one_shard_and_one_bad_message_does_not_take_the_others_with_it() {
    under_both_guarantees(async |bench| {
        bench.memory.create_stream("in", StreamOptions::new().shards(2)).await.unwrap();
        bench
            .memory
            .send("in", (0..14).map(|n| Record::new(n.to_string()).with_shard(n % 2)))
            .await;
        let processor =
            bench.finite().concurrency(2).on_failure(OnFailure::DeadLetter(bench.url("dead")));
        let run = processor.run_batches(3, Duration::MAX, async |batch, out| {
            out.send(texts(batch).join("+"));
            if texts(batch).contains(&"2") { Err("no twos".into()) } else { Ok(()) }
        });
        assert_eq!(run.await.unwrap().processed, 13);
        let written = bench.written("out").await;
        assert_eq!(
            written.split(' ').collect::<HashSet<_>>(),
            HashSet::from(["0", "4", "6+8+10", "12", "1+3+5", "7+9+11", "13"])
        );
        assert_eq!(bench.written("dead").await, "2");
    });
}

#[test]
fn only_a_failure_that_may_pass_is_retried() {
    let error = |kind| Error::new(kind, "declined");
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..6).await;
        let attempts = RefCell::new([0; 6]);
        let run = bench.finite().on_failure(OnFailure::Skip).run(async |message, _| {
            let number: usize = message.text()?.parse()?;
            attempts.borrow_mut()[number] += 1;
            Err(match number {
                0 => Failure::permanent("declined"),
                1 => error(ErrorKind::Unauthorized).into(),
                2 => error(ErrorKind::Unavailable).with_retryable(false).into(),
                3 | 4 if attempts.borrow()[number] == 9 => return Ok(()),
                3 => error(ErrorKind::Unavailable).into(),
                4 => error(ErrorKind::OutcomeUnknown).into(),
                _ => "declined".into(),
            })
        });
        assert_eq!((run.await.unwrap().skipped, attempts.take()), (4, [1, 1, 1, 9, 9, 3]));
    });
}

#[test]
fn a_failed_run_shows_in_health_until_the_same_processor_runs_again() {
    under_both_guarantees(async |bench| {
        let health = Health::new();
        let options = ProducerOptions::new().health(&health);
        let _producer = bench.memory.producer("other", options).await.unwrap();
        bench.memory.send_numbers("in", 0..3).await;
        bench.memory.send_numbers("other", 0..1).await;
        let error = bench.finite().health(&health).run(choke_on_two).await.unwrap_err();
        bench.reading("other?until=end").health(&health).run(copy).await.unwrap();
        assert_eq!(health.status().to_string(), format!("failed: {error:#}"));

        bench.finite().health(&health).run(copy).await.unwrap();
        assert!(health.is_ready());
    });
}

#[tokio::test]
async fn a_line_that_is_no_message_follows_the_failure_policy() {
    for on_failure in [OnFailure::Skip, OnFailure::Stop] {
        let registry = Registry::empty().register("stdio", |url| async {
            let lines = "{\"payload\":\"a\"}\n{\n{\"payload\":\"b\"}\n".as_bytes();
            stdio::StdioStreamer::with_io(url, Default::default(), lines, std::io::sink())
        });
        let processor = Processor::new().input("stdio:///in?format=json").registry(registry);
        let processor = processor.on_failure(on_failure.clone()).shutdown_on(Default::default());
        let seen = RefCell::new(String::new());
        let ran = processor
            .run(async |message, _| {
                seen.borrow_mut().push_str(message.text()?);
                Ok(())
            })
            .await;
        let ran = ran.map(|done| done.skipped).map_err(|e| e.cause_as::<BadLine>().unwrap().number);
        let expected = if on_failure == OnFailure::Skip { ("ab", Ok(1)) } else { ("a", Err(2)) };
        assert_eq!((seen.borrow().as_str(), ran), expected);
    }
}
