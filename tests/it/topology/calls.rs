//! The asynchronous operator.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use sea_streamer::{codec::*, topology::*, *};
use sea_streamer_testkit::eventually;

use super::{at, ms, shown};
use crate::{support::*, years::on_site};

on_each_server!(overlapping_calls_give_the_results_of_blocking_ones);

/// Emits each key's last value when the key has been quiet for a while.
struct Quiet;

impl Step<i64> for Quiet {
    type State = (i64, Timestamp);
    type Output = i64;

    fn on_record(
        &self,
        value: Option<i64>,
        keyed: &mut Keyed<Self::State, i64>,
    ) -> Result<(), BoxError> {
        let due = Timestamp::from_millis(keyed.meta().timestamp().as_millis() + 12);
        if let Some((_, earlier)) = keyed.state.replace((value.unwrap_or(0), due)) {
            keyed.cancel_timer(Timer::Event(earlier));
        }
        keyed.set_timer(Timer::Event(due));
        Ok(())
    }

    fn on_timer(&self, _: Timer, keyed: &mut Keyed<Self::State, i64>) -> Result<(), BoxError> {
        keyed.state.take().into_iter().for_each(|(value, _)| keyed.emit(value));
        Ok(())
    }
}

/// Has calls before and after state, timers, windows, a table's lookups and a repartitioning.
fn busy(url: impl Fn(&str) -> String, prefix: &str, overlaps: bool) -> Topology {
    let topology = Topology::new();
    let call = |stream: &Stream<i64>| match overlaps {
        true => stream.map_async(Calls::at_once(8), async |n| {
            tokio::time::sleep(ms(n as u64 * 7 % 4)).await;
            Ok(n + 1)
        }),
        false => stream.map(|n| n + 1),
    };
    let (numbers, rates) = (
        topology.stream(Source::new(url("in"), Json)),
        topology.table("rates", Source::<i64>::new(url("rates"), Json)),
    );
    let out = |name: &str| url(&format!("{prefix}-{name}"));
    let called = call(&numbers.flat_map(|n: i64| vec![n; n as usize % 3]));
    called
        .left_join(&rates, |n, rate| n * rate.unwrap_or(1))
        .merge(&numbers)
        .to(out("joined"), Json);
    call(&called.process("quiet", Quiet)).to(out("quiet"), Json);
    let windows = Windows::tumbling(ms(20)).emit_on_close();
    let sums = called.windowed(windows).reduce("sums", |a, b| a + b);
    sums.join_windows("both", &numbers.windowed(windows).count("counts"), |sum, count| {
        (sum, count)
    })
    .to(out("both"), Json);
    let regrouped = call(&sums.at_window_end())
        .key_by(|n| n % 2)
        .windowed(Windows::tumbling(ms(40)).emit_on_close());
    regrouped.reduce("totals", |a, b| a + b).to(out("totals"), Json);
    topology
}

fn overlapping_calls_give_the_results_of_blocking_ones(server: &str) {
    on_site(server, 2, async |site| {
        site.fixture
            .create_stream(&site.name("rates"), StreamOptions::new().shards(2))
            .await
            .unwrap();
        let (mut random, start) =
            (fastrand::Rng::with_seed(1), Timestamp::now().as_millis() - 10_000);
        let mut records = |count, step| {
            let record = |n: i64| {
                at(&random.u8(..8).to_string(), &random.u8(..).to_string(), start + n * step)
            };
            (0..count).map(record).collect::<Vec<_>>()
        };
        site.fixture.send(&site.name("in"), records(400, 2)).await;
        site.fixture.send(&site.name("rates"), records(100, 8)).await;
        for (prefix, overlaps) in [("blocking", false), ("overlapping", true)] {
            let application = site.application(&busy(|name| site.url(name), prefix, overlaps));
            let summary = application.group(site.name(prefix)).finish(true).run().await.unwrap();
            assert_eq!((summary.processed, summary.late), (500, 0));
        }
        for name in ["joined", "quiet", "both", "totals"] {
            let read = async |prefix| {
                let mut messages = site.read(&format!("{prefix}-{name}")).await;
                messages.sort_by_key(|message| message.key().map(<[u8]>::to_vec));
                shown(&messages)
            };
            let expected = read("blocking").await;
            assert!(expected.len() >= 30, "{name}");
            assert_eq!(read("overlapping").await, expected, "{name}");
        }
    });
}

