//! One failure policy for all that a record can cause, and what an operator does afterwards.

use sea_streamer_testkit::{Call, Fault, Faults};

use super::*;

on_each_server!(
    a_record_that_fails_in_an_operator_is_named_and_leaves_no_trace,
    a_record_that_fails_behind_a_repartitioning_is_named_skipped_or_redriven,
    a_failing_step_or_timer_is_taken_back,
    a_relay_to_kafka_loses_only_what_kafka_refuses,
    a_relay_is_stepped_over_one_message,
);

fn a_record_that_fails_in_an_operator_is_named_and_leaves_no_trace(server: &str) {
    on_site(server, 2, async |site| {
        let topology = Topology::new();
        let numbers = topology.stream(site.numbers());
        numbers.count("counts").to(site.url("counts"), Json);
        numbers.map(|n| 100 / n).reduce("sums", |a, b| a + b).to(site.url("out"), Json);
        let bad = site.named(&site.send("a=1 a=0 a=2 b=4").await[1]);

        let error = site.refusal(&topology).await;
        assert_says(&error, &bad);
        assert_says(&error, "divide by zero");
        let summary =
            site.application(&topology).on_failure(site.dead_letters()).run().await.unwrap();
        assert_eq!(summary.dead_lettered, 1);
        assert_eq!(site.all("counts").await, "a=1 a=2 b=1");
        assert_eq!(site.all("out").await, "a=100 a=150 b=25");
        assert_eq!((site.rejected().await, site.all("dead").await), (vec![bad], "a=0".into()));
    });
}

fn a_record_that_fails_behind_a_repartitioning_is_named_skipped_or_redriven(server: &str) {
    on_site(server, 2, async |site| {
        let dividing = |is_mended: bool| {
            let topology = Topology::new();
            let add = move |sum, n: i64| sum + if is_mended && n == 0 { 1 } else { 100 / n };
            let all = topology.stream(site.numbers()).key_by(|_| "all");
            all.aggregate("sums", 0, add).to(site.url("out"), Json);
            topology
        };
        let bad = site.send("a=1 a=0 b=2").await.remove(1);
        assert_says(&site.refusal(&dividing(false)).await, &site.named(&bad));

        let skip = |sequence: &str| {
            let (from, to, shard) = (site.url("in"), site.url("out"), bad.shard().to_string());
            let place = ["--shard", &shard, "--sequence", sequence, "--yes"];
            sea(&["skip", &from, &to, "--group", &site.group]).args(place).output_for("")
        };
        skip("99999999999999").failed_with("has no message");
        skip(&bad.sequence().unwrap().to_string()).text();
        assert_eq!(site.run(&dividing(false)).await.skipped, 1);
        assert_eq!(site.last("out").await, "all=150");

        let again = site.named(&site.send("c=0 c=4").await[0]);
        site.application(&dividing(false)).on_failure(site.dead_letters()).run().await.unwrap();
        assert_eq!(
            (site.rejected().await, site.last("out").await),
            (vec![again], "all=175".into())
        );
        let redrive = || sea(&["redrive", &site.url("dead"), server]).output_for("").text();
        assert_eq!([redrive(), redrive()], ["1 sent back\n", "0 sent back\n"]);
        site.run(&dividing(true)).await;
        assert_eq!(site.last("out").await, "all=176");
    });
}

/// Adds numbers up, and emits the sum at the finish. It fails on a 0, and on the timer for a sum of 13.
struct Adding;

impl Step<i64> for Adding {
    type State = i64;
    type Output = i64;

    fn on_record(&self, value: Option<i64>, keyed: &mut Keyed<i64, i64>) -> Result<(), BoxError> {
        *keyed.state.get_or_insert(0) += value.filter(|n| *n != 0).ok_or("no zeros")?;
        keyed.set_timer(Timer::Event(Timestamp::from_millis(i64::MAX / 4)));
        Ok(())
    }

    fn on_timer(&self, _: Timer, keyed: &mut Keyed<i64, i64>) -> Result<(), BoxError> {
        keyed.state.take().filter(|sum| *sum != 13).map(drop).ok_or("unlucky".into())
    }
}

