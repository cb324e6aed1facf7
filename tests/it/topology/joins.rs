//! Joins by foreign key, as of a time, and of windows.

use std::collections::BTreeMap;

use sea_streamer::{codec::*, topology::*, *};

use super::{at, ms, shown, text};
use crate::{
    support::*,
    years::{Site, on_site},
};

on_each_server!(a_foreign_key_join_ends_equal_to_its_tables);

/// An order's value is its customer's key, or 0 for none.
fn orders(site: &Site, topology: Topology, is_joined: bool) -> Topology {
    let orders = topology.table("orders", site.numbers());
    let customers = topology.table("customers", Source::<i64>::new(site.url("customers"), Json));
    if is_joined {
        orders
            .join_foreign("inner", &customers, |&customer| customer, |a, b| (a, b))
            .to(site.url("inner"), Json);
        let customer = |&customer: &i64| (customer > 0).then_some(customer);
        orders
            .left_join_foreign("left", &customers, customer, |a, b| (a, b))
            .to(site.url("left"), Json);
    }
    orders.filter(|_| false).to(site.url("none"), Json);
    topology
}

#[derive(Default)]
struct Tables([BTreeMap<i64, i64>; 2]);

impl Tables {
    async fn change(
        &mut self,
        site: &Site<'_>,
        table: usize,
        changes: impl IntoIterator<Item = (i64, Option<i64>)>,
    ) {
        let record = |(key, value): (i64, Option<i64>)| {
            self.0[table].remove(&key);
            self.0[table].extend(value.map(|value| (key, value)));
            value
                .map_or(Record::tombstone(), |value| Record::new(value.to_string()))
                .with_key(key.to_string())
        };
        let records: Vec<_> = changes.into_iter().map(record).collect();
        site.fixture.send(&site.name(["in", "customers"][table]), records).await;
    }

    async fn shuffle(&mut self, site: &Site<'_>, random: &mut fastrand::Rng) {
        for (table, keys, values) in [(0, 40, 8), (1, 7, 99), (0, 40, 8)] {
            let change =
                |_| (random.i64(1..keys), (random.u8(..5) > 0).then(|| random.i64(0..values)));
            self.change(site, table, (0..3 * keys).map(change).collect::<Vec<_>>()).await;
        }
    }

    async fn check(&self, site: &Site<'_>) {
        let joined = self.0[0].iter().map(|(order, customer)| {
            (order.to_string(), (*customer, self.0[1].get(customer).copied()))
        });
        for name in ["inner", "left"] {
            let mut found = BTreeMap::new();
            for message in site.read(name).await {
                let key = String::from_key(message.key().unwrap()).unwrap();
                found.remove(&key);
                found.extend(
                    message.payload().map(|row| (key, serde_json::from_slice(row).unwrap())),
                );
            }
            let expected = BTreeMap::from_iter(
                joined.clone().filter(|(_, (_, row))| name == "left" || row.is_some()),
            );
            assert!(expected.len() > 5 && found == expected, "{name}: {found:?}, not {expected:?}");
        }
    }
}

fn a_foreign_key_join_ends_equal_to_its_tables(server: &str) {
    on_site(server, 3, async |site| {
        site.fixture
            .create_stream(&site.name("customers"), StreamOptions::new().shards(2))
            .await
            .unwrap();
        let (mut tables, mut random) = (Tables::default(), fastrand::Rng::with_seed(1));
        for _ in 0..2 {
            tables.shuffle(site, &mut random).await;
            site.run(&orders(site, Topology::new(), true)).await;
            tables.check(site).await;
        }
    });
}

#[test]
fn a_foreign_key_join_is_added_split_and_purged() {
    on_site(&sqlite_url(), 2, async |site| {
        site.fixture
            .create_stream(&site.name("customers"), StreamOptions::new().shards(2))
            .await
            .unwrap();
        let (mut tables, mut random) = (Tables::default(), fastrand::Rng::with_seed(2));
        tables.shuffle(site, &mut random).await;
        site.run(&orders(site, Topology::new(), false)).await;
        site.run(&orders(site, Topology::new(), true)).await;
        tables.check(site).await;

        site.grow("in", 4).await;
        tables.change(site, 0, (100..1100).map(|order| (order, Some(1)))).await;
        site.run(&orders(site, Topology::new(), true)).await;
        for customer in [Some(5), None, Some(6)] {
            tables.shuffle(site, &mut random).await;
            tables.change(site, 1, [(1, customer)]).await;
            site.run(&orders(site, Topology::new(), true)).await;
            tables.check(site).await;
        }

        let without = Topology::new();
        ["inner", "left"].iter().for_each(|name| without.purge(name));
        site.run(&orders(site, without, false)).await;
        let stores = site.state(&["list", "--json"]).output_for("").text();
        assert_eq!(stores.lines().count(), 2, "{stores}");
    });
}

