//! Steps with maps, lists, expiry, other keys and periodic calls.

use std::collections::{BTreeMap, VecDeque};

use sea_streamer::{codec::*, topology::*, *};
use sea_streamer_testkit::eventually;

use super::{at, ms, shown, text};
use crate::{support::*, years::on_site};

const LIFETIME: i64 = 40;

/// Does what each number says to its collections, and emits all that it then sees.
struct Script {
    map: MapState<i64, i64>,
    list: ListState<i64>,
}

impl Step<i64> for Script {
    type State = i64;
    type Output = String;

    fn on_record(
        &self,
        order: Option<i64>,
        keyed: &mut Keyed<i64, String>,
    ) -> Result<(), BoxError> {
        let (Self { map, list }, order) = (self, order.ok_or("a tombstone")?);
        let (number, mut popped) = (order / 100, None);
        match order % 100 {
            0..40 => map.insert(keyed, &(number - 5), order)?,
            40..50 => map.remove(keyed, &(number - 5))?,
            50..80 => list.push(keyed, order)?,
            80..95 => popped = list.pop_front(keyed)?,
            95 => map.clear(keyed)?,
            96 => list.clear(keyed)?,
            _ => {}
        }
        let entries = (map.get(keyed, &0)?, map.range(keyed, -3..=3, 4)?);
        let values = (popped, list.len(keyed)?, list.range(keyed, 1..4)?);
        let calls = *keyed.state.insert(keyed.state.unwrap_or(0) + 1);
        keyed.emit(format!("{entries:?} {values:?} {calls}"));
        Ok(())
    }
}

#[derive(Default)]
struct Model {
    map: BTreeMap<i64, (i64, i64)>,
    list: VecDeque<(i64, i64)>,
    calls: (i64, i64),
}

impl Model {
    fn step(&mut self, order: i64, now: i64, lifetime: i64) -> String {
        let Self { map, list, calls } = self;
        map.retain(|_, (_, time)| now - *time < lifetime);
        list.retain(|(_, time)| now - *time < lifetime);
        *calls = (if now - calls.1 < lifetime { calls.0 + 1 } else { 1 }, now);
        let (number, mut popped) = (order / 100, None);
        match order % 100 {
            0..40 => _ = map.insert(number - 5, (order, now)),
            40..50 => _ = map.remove(&(number - 5)),
            50..80 => list.push_back((order, now)),
            80..95 => popped = list.pop_front().map(|it| it.0),
            95 => map.clear(),
            96 => list.clear(),
            _ => {}
        }
        let entries = (
            map.get(&0).map(|it| it.0),
            Vec::from_iter(map.range(-3..=3).map(|(key, it)| (key, it.0)).take(4)),
        );
        let values =
            (popped, list.len(), Vec::from_iter(list.iter().skip(1).take(3).map(|it| it.0)));
        format!("{entries:?} {values:?} {}", calls.0)
    }
}

fn scripted(source: Source<i64>, output: String, expires: bool) -> Topology {
    let (topology, lifetime) = (Topology::new(), ms(LIFETIME as u64));
    let script = topology.stream(source).process_with("script", |setup| {
        if !expires {
            return Script { map: setup.map("map"), list: setup.list("list") };
        }
        setup.expire_after(lifetime);
        Script {
            map: setup.expiring_map("map", lifetime),
            list: setup.expiring_list("list", lifetime),
        }
    });
    script.to(output, Text);
    topology
}

#[test]
fn collections_follow_their_model_through_restarts_and_more_shards() {
    for expires in [false, true] {
        on_site(&sqlite_url(), 1, async |site| {
            let topology = scripted(site.numbers(), site.url("out"), expires);
            let (mut random, mut models, mut expected) =
                (fastrand::Rng::with_seed(1), BTreeMap::<u8, Model>::new(), Vec::new());
            let mut now = 0;
            for shards in [1, 1, 2, 4] {
                if shards > 1 {
                    site.grow("in", shards).await;
                }
                let records = (0..700).map(|_| {
                    now += if random.u8(..100) == 0 { LIFETIME } else { random.i64(0..2) };
                    let (key, order) = (random.u8(..6), random.i64(0..1000));
                    let seen = models.entry(key).or_default().step(
                        order,
                        now,
                        if expires { LIFETIME } else { i64::MAX },
                    );
                    expected.push((key, format!("{key}={seen}")));
                    at(&key.to_string(), &order.to_string(), now)
                });
                site.fixture.send(&site.name("in"), records.collect::<Vec<_>>()).await;
                site.run(&topology).await;
            }
            expected.sort_by_key(|(key, _)| *key);
            assert!(
                site.all("out").await
                    == Vec::from_iter(expected.into_iter().map(|it| it.1)).join(" ")
            );

            let keys = (10..40).map(|key| at(&key.to_string(), "99", now + LIFETIME));
            site.fixture.send(&site.name("in"), keys).await;
            site.run(&topology).await;
            let stores =
                StoredState::new(&SeaStreamer::connect(site.server).await.unwrap(), &site.group)
                    .stores()
                    .await
                    .unwrap();
            let rows: Vec<_> = stores.iter().map(|store| store.rows).collect();
            assert_eq!(rows == [0, 0, 30], expires, "{stores:?}");
        });
    }
}

