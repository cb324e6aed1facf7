//! The runtime's own behaviour, under both guarantees.

mod failures;
mod parallel;

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    time::{Duration, Instant},
};

use sea_streamer::{codec::Json, *};
use sea_streamer_testkit::eventually;
use tokio::sync::Semaphore;

use crate::support::*;

/// A database with `in`, and a processor from there to `out` in the group `g`.
struct Bench<'a> {
    memory: &'a Fixture,
    guarantee: Guarantee,
    stop: CancellationToken,
}

fn under_both_guarantees(test: impl AsyncFn(Bench<'_>)) {
    for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce] {
        with(&format!("memory://{}", unique_name("db")), async |memory| {
            memory.create_stream("out", StreamOptions::new()).await.unwrap();
            test(Bench { memory, guarantee, stop: CancellationToken::new() }).await;
        });
    }
}

impl Bench<'_> {
    fn url(&self, rest: &str) -> String {
        format!("{}/{rest}", self.memory.server())
    }

    fn reading(&self, input: &str) -> Processor {
        let processor = Processor::new().input(self.url(input)).output(self.url("out")).group("g");
        processor
            .guarantee(self.guarantee)
            .backoff(Duration::ZERO, Duration::ZERO)
            .shutdown_on(self.stop.clone())
    }

    fn finite(&self) -> Processor {
        self.reading("in?until=end")
    }

    async fn written(&self, stream: &str) -> String {
        texts(&self.memory.read_to_end(stream, ConsumerOptions::new()).await).join(" ")
    }

    async fn lag(&self) -> u64 {
        self.memory
            .describe_group("g")
            .await
            .unwrap()
            .positions
            .iter()
            .filter_map(|position| position.lag)
            .sum()
    }
}

async fn copy(message: &Message, out: &mut Emitter) -> Result<(), Failure> {
    out.send(message);
    Ok(())
}

#[test]
fn a_handler_emits_any_number_of_messages_to_any_output_from_a_spawned_task() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..4).await;
        let separator = String::from("-");
        let processor = bench.finite().named_output("odd", bench.url("odd-ones?shards=1"));
        let run = processor.run_typed(Json, async move |number: Option<usize>, _, out| {
            let number = number.ok_or("a tombstone")?;
            (0..number).for_each(|copy| out.send(format!("{number}{separator}{copy}")));
            if number % 2 == 1 {
                out.send(out.encode_for("odd", &Json, &[number]).await?);
            }
            Ok(())
        });
        let summary = tokio::spawn(run).await.unwrap().unwrap();
        assert_eq!(
            [bench.written("out").await, bench.written("odd-ones").await],
            ["1-0 2-0 2-1 3-0 3-1 3-2", "[1] [3]"]
        );
        assert_eq!((summary.processed, summary.emitted, bench.lag().await), (4, 8, 0));
        assert_eq!(
            tokio::spawn(bench.finite().run(copy)).await.unwrap().unwrap(),
            Summary::default()
        );
    });
}

#[test]
fn a_processor_can_be_awaited_inside_a_spawned_task() {
    async fn worker(processor: Processor, suffix: std::sync::Arc<str>) -> Result<()> {
        let (again, [first, second]) = (|| processor.clone(), [suffix.clone(), suffix]);
        again()
            .group("a")
            .run(async move |_, out| Ok(out.send_value(&Json, &*first).await?))
            .await?;
        let typed = again().group("b").run_typed(Json, async move |number: Option<u8>, _, out| {
            out.send(format!("{}{second}", number.ok_or("a tombstone")?));
            Ok(())
        });
        typed.await?;
        let batched =
            again().run_batches(9, Duration::ZERO, async |batch, out| copy(&batch[0], out).await);
        batched.await.map(drop)
    }
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 7..8).await;
        tokio::spawn(worker(bench.finite(), "!".into())).await.unwrap().unwrap();
        assert_eq!(bench.written("out").await, r#""!" 7! 7"#);
    });
}