#[test]
fn one_bad_pair_among_many_keeps_no_other_from_its_update() {
    on_site(&sqlite_url(), 1, async |site| {
        let topology = Topology::new();
        let customers =
            topology.table("customers", Source::<i64>::new(site.url("customers"), Json));
        let orders = topology.table("orders", site.numbers());
        orders
            .join_foreign("shares", &customers, |_| 1, |order, budget| budget / (order - 300))
            .to(site.url("out"), Json);
        site.fixture.create_stream(&site.name("customers"), StreamOptions::new()).await.unwrap();
        Tables::default().change(site, 0, (0..600).map(|order| (order, Some(order)))).await;
        site.run(&topology).await;
        site.fixture.send(&site.name("customers"), [Record::new("1000").with_key("1")]).await;
        let summary = site.application(&topology).on_failure(OnFailure::Skip).run().await.unwrap();
        assert_eq!((summary.emitted, summary.skipped), (599, 1));
    });
}

#[test]
fn a_failed_result_leaves_the_index_true_and_is_not_sent_again() {
    for shards in [1, 2] {
        on_site(&sqlite_url(), shards, async |site| {
            site.fixture
                .create_stream(&site.name("customers"), StreamOptions::new())
                .await
                .unwrap();
            site.fixture.create_stream(&site.name("out"), StreamOptions::new()).await.unwrap();
            let topology = Topology::new();
            let customers =
                topology.table("customers", Source::<i64>::new(site.url("customers"), Json));
            // An order's tens are its customer. The join fails where its units equal the customer's value.
            let orders = topology.table("orders", site.numbers());
            let join =
                |order: i64, value| if order % 10 == value { panic!("a bad pair") } else { value };
            let checked = |value: i64| if value == 13 { panic!("unlucky") } else { value };
            orders
                .join_foreign("joined", &customers, |order| order / 10, join)
                .map(checked)
                .to(site.url("out"), Json);
            let mut tables = Tables::default();
            let mut after = async |table, changes: &[(i64, i64)]| {
                tables
                    .change(site, table, changes.iter().map(|&(key, value)| (key, Some(value))))
                    .await;
                let summary = site
                    .application(&topology)
                    .on_failure(site.dead_letters())
                    .run()
                    .await
                    .unwrap();
                (site.last("out").await, summary.dead_lettered)
            };
            after(0, &[(1, 11), (2, 12)]).await;
            assert_eq!(after(1, &[(1, 2), (2, 3)]).await, ("1=2".into(), 1));
            assert_eq!(after(0, &[(5, 15), (1, 23)]).await, ("1=2 5=2".into(), 1));
            assert_eq!(after(1, &[(1, 13)]).await, ("1=2 5=2".into(), 2));
            let expected = ("1=50 2=40 5=40".to_owned(), 0);
            assert_eq!(after(1, &[(1, 40), (2, 50)]).await, expected);
            assert!(
                site.read("dead")
                    .await
                    .iter()
                    .all(|letter| letter.header("sea-streamer.holds").is_some())
            );
        });
    }
}

#[test]
fn no_copy_of_a_row_outlives_it_after_a_failure_or_a_change_of_function() {
    on_site(&sqlite_url(), 2, async |site| {
        site.fixture.create_stream(&site.name("customers"), StreamOptions::new()).await.unwrap();
        let version = |factor: i64| {
            let topology = Topology::new();
            let customers =
                topology.table("customers", Source::<i64>::new(site.url("customers"), Json));
            let orders = topology.table("orders", site.numbers());
            orders
                .left_join_foreign("joined", &customers, move |_| Some(factor), |a, _| a)
                .to(site.url("joined"), Json);
            let checked = |top: Vec<i64>| if top.contains(&13) { panic!("unlucky") } else { top };
            orders
                .top("top", 1, move |_| factor, move |n| n * factor)
                .to_stream()
                .map(checked)
                .to(site.url("top"), Json);
            topology
        };
        let mut tables = Tables::default();
        for (factor, table, changes) in [
            (1, 0, &[(1, Some(20))][..]),
            (1, 0, &[(2, Some(13)), (3, Some(5))]),
            (1, 0, &[(1, None)]),
            (2, 0, &[(2, None), (3, Some(6))]),
            (2, 0, &[(3, None)]),
            (2, 1, &[(1, Some(1)), (2, Some(2))]),
        ] {
            tables.change(site, table, changes.iter().copied()).await;
            site.application(&version(factor)).on_failure(OnFailure::Skip).run().await.unwrap();
        }
        for store in
            StoredState::new(&SeaStreamer::connect(site.server).await.unwrap(), &site.group)
                .stores()
                .await
                .unwrap()
        {
            assert_eq!(
                store.rows,
                if ["customers", "joined#index"].contains(&&*store.name) { 2 } else { 0 },
                "{}",
                store.name
            );
        }
    });
}