#[test]
fn a_collection_of_another_type_is_refused_before_anything_is_written() {
    struct Keeper<K, V>(MapState<K, V>, K, V);
    impl<K: OrderedKey + Send + Sync, V: Data> Step<i64> for Keeper<K, V> {
        type State = ();
        type Output = ();

        fn on_record(&self, _: Option<i64>, keyed: &mut Keyed<(), ()>) -> Result<(), BoxError> {
            Ok(self.0.insert(keyed, &self.1, self.2.clone())?)
        }
    }
    fn keeping<K: OrderedKey + Send + Sync, V: Data>(
        topology: Topology,
        source: Source<i64>,
        out: String,
        key: K,
        value: V,
    ) -> Topology {
        topology
            .stream(source)
            .process_with("step", |setup| Keeper(setup.map("map"), key, value))
            .to(out, Json);
        topology
    }
    on_site(&sqlite_url(), 1, async |site| {
        site.send("a=1").await;
        site.run(&keeping(Topology::new(), site.numbers(), site.url("out"), 1_u8, 1)).await;
        let refusal = site
            .refusal(&keeping(Topology::new(), site.numbers(), site.url("out"), 1_u16, 1))
            .await;
        assert!(
            refusal.contains("was map by u8") && refusal.contains("is now map by u16"),
            "{refusal}"
        );
        let refusal = site
            .refusal(&keeping(
                Topology::new(),
                site.numbers(),
                site.url("out"),
                1_u8,
                String::new(),
            ))
            .await;
        assert!(refusal.contains("\"map\" holds values of another type"), "{refusal}");
        let migrated = Topology::new();
        migrated.migrate("map", 2, |n: i32| n.to_string());
        site.run(&keeping(migrated, site.numbers(), site.url("out"), 1_u8, String::new())).await;
    });
}

/// Sends each value under itself as the key, and at each tick all its states, which it then forgets.
struct Reporter;

impl Step<String> for Reporter {
    type State = String;
    type Output = String;

    fn on_record(
        &self,
        value: Option<String>,
        keyed: &mut Keyed<String, String>,
    ) -> Result<(), BoxError> {
        keyed.send(TypedRecord::tombstone());
        let copy = TypedRecord::new("copy".into()).with_key(value.clone().unwrap_or_default());
        keyed.send(copy.with_timestamp(Timestamp::from_millis(77)).with_header("from", "step"));
        keyed.state = value;
        Ok(())
    }

    fn on_tick(&self, tick: &mut Tick<String, String>) -> Result<(), BoxError> {
        let mut last = None;
        while let Some((key, state)) = tick.states(last.as_deref(), 1)?.pop() {
            tick.send(TypedRecord::new(format!("report {state}")).with_key(key.clone()));
            tick.remove_state(&key)?;
            last = Some(key);
        }
        Ok(())
    }
}

fn reporting(input: String, output: String) -> Topology {
    let topology = Topology::new();
    let reports = topology.stream(text(input)).process_with("step", |setup| {
        setup.tick_every(ms(100));
        Reporter
    });
    reports.to(output, Text);
    topology
}

#[test]
fn a_step_sends_keys_times_headers_and_tombstones_and_ticks() {
    let mut driver =
        TestDriver::new(&reporting("stdio:///in".into(), "stdio:///out".into())).unwrap();
    driver.send("in", at("a", "x", 5).with_header("first", "1")).unwrap();
    let sent = driver.receive("out").unwrap();
    assert_eq!(shown(&sent), ["a - 5", "x copy 77"]);
    assert_eq!(Vec::from_iter(sent[1].headers().iter().map(Header::name)), ["first", "from"]);
    driver.send("in", at("b", "y", 6)).unwrap();
    driver.advance_clock(ms(99)).unwrap();
    assert_eq!(driver.receive("out").unwrap().len(), 2);
    driver.advance_clock(ms(1)).unwrap();
    driver.advance_clock(ms(500)).unwrap();
    assert_eq!(shown(&driver.receive("out").unwrap()), ["a report x 6", "b report y 6"]);

    let undeclared = Topology::new();
    undeclared.stream(text("stdio:///in")).process("step", Reporter).to("stdio:///out", Text);
    let error =
        TestDriver::new(&undeclared).unwrap().send("in", at("a", "x", 5)).unwrap_err().to_string();
    assert!(error.contains("StepSetup::changes_keys"), "{error}");
}

#[test]
fn every_task_ticks_while_its_input_is_silent() {
    on_site(&redis_url(), 3, async |site| {
        let (topology, stop) =
            (reporting(site.url("in"), site.url("out")), CancellationToken::new());
        site.send("a=1 b=2 c=3 d=4 e=5 f=6").await;
        let application = site
            .application(&topology)
            .input_options(ConsumerOptions::new())
            .shutdown_on(stop.clone());
        site.fixture.create_stream(&site.name("out"), StreamOptions::new()).await.unwrap();
        let running = tokio::spawn(application.run());
        eventually(async || site.read("out").await.len() == 18).await;
        stop.cancel();
        assert_eq!(soon(running).await.unwrap().unwrap().emitted, 18);
    });
}