fn a_failing_step_or_timer_is_taken_back(server: &str) {
    on_site(server, 1, async |site| {
        let topology = Topology::new();
        topology.stream(site.numbers()).process("sums", Adding).to(site.url("out"), Json);
        let bad = site.named(&site.send("a=6 a=0 a=7 b=5 c=1").await[1]);
        let application = site.application(&topology).on_failure(site.dead_letters());
        assert_eq!(application.clone().finish(true).run().await.unwrap().dead_lettered, 2);

        let letters = site.read("dead").await;
        assert_eq!(site.rejected().await[0], bad);
        assert_says(&header(&letters[1], "cause"), "a timer of \"sums\" for the key \"a\"");
        assert_eq!(site.state(&["get", "sums", "a"]).output_for("").text(), "13\n");
        site.state(&["get", "sums", "b"]).output_for("").failed_with("has nothing");
        assert_eq!(application.finish(true).run().await.unwrap().dead_lettered, 0);
    });
}

/// Numbers, among them three messages that Kafka does not take with its stock settings.
fn numbers_and_misfits() -> Vec<Record> {
    let at = |millis| Record::new("misdated").with_timestamp(Timestamp::from_millis(millis));
    let mut records = Vec::from_iter((0..400).map(|number| Record::new(number.to_string())));
    records.insert(300, at(0));
    records.insert(200, at(Timestamp::now().as_millis() + 2 * 3_600_000));
    records.insert(100, Record::new(vec![b'x'; 2_000_000]));
    records
}

fn a_relay_to_kafka_loses_only_what_kafka_refuses(server: &str) {
    // Kafka holds no such messages, so there it only gets the dead letters.
    let source = if server == kafka_url() { sqlite_url() } else { server.to_owned() };
    on_site(&source, 1, async |site| {
        let receipts = site.fixture.send(&site.name("in"), numbers_and_misfits()).await;
        let bad = [100, 201, 302].map(|place| site.named(&receipts[place]));
        let from = site.url("in?until=end");
        for (run, guarantee) in [&[][..], &["--exactly-once"]].into_iter().enumerate() {
            let (to, group) = (fresh_url(&kafka_url()), site.name(&run.to_string()));
            let letters =
                fresh_url(&if guarantee.is_empty() { server.to_owned() } else { kafka_url() });
            let relay = |policy: &[&str]| {
                sea(&["relay", &from, &to, "--group", &group])
                    .args(guarantee)
                    .args(policy)
                    .output_for("")
            };
            if !guarantee.is_empty() {
                relay(&[]).failed_with(&bad[0]);
            }
            relay(&["--dead-letter", &letters]).text();

            let read = |url: &str, format| {
                sea(&["consume", url, "--until", "end", "--format", format]).output_for("").text()
            };
            assert_eq!(read(&to, "raw"), numbered_lines(0..400));
            let mut consumer = consumer(&format!("{letters}?until=end")).await.unwrap();
            let mut named = Vec::new();
            while let Some(letter) = consumer.next().await.unwrap() {
                named.push(header(&letter, "origin.sequence"));
            }
            named.sort_by_key(|sequence| sequence.parse::<Sequence>().unwrap());
            assert_eq!(
                named,
                [100, 201, 302].map(|place| receipts[place].sequence().unwrap().to_string())
            );
        }
    });
}

#[test]
fn a_letter_that_was_too_large_or_misdated_is_redriven_as_it_first_was() {
    let server = sqlite_url();
    on_site(&server, 1, async |site| {
        site.fixture.send(&site.name("in"), numbers_and_misfits()).await;
        let (to, letters) = (fresh_url(&kafka_url()), fresh_url(&kafka_url()));
        let from = site.url(&format!("in?until=end&dead_letter={letters}"));
        sea(&["relay", &from, &to, "--group", "g", "--exactly-once"]).output_for("").text();
        assert_eq!(
            sea(&["redrive", &letters, &sqlite_url()]).output_for("").text(),
            "0 sent back\n"
        );
        assert_eq!(sea(&["redrive", &letters, &server]).output_for("").text(), "3 sent back\n");
        let messages = site.read("in").await;
        let whole = |place: usize| {
            (messages[place].payload(), messages[place].timestamp(), messages[place].headers())
        };
        assert!([403, 404, 405].map(whole) == [100, 201, 302].map(whole));
    });
}

#[test]
fn a_result_or_a_row_that_kafka_refuses_fails_its_record_alone() {
    let server = kafka_url();
    on_site(&server, 2, async |site| {
        let topology = Topology::new();
        let ahead = Timestamp::from_millis(Timestamp::now().as_millis() + 2 * 3_600_000);
        let numbers = topology.stream(
            site.numbers().timestamp(move |n| if *n == 3 { ahead } else { Timestamp::now() }),
        );
        numbers.count("counts").to(site.url("counts"), Json);
        let padding = |wanted| move |n| "x".repeat(if n == wanted { 2_000_000 } else { 1 });
        numbers.map(padding(1)).to(site.url("out"), Text);
        _ = numbers.map(padding(2)).to_table("rows");
        let good = ["a=0"; 50].join(" ");
        let receipts = site.send(&format!("{good} a=1 {good} a=2 {good} a=3 {good}")).await;

        soon(site.application(&topology).on_failure(site.dead_letters()).run()).await.unwrap();
        assert_eq!(site.rejected().await, [50, 101, 152].map(|place| site.named(&receipts[place])));
        let counts = Vec::from_iter((1..=200).map(|count| format!("a={count}"))).join(" ");
        assert_eq!((site.all("counts").await, site.read("out").await.len()), (counts, 200));
    });
}