#[test]
fn an_as_of_join_waits_for_updates_and_counts_what_is_too_old() {
    let topology = Topology::new();
    let rates = topology.versioned_table("rates", text("stdio:///rates"), ms(100));
    let orders = topology.stream(text("stdio:///orders")).sort_within("orders", ms(10));
    orders
        .left_join_as_of(&rates, |_, rate| rate.unwrap_or("none".into()))
        .to("stdio:///out", Text);
    let mut driver = TestDriver::new(&topology).unwrap();
    let deletion = Record::tombstone().with_key("b").with_timestamp(Timestamp::from_millis(30));
    for (stream, record) in [
        ("rates", at("a", "first", 0)),
        ("rates", at("b", "gone", 0)),
        ("orders", at("a", "", 20).with_header("kept", "1")),
        ("rates", deletion),
        ("rates", at("a", "second", 20)),
        ("orders", at("a", "", 19)),
        ("rates", at("a", "third", 200)),
        ("rates", at("a", "too old", 99)),
        ("orders", at("a", "", 100)),
        ("orders", at("a", "", 99)),
        ("orders", at("b", "", 10)),
    ] {
        driver.send(stream, record).unwrap();
    }
    let results = driver.receive("out").unwrap();
    assert_eq!(
        shown(&results),
        ["a first 19", "a second 20", "a second 100", "a none 99", "b none 10"]
    );
    assert_eq!((results[1].header("kept"), driver.summary().late), (Some(&b"1"[..]), 3));
    assert_eq!(driver.get("rates", "a").unwrap(), Some("third".to_owned()));
}

#[test]
fn versions_beyond_the_history_are_deleted_on_the_server() {
    on_site(&sqlite_url(), 1, async |site| {
        let topology = Topology::new();
        topology
            .versioned_table("rates", site.numbers(), ms(10))
            .latest()
            .to(site.url("out"), Json);
        let deletion = Record::tombstone().with_key("b").with_timestamp(Timestamp::from_millis(1));
        site.fixture
            .send(
                &site.name("in"),
                [at("b", "1", 0), deletion]
                    .into_iter()
                    .chain((1..=100).map(|time| at("a", "1", time))),
            )
            .await;
        site.run(&topology).await;
        let state =
            StoredState::new(&SeaStreamer::connect(site.server).await.unwrap(), &site.group);
        let times =
            state.get("rates", b"a").await.unwrap().into_iter().map(|it| it.timestamp.as_millis());
        assert_eq!((times.min(), state.get("rates", b"b").await.unwrap().len()), (Some(89), 0));
    });
}

#[test]
fn windows_are_joined_at_their_close_or_at_each_update() {
    for (on_close, expected) in [
        (true, &["k@0..10 2+1 8", "l@0..10 0+1 3", "k@10..20 1+0 12"][..]),
        (
            false,
            &[
                "k@0..10 1+0 1",
                "k@0..10 2+0 2",
                "l@0..10 0+1 3",
                "k@10..20 1+0 12",
                "k@0..10 2+1 8",
            ],
        ),
    ] {
        let (topology, windows) = (Topology::new(), Windows::tumbling(ms(10)));
        let windows = if on_close { windows.emit_on_close() } else { windows };
        let left = topology.stream(text("stdio:///a")).windowed(windows).count("left");
        let right =
            topology.stream(text("stdio:///b")).windowed(windows.grace(ms(5))).count("right");
        let both = left.outer_join_windows("both", &right, |a, b| {
            format!("{}+{}", a.unwrap_or(0), b.unwrap_or(0))
        });
        both.to("stdio:///out", Text);
        left.left_join_windows("lefts", &right, |a, _| a).to("stdio:///lefts", Json);
        let mut driver = TestDriver::new(&topology).unwrap();
        for (stream, key, time) in
            [("a", "k", 1), ("a", "k", 2), ("b", "l", 3), ("a", "k", 12), ("b", "k", 8)]
        {
            driver.send(stream, at(key, "", time)).unwrap();
        }
        driver.finish().unwrap();
        assert_eq!(shown(&driver.receive("out").unwrap()), expected);
        assert_eq!(driver.receive("lefts").unwrap().len(), expected.len() - 1);

        _ = left.join_windows(
            "unlike",
            &topology.stream(text("stdio:///c")).sessions(ms(10)).count("c"),
            |a, _| a,
        );
        assert!(
            TestDriver::new(&topology)
                .unwrap_err()
                .to_string()
                .contains("of the same size and advance")
        );
    }
}

#[test]
fn a_join_of_windows_that_fails_leaves_no_row_behind() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
        fixture.send(&input, [at("k", "", 5), at("k", "", 15), at("k", "", 16)]).await;
        let (topology, windows) = (Topology::new(), Windows::tumbling(ms(10)).emit_on_close());
        let url = format!("{server}/{input}?until=end&finish=true&on_failure=skip");
        let windowed = topology.stream(text(url)).windowed(windows);
        windowed
            .count("left")
            .join_windows("both", &windowed.count("right"), |left, right| left + right)
            .try_map(|sum| if sum == 2 { Err("too few") } else { Ok(sum) })
            .to(format!("{server}/{out}"), Json);
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        assert_eq!(super::application(&topology, &group, &disk).run().await.unwrap().skipped, 1);

        let results = fixture.read_to_end(&out, ConsumerOptions::new()).await;
        assert_eq!(texts(&results), ["4"]);
        let state = StoredState::new(&SeaStreamer::connect(&server).await.unwrap(), &group);
        assert!(state.get("both", b"k").await.unwrap().is_empty());
    });
}