#[test]
fn the_group_holds_whether_it_is_named_before_or_after_the_input_options() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..3).await;
        let processor = bench.reading("in").input_options(ConsumerOptions::new().until(Until::End));
        assert_eq!(processor.clone().run(copy).await.unwrap().processed, 3);
        assert_eq!(processor.group("g").run(copy).await.unwrap().processed, 0);
    });
}

#[test]
fn calls_overlap_within_a_shard_but_not_within_a_key_and_output_keeps_its_order() {
    under_both_guarantees(async |bench| {
        bench
            .memory
            .send(
                "in",
                (0..300).map(|n: u32| Record::new(n.to_string()).with_key((n % 10).to_string())),
            )
            .await;
        let (busy, most, random) =
            (RefCell::new(HashSet::new()), Cell::new(0), RefCell::new(fastrand::Rng::with_seed(5)));
        let run = bench.finite().concurrency(6).retries(0).run(async |message, out| {
            assert!(busy.borrow_mut().insert(message.key().unwrap().to_vec()));
            most.set(most.get().max(busy.borrow().len()));
            let pause = Duration::from_millis(random.borrow_mut().u64(1..4));
            tokio::time::sleep(pause).await;
            busy.borrow_mut().remove(message.key().unwrap());
            copy(message, out).await
        });
        run.await.unwrap();
        assert_eq!(
            (most.get(), bench.written("out").await + "\n"),
            (6, numbered_lines(0..300).trim().replace('\n', " ") + "\n")
        );
    });
}

#[test]
fn a_stuck_message_holds_the_position_and_bounds_the_work_in_flight() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..100).await;
        let (gate, calls) = (Semaphore::new(0), Cell::new(0));
        let run = bench.finite().concurrency(4).max_in_flight(10).run(async |message, out| {
            calls.set(calls.get() + 1);
            if message.text()? == "3" {
                gate.acquire().await?.forget();
            }
            copy(message, out).await
        });
        let watch = async {
            eventually(async || calls.get() >= 13 && bench.lag().await == 97).await;
            assert_eq!((calls.get(), bench.written("out").await.as_str()), (13, "0 1 2"));
            gate.add_permits(1);
        };
        assert_eq!(tokio::join!(run, watch).0.unwrap().processed, 100);
    });
}

#[test]
fn a_batch_that_does_not_fill_goes_after_its_linger() {
    const LINGER: Duration = Duration::from_millis(500);
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..2).await;
        let batches = RefCell::new(Vec::new());
        let run = bench.reading("in").run_batches(100, LINGER, async |batch, _| {
            batches.borrow_mut().push((batch.len(), Instant::now()));
            Ok(())
        });
        let send_one_more = async {
            // Once the processor runs, the time that it takes to start cannot pass for the linger.
            eventually(async || batches.borrow().len() == 1).await;
            let sent = Instant::now();
            bench.memory.send_numbers("in", 2..3).await;
            eventually(async || batches.borrow().len() == 2).await;
            bench.stop.cancel();
            sent
        };
        let (summary, sent) = tokio::join!(run, send_one_more);
        let (sizes, times): (Vec<_>, Vec<_>) = batches.take().into_iter().unzip();
        assert_eq!((summary.unwrap().processed, sizes), (3, vec![2, 1]));
        assert!(times[1] - sent >= LINGER, "it went after {:?}", times[1] - sent);
    });
}

#[test]
fn a_lingering_batch_takes_later_messages_and_goes_once_it_is_full() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1).await;
        let sizes = RefCell::new(Vec::new());
        let run =
            bench.reading("in").run_batches(3, Duration::from_secs(3600), async |batch, _| {
                sizes.borrow_mut().push(batch.len());
                bench.stop.cancel();
                Ok(())
            });
        let slow_source = async {
            for number in 1..3 {
                tokio::time::sleep(Duration::from_millis(200)).await;
                bench.memory.send_numbers("in", number..number + 1).await;
            }
        };
        tokio::join!(soon(run), slow_source).0.unwrap();
        assert_eq!(sizes.take(), [3]);
    });
}