#[test]
fn an_instance_makes_just_as_many_calls_at_once_as_it_may() {
    on_site(&sqlite_url(), 3, async |site| {
        let (topology, open, begun) =
            (Topology::new(), CancellationToken::new(), Arc::new(AtomicUsize::new(0)));
        let (gate, count, running, most) = (
            open.clone(),
            begun.clone(),
            Arc::new(AtomicUsize::new(0)),
            Arc::new(AtomicUsize::new(0)),
        );
        let peak = most.clone();
        let called = topology.stream(site.numbers()).map_async(Calls::at_once(20), move |n| {
            let (gate, running) = (gate.clone(), running.clone());
            count.fetch_add(1, SeqCst);
            peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            async move {
                gate.cancelled().await;
                running.fetch_sub(1, SeqCst);
                Ok(n)
            }
        });
        called.to(site.url("out"), Json);
        site.fixture.send_numbers(&site.name("in"), 0..500).await;
        let running = tokio::spawn(site.application(&topology).run());
        eventually(async || begun.load(SeqCst) >= 20).await;
        open.cancel();
        assert_eq!(soon(running).await.unwrap().unwrap().emitted, 500);
        assert_eq!((most.load(SeqCst), begun.load(SeqCst)), (20, 500));
    });
}

/// A call for 1 fails once, for 2 always, for 3 for good, and for 4 never ends. One for 5 outlasts the retries.
fn unreliable(numbers: &Stream<i64>) -> (Stream<i64>, Arc<[AtomicUsize; 7]>) {
    let tries = Arc::new([0; 7].map(AtomicUsize::new));
    let (counted, calls) =
        (tries.clone(), Calls::at_once(4).retries(1).timeout(ms(300)).backoff(ms(1), ms(1)));
    let called = numbers.map_async(calls, move |n| {
        let earlier = counted[n as usize % 7].fetch_add(1, SeqCst);
        async move {
            match (n, earlier) {
                (1, 0) | (2, _) => Err("no luck".into()),
                (3, _) => Err(Failure::permanent("no such thing")),
                (4, _) => std::future::pending().await,
                (5, 0..4) => Err(Failure::outage("it is down")),
                _ => Ok(n),
            }
        }
    });
    (called, tries)
}

#[test]
fn a_call_is_retried_and_then_follows_the_failure_policy() {
    on_site(&sqlite_url(), 1, async |site| {
        let topology = Topology::new();
        let (called, tries) = unreliable(&topology.stream(site.numbers()));
        called.to(site.url("out"), Json);
        let receipts = site.send("a=0 a=1 a=2 a=3 a=4 a=5 a=6").await;
        let summary =
            site.application(&topology).on_failure(site.dead_letters()).run().await.unwrap();
        assert_eq!((summary.processed, summary.dead_lettered), (4, 3));
        assert_eq!(site.all("out").await, "a=0 a=1 a=5 a=6");
        assert_eq!(
            site.rejected().await,
            Vec::from_iter(receipts[2..5].iter().map(|it| site.named(it)))
        );
        assert_eq!(tries.each_ref().map(|it| it.load(SeqCst)), [1, 2, 2, 1, 2, 5, 1]);
        assert!(site.fixture.log().contains("it took longer than 300ms"));
    });
}

#[test]
fn a_failed_call_takes_back_what_its_record_did_before() {
    on_site(&redis_url(), 1, async |site| {
        let topology = Topology::new();
        let numbers = topology.stream(site.numbers());
        numbers.to(site.url("copy"), Json);
        unreliable(&numbers.reduce("sums", |a, b| a + b).to_stream()).0.to(site.url("out"), Json);
        let receipts = site.send("a=10 a=-7 a=10 b=3 b=6").await;
        let error = site.refusal(&topology).await;
        assert!(error.contains(&site.named(&receipts[1])), "{error}");
        assert_eq!((site.all("out").await, site.all("copy").await), ("a=10".into(), "a=10".into()));

        let summary = site.application(&topology).on_failure(OnFailure::Skip).run().await.unwrap();
        assert_eq!((summary.processed, summary.skipped), (2, 2));
        assert_eq!(
            (site.all("out").await, site.all("copy").await),
            ("a=10 a=20 b=6".into(), "a=10 a=10 b=6".into())
        );
    });
}

#[test]
fn without_a_checkpoint_a_failed_call_stops_after_the_results_before_it() {
    on_site(&sqlite_url(), 1, async |site| {
        let topology = Topology::new();
        unreliable(&topology.stream(site.numbers())).0.to(site.url("out"), Json);
        site.send("a=0 a=6 a=3 a=0").await;
        let application = Application::new(&topology)
            .input_options(ConsumerOptions::new().from(Position::Earliest).until(Until::End));
        let error = application.shutdown_on(CancellationToken::new()).run().await.unwrap_err();
        assert!(format!("{error:#}").contains("no such thing"), "{error:#}");
        assert_eq!(site.all("out").await, "a=0 a=6");
    });
}

#[tokio::test]
async fn the_driver_makes_calls_within_a_runtime_too() {
    let topology = Topology::new();
    unreliable(&topology.stream(Source::new("stdio:///in", Json))).0.to("stdio:///out", Json);
    let mut driver = TestDriver::new(&topology).unwrap();
    driver.send("in", at("a", "1", 0)).unwrap();
    assert_eq!(shown(&driver.receive("out").unwrap()), ["a 1 0"]);
    assert!(
        format!("{:#}", driver.send("in", at("a", "2", 0)).unwrap_err())
            .contains("after 2 attempt(s): no luck")
    );
}