fn a_relay_is_stepped_over_one_message(server: &str) {
    on_site(server, 1, async |site| {
        let receipts = site.send("a=1 a=bad a=3").await;
        for guarantee in ["at-least-once", "exactly-once"] {
            let from = site
                .url(&format!("in?until=end&guarantee={guarantee}&group={}", site.name(guarantee)));
            let relay = Processor::new()
                .input(&from)
                .output(site.url(guarantee))
                .shutdown_on(CancellationToken::new());
            let run = || {
                relay.clone().run_typed(Json, async |_: Option<u8>, message, out| {
                    out.send(message);
                    Ok(())
                })
            };
            assert_says(&run().await.unwrap_err().to_string(), &site.named(&receipts[1]));
            let skip = |place: usize, consent: &[&str]| {
                let sequence = receipts[place].sequence().unwrap().to_string();
                sea(&["skip", &from, &site.url(guarantee), "--sequence", &sequence])
                    .args(consent)
                    .output_for("")
            };
            skip(1, &[]).failed_with("--yes");
            skip(2, &["--yes"]).failed_with("only the next message");
            skip(1, &["--yes"]).text();
            run().await.unwrap();
            assert_eq!(site.all(guarantee).await, "a=1 a=3");
        }
    });
}

#[test]
fn an_outage_is_never_a_bad_record() {
    let server = sqlite_url();
    on_site(&server, 1, async |site| {
        site.send("a=1 a=2").await;
        let (faults, down) = (Faults::new(), || Error::new(ErrorKind::Unavailable, "down"));
        let output = faults.wrap(&SeaStreamer::connect(&site.url("out")).await.unwrap());
        let registry = Registry::default()
            .register("flaky", move |_: StreamUrl| std::future::ready(Ok(output.clone())));
        (0..5).for_each(|_| faults.once(Call::Transaction, Fault::Fail(down())));
        let calls = std::cell::Cell::new(0);
        let summary = Processor::new()
            .registry(registry)
            .input(site.url("in?until=end&group=g&guarantee=exactly-once&on_failure=skip"))
            .output("flaky://server")
            .backoff(Duration::ZERO, Duration::ZERO)
            .shutdown_on(CancellationToken::new())
            .run(async |message, out| {
                out.send(message);
                match calls.replace(calls.get() + 1) {
                    ..10 => Err(down().into()),
                    10..20 => Err(Failure::outage("the database is down")),
                    _ => Ok(()),
                }
            });
        assert_eq!((summary.await.unwrap().skipped, faults.injected()), (0, 5));
        assert_eq!(site.all("out").await, "a=1 a=2");
    });
}

#[test]
fn a_relay_that_fails_on_its_first_message_gives_no_programmers_advice() {
    let (from, to) = (fresh_url(&sqlite_url()), fresh_url(&kafka_url()));
    sea(&["produce", &from]).output_for(vec![b'x'; 2_000_000]).text();
    let relay = |policy| {
        sea(&["relay", &from, &to, "-g", "g", "--until", "end", "--on-failure", policy])
            .output_for("")
    };
    assert!(!relay("stop").failed_with("message 0 of shard 0").stderr.contains("ack()"));
    relay("skip").text();
    assert_eq!(lag(&from, "g"), 0);
}

#[test]
fn a_policy_in_the_url_that_cannot_work_is_refused() {
    let server = sqlite_url();
    let relay = |options: &str| {
        sea(&["relay", &format!("{server}/in?group=g&{options}"), &format!("{server}/out")])
            .output_for("")
    };
    relay("on_failure=retry").failed_with("is not one of stop, skip");
    relay(&format!("on_failure=skip&dead_letter={server}/dead")).failed_with("not both");
    relay(&format!("dead_letter={server}/in")).failed_with("also an input");
    relay(&format!("retry={server}/again")).failed_with("retry_delays=");
    relay("retry=stdio:///again&retry_delays=1s").failed_with("a server that keeps messages");
}
