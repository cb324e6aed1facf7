//! Deployments that change a topology, and their rollbacks.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::*;

on_each_server!(
    a_version_that_adds_a_store_can_be_rolled_back_and_says_what_that_store_has_missed,
    another_value_type_is_refused_before_any_write_unless_it_is_migrated,
    a_table_that_is_derived_later_is_filled_and_catches_up_after_a_rollback,
    any_serde_value_comes_back,
);

fn a_version_that_adds_a_store_can_be_rolled_back_and_says_what_that_store_has_missed(
    server: &str,
) {
    on_site(server, 2, async |site| {
        let (first, second) = (site.summing(), Topology::new());
        let numbers = second.stream(site.numbers());
        numbers.reduce("sums", |a, b| a + b).to(site.url("out"), Json);
        numbers.count("counts").to(site.url("counts"), Json);
        for topology in [&first, &second, &first] {
            site.send("a=1").await;
            site.run(topology).await;
        }
        site.send("a=1").await;
        let error = site.application(&second).run().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DataLoss);
        assert_says(&error.to_string(), "\"counts\" has missed the records");
        site.run(&second).await;
        assert_eq!(
            [site.all("out").await, site.all("counts").await],
            ["a=1 a=2 a=3 a=4", "a=1 a=2"]
        );
    });
}

fn another_value_type_is_refused_before_any_write_unless_it_is_migrated(server: &str) {
    on_site(server, 2, async |site| {
        let listing = |migrates: bool| {
            let topology = Topology::new();
            if migrates {
                topology.migrate("sums", 2, |sum: i64| sum.to_string());
            }
            let terms = topology.stream(site.numbers()).map(|n| n.to_string());
            terms.reduce("sums", |a, b| format!("{a}+{b}")).to(site.url("out"), Text);
            topology
        };
        site.send("a=1 a=2 c=9").await;
        site.run(&site.summing()).await;
        site.send("b=5 a=4").await;
        let before = site.state(&["export"]).output_for("").text();
        assert_says(&site.refusal(&listing(false)).await, "\"sums\" holds values of another type");
        let check = |topology| site.application(&topology).check();
        assert_says(&check(listing(false)).await.unwrap_err().to_string(), "Topology::migrate");
        assert_eq!(
            check(listing(true)).await.unwrap(),
            ["store \"sums\" is migrated to version 2"]
        );
        assert!(check(site.summing()).await.unwrap().is_empty());
        assert_eq!(site.state(&["export"]).output_for("").text(), before);

        site.run(&listing(true)).await;
        assert_says(&site.refusal(&site.summing()).await, "has been migrated to version 2");
        site.send("c=1").await;
        site.run(&listing(true)).await;
        assert_eq!(site.all("out").await, "a=1 a=3 a=3+4 b=5 c=9 c=9+1");
    });
}