#[test]
fn a_shutdown_finishes_what_has_begun_and_leaves_the_rest() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1000).await;
        let run = bench.reading("in").run(async |message, out| {
            bench.stop.cancel();
            tokio::time::sleep(Duration::from_millis(20)).await;
            copy(message, out).await
        });
        let done = run.await.unwrap().processed;
        assert!((1..100).contains(&done));
        assert_eq!(
            (bench.written("out").await.split(' ').count() as u64, bench.lag().await),
            (done, 1000 - done)
        );
    });
}

#[test]
fn a_drain_ends_at_its_deadline() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1).await;
        let run = bench.reading("in").drain_timeout(Duration::from_millis(50)).run(async |_, _| {
            bench.stop.cancel();
            std::future::pending().await
        });
        assert!(soon(run).await.unwrap_err().to_string().contains("before 1 message(s) were done"));
        assert_eq!(bench.lag().await, 1);
    });
}

#[test]
fn a_second_instance_takes_shards_from_a_slow_one_without_repeats() {
    under_both_guarantees(async |bench| {
        bench.memory.create_stream("in", StreamOptions::new().shards(4)).await.unwrap();
        bench.memory.send_numbers("in", 0..4000).await;
        let calls = [Cell::new(0), Cell::new(0)];
        let instance = |me: usize| {
            let calls = &calls;
            bench.finite().run(async move |message, out| {
                calls[me].set(calls[me].get() + 1);
                if calls[1].get() == 0 {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                copy(message, out).await
            })
        };
        let second = async {
            eventually(async || calls[0].get() > 0).await;
            instance(1).await
        };
        let (first, second) = soon(futures::future::try_join(instance(0), second)).await.unwrap();
        assert!(second.processed > 0 && first.processed + second.processed == 4000);
        assert_eq!(bench.written("out").await.split(' ').collect::<HashSet<_>>().len(), 4000);
    });
}

#[test]
fn a_loss_is_logged_and_fails_the_run_at_its_end() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..1).await;
        bench.finite().run(copy).await.unwrap();
        bench.memory.send_numbers("in", 1..4).await;
        bench.memory.trim_stream("in", Position::Sequence(3.into())).await.unwrap();
        assert_eq!(bench.finite().run(copy).await.unwrap_err().kind(), ErrorKind::DataLoss);
        assert!(bench.written("out").await == "0 3" && bench.memory.log().contains("2 unread"));
    });
}

#[test]
fn a_reset_makes_the_application_process_its_input_again() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..3).await;
        bench.finite().run(copy).await.unwrap();
        let member = bench.memory.reader("in", ConsumerOptions::new().group("g")).await;
        assert_eq!(
            bench.finite().reset(Position::Earliest).await.unwrap_err().kind(),
            ErrorKind::GroupInUse
        );
        member.close().await.unwrap();
        bench.finite().reset(Position::Sequence(1.into())).await.unwrap();
        bench.finite().run(copy).await.unwrap();
        assert_eq!(bench.written("out").await, "0 1 2 1 2");
    });
}

#[test]
fn what_exactly_once_cannot_keep_is_refused_before_anything_is_stored() {
    with("memory://refusals", async |memory| {
        memory.send_numbers("in", 0..1).await;
        let (input, output) =
            ("memory://refusals/in?guarantee=exactly-once", "memory://refusals/out");
        let grouped = || Processor::new().input(input).group("g");
        for (processor, remedy) in [
            (Processor::new().input(input).output(output), "add group="),
            (
                Processor::new().input("stdio:///in?guarantee=exactly-once&group=g").output(output),
                "stdio:// cannot",
            ),
            (
                Processor::new().input(format!("{input}&balance=messages&group=g")).output(output),
                "balance=shards",
            ),
            (grouped().output("stdio:///out"), "transactions"),
            (grouped().output(output).output("memory://elsewhere/other"), "one server"),
            (
                grouped()
                    .output(output)
                    .on_failure(OnFailure::DeadLetter("memory://elsewhere/dead".into())),
                "one server",
            ),
            (grouped(), "needs one"),
            (
                grouped().input("memory://refusals/b?guarantee=at-least-once").output(output),
                "differ",
            ),
        ] {
            let error = processor.run(copy).await.unwrap_err();
            assert!(error.to_string().contains(remedy), "{error}");
        }
        assert!(
            consumer(&format!("{input}&group=g"))
                .await
                .unwrap_err()
                .to_string()
                .contains("Processor")
        );
        assert_eq!(memory.list_groups().await.unwrap(), [""; 0]);
    });
}