fn a_table_that_is_derived_later_is_filled_and_catches_up_after_a_rollback(server: &str) {
    on_site(server, 2, async |site| {
        let version = |has_total: bool| {
            let topology = Topology::new();
            let table = topology.table("balances", site.numbers());
            table.to(site.url("out"), Json);
            if has_total {
                let total = table.group_by(|_| "all").reduce("total", |a, b| a + b, |a, b| a - b);
                total.to(site.url("total"), Json);
            }
            topology
        };
        site.send("a=100 b=100").await;
        site.run(&version(false)).await;
        site.send("c=5 a=1").await;
        site.run(&version(true)).await;
        assert_eq!(site.last("total").await, "all=106");

        site.send("a=20 d=3000 a=30").await;
        site.fixture.send(&site.name("in"), [Record::tombstone().with_key("b")]).await;
        site.run(&version(false)).await;
        site.run(&version(true)).await;
        assert_eq!(site.last("total").await, "all=3035");
        assert_eq!(site.all("out").await, "a=100 a=1 a=20 a=30 b=100 b=- c=5 d=3000");
    });
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Visit {
    From { address: IpAddr },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Awkward {
    visit: Visit,
    #[serde(flatten)]
    place: Place,
    by_pair: BTreeMap<String, (i8, char)>,
    #[serde(skip_serializing_if = "Option::is_none", default)]
    absent: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Exact {
    wide: (u128, i128),
    nested: [Option<Option<u8>>; 3],
    units: [Option<()>; 2],
    by_tuple: BTreeMap<(u8, bool), f32>,
}

fn any_serde_value_comes_back(server: &str) {
    on_site(server, 2, async |site| {
        let address = IpAddr::from([10, 0, 0, 1]);
        let by_pair = BTreeMap::from([("é".into(), (-1, 'ß'))]);
        let awkward = Awkward {
            visit: Visit::From { address },
            place: Place { address },
            by_pair,
            absent: None,
        };
        let (nested, by_tuple) =
            ([None, Some(None), Some(Some(0))], BTreeMap::from([((1, true), f32::INFINITY)]));
        let value = (
            awkward,
            Exact { wide: (u128::MAX, i128::MIN), nested, units: [None, Some(())], by_tuple },
        );

        let (topology, expected) = (Topology::new(), format!("{value:?}"));
        let values = topology.stream(site.numbers()).map(move |_| value.clone()).key_by(|_| "all");
        let first = values.reduce("first", |first, _| first);
        first.map(|value| format!("{value:?}")).to(site.url("out"), Text);
        for _ in 0..2 {
            site.send("a=1").await;
            site.run(&topology).await;
        }
        assert_eq!(texts(&site.read("out").await), [&expected; 2]);
    });
}

#[test]
fn a_store_is_renamed_retired_or_purged_only_on_purpose() {
    on_site(&sqlite_url(), 2, async |site| {
        let version = |declare: fn(&Topology), store: &str| {
            let topology = Topology::new();
            declare(&topology);
            let all = topology.stream(site.numbers()).key_by(|_| "all");
            all.reduce(store, |a, b| a + b).to(site.url("out"), Json);
            topology
        };
        let add = async |topology| {
            site.send("a=1").await;
            site.run(&topology).await;
            site.last("out").await
        };
        assert_eq!(add(version(|_| {}, "sums")).await, "all=1");
        assert_says(
            &site.refusal(&version(|_| {}, "totals")).await,
            "Topology::retire or Topology::rename",
        );
        assert_eq!(add(version(|it| it.rename("sums", "totals"), "totals")).await, "all=2");
        assert_eq!(site.state(&["get", "totals", "all"]).output_for("").text(), "2\n");
        assert_eq!(add(version(|_| {}, "sums")).await, "all=3");

        assert_eq!(add(version(|it| it.retire("sums"), "anew")).await, "all=1");
        assert_says(&site.state(&["list"]).output_for("").text(), "reduce (retired)");
        assert_eq!(add(version(|it| it.purge("sums"), "anew")).await, "all=2");
        assert!(!site.state(&["list"]).output_for("").text().contains("sums"));
        let streams = site.fixture.list_streams().await.unwrap();
        assert!(!streams.iter().any(|stream| stream.contains(".sums.")), "{streams:?}");
        assert_says(&site.refusal(&version(|_| {}, "sums")).await, "has been purged");
    });
}

#[test]
fn a_check_disturbs_no_running_instance() {
    for server in [sqlite_url(), redis_url(), kafka_url()] {
        on_site(&server, 2, async |site| {
            let stop = CancellationToken::new();
            let endless = site.application(&site.summing()).input_options(ConsumerOptions::new());
            let running = tokio::spawn(endless.shutdown_on(stop.clone()).run());
            for sum in 1..=2 {
                site.send("a=1").await;
                eventually(async || {
                    site.state(&["get", "sums", "a"]).output_for("").stdout
                        == format!("{sum}\n").as_bytes()
                })
                .await;
                assert!(site.application(&site.summing()).check().await.unwrap().is_empty());
            }
            stop.cancel();
            running.await.unwrap().unwrap();
            assert!(!site.fixture.log().contains("WARN"), "{}", site.fixture.log());
        });
    }
}