#[test]
fn reading_a_broker_without_a_group_is_warned_of() {
    let url = fresh_url(&sqlite_url());
    sea(&["produce", &url]).output_for("a\n").text();
    let relay =
        |from: &str| sea(&["relay", from, "stdio:///out", "--until", "end"]).output_for("").stderr;
    assert!(relay(&url).contains("a restart skips messages"));
    assert_eq!(relay(&format!("{url}?group=g")) + &relay("stdio:///in"), "");
}

#[test]
fn a_signal_drains_a_processor() {
    let (url, group) = (fresh_url(&sqlite_url()), "group=g&commit_interval=1h");
    sea(&["produce", &url]).output_for("a\n").text();
    let mut processor = example(
        "processor",
        &["--input", &format!("{url}?{group}"), "--output", "stdio:///out?format=raw"],
    )
    .start();
    assert_eq!(processor.line(), "a");
    processor.signal(rustix::process::Signal::TERM);
    assert_eq!((processor.finish().code, lag(&url, "g")), (Some(0), 0));
}

#[test]
fn a_finite_run_that_loses_its_lease_after_the_last_receive_still_finishes_the_work() {
    let (server, input) = (redis_url(), unique_name("stream"));
    with(&server, async |redis| {
        redis.send_numbers(&input, 0..20).await;
        let seen = RefCell::new(HashSet::new());
        let processor =
            Processor::new().input(format!("{server}/{input}?group=g&until=end&lease=500ms"));
        let run = processor.shutdown_on(CancellationToken::new()).run(async |message, _| {
            if seen.borrow_mut().insert(message.sequence()) && message.text()? == "5" {
                // By now the engine has seen the end of its input.
                tokio::time::sleep(Duration::from_millis(300)).await;
                redis_cli(
                    &server,
                    &["SET", &format!("sea-streamer:lease:{{{input}}}:g:1"), "thief", "PX", "1000"],
                );
                redis.logs("lost 1 shard").await;
            }
            Ok(())
        });
        soon(run).await.unwrap();
        assert_eq!((seen.borrow().len(), lag(&format!("{server}/{input}"), "g")), (20, 0));
    });
}

#[test]
fn the_checkpoint_outranks_a_group_that_a_plain_consumer_moved_to_the_end() {
    let server = sqlite_url();
    let (input, output) = (format!("{server}/in?group=g&until=end"), format!("{server}/out"));
    let relay = || sea(&["relay", &input, &output, "--exactly-once"]).output_for("");
    sea(&["produce", &input]).output_for("a\n").text();
    relay().text();
    sea(&["reset", &input, "stdio:///wrong", "--yes"])
        .output_for("")
        .failed_with("name the output");
    sea(&["produce", &input]).output_for("b\n").text();
    assert_eq!(sea(&["consume", &input]).output_for("").text(), "b\n");
    assert!(relay().stderr.contains("the checkpoint decides"));
    assert_eq!(sea(&["consume", &output, "--until", "end"]).output_for("").text(), "a\nb\n");
}

#[test]
fn the_output_of_quick_calls_does_not_wait_for_a_slow_one_behind_them() {
    under_both_guarantees(async |bench| {
        bench.memory.send_numbers("in", 0..6).await;
        let run = bench.finite().run(async |message, out| {
            if message.text()? == "3" {
                eventually(async || bench.written("out").await == "0 1 2").await;
            }
            copy(message, out).await
        });
        assert_eq!(soon(run).await.unwrap().processed, 6);
        assert_eq!(bench.written("out").await, "0 1 2 3 4 5");
    });
}
