//! Inputs that get more shards.

use super::*;

on_each_server!(
    the_state_follows_from_one_shard_to_two_and_to_eight,
    a_stream_that_has_grown_twice_is_followed_and_replayed_in_order,
    a_stream_is_altered_only_with_consent,
    a_running_relay_takes_up_new_shards,
);

fn keys(value: impl Fn(i64) -> i64) -> String {
    Vec::from_iter((10..50).map(|key| format!("{key}={}", value(key)))).join(" ")
}

fn the_state_follows_from_one_shard_to_two_and_to_eight(server: &str) {
    on_site(server, 1, async |site| {
        let topology = Topology::new();
        let numbers = topology.stream(site.numbers());
        numbers.reduce("digits", |a, b| 10 * a + b).to(site.url("out"), Json);
        numbers.key_by(|n| n.to_string()).count("counts").to(site.url("counts"), Json);
        site.send(&keys(|_| 1)).await;
        site.run(&topology).await;
        for (shards, digit) in [(2, 2), (8, 4)] {
            // These are still unread when their keys move.
            site.send(&keys(|_| digit)).await;
            site.grow("in", shards).await;
            site.send(&keys(|_| digit + 1)).await;
            assert_eq!(site.application(&topology).check().await.unwrap().len(), 1);
            site.run(&topology).await;
        }
        assert_eq!((site.last("out").await, site.read("out").await.len()), (keys(|_| 12345), 200));
        assert_eq!(site.last("counts").await, "1=40 2=40 3=40 4=40 5=40");
        let stores = site.state(&["list", "--json"]).output_for("").text();
        for (store, rows) in stores.lines().zip([5, 40]) {
            let store: serde_json::Value = serde_json::from_str(store).unwrap();
            assert_eq!([&store["tasks"], &store["rows"]], [8, rows]);
        }
    });
}

fn a_stream_that_has_grown_twice_is_followed_and_replayed_in_order(server: &str) {
    on_site(server, 2, async |site| {
        let topology = Topology::new();
        topology
            .stream(site.numbers())
            .reduce("digits", |a, b| 10 * a + b)
            .to(site.url("out"), Json);
        site.send(&keys(|_| 1)).await;
        site.run(&topology).await;
        for (shards, digit) in [(4, 2), (12, 3)] {
            site.grow("in", shards).await;
            site.send(&keys(|_| digit)).await;
        }
        for _ in 0..2 {
            site.run(&topology).await;
            assert_eq!(site.last("out").await, keys(|_| 123));
            site.application(&topology).reset(Position::Earliest).await.unwrap();
        }
    });
}

#[test]
fn keys_that_a_producer_places_itself_are_counted_and_warned_of() {
    on_site(&sqlite_url(), 2, async |site| {
        let placed = || (10..50).map(|key| record(&format!("{key}=1")).with_shard(key % 2));
        site.fixture.send(&site.name("in"), placed().chain(placed())).await;
        site.run(&site.summing()).await;
        assert_eq!(site.last("out").await, keys(|_| 2));
        assert_eq!(site.fixture.log().matches("whose usual shard").count(), 1);
    });
}

#[test]
fn a_signal_ends_a_start_that_waits_to_split() {
    on_site(&sqlite_url(), 2, async |site| {
        let input = site.url(&format!(
            "in?group=g&until=end&settle=1h&state_dir={}",
            site.disk.path().display()
        ));
        let start = || worker(&["table", &input, &site.url("out")]).start();
        start().finish().text();
        site.grow("in", 4).await;
        let instance = start();
        wait_until(|| instance.stderr().contains("pauses to split"));
        instance.signal(rustix::process::Signal::TERM);
        instance.finish().text();
    });
}

#[test]
fn a_version_that_ran_on_one_shard_can_be_rolled_back_to_on_more() {
    on_site(&sqlite_url(), 1, async |site| {
        let version = |stores: &[&str]| {
            let topology = Topology::new();
            let all = topology.stream(site.numbers()).key_by(|_| "all");
            stores.iter().for_each(|store| all.count(store).to(site.url(store), Json));
            topology
        };
        for (shards, stores) in [(1, &["old"][..]), (2, &["old", "new"]), (2, &["old"])] {
            site.grow("in", shards).await;
            site.send("a=1").await;
            site.run(&version(stores)).await;
        }
        assert_eq!(site.all("old").await, "all=1 all=2 all=3");
    });
}

#[test]
fn a_count_that_is_no_multiple_is_refused_and_the_remedy_keeps_the_state() {
    let server = sqlite_url();
    on_site(&server, 2, async |site| {
        site.send(&keys(|_| 1)).await;
        site.run(&site.summing()).await;
        site.grow("in", 3).await;
        site.send(&keys(|_| 10)).await;
        assert_says(
            &site.refusal(&site.summing()).await,
            "give it 4 with `sea-streamer stream alter`",
        );

        site.grow("in", 4).await;
        assert_says(&site.refusal(&site.summing()).await, "whose state is in shard");
        let lenient = site.application(&site.summing()).on_failure(site.dead_letters());
        assert!(lenient.run().await.unwrap().dead_lettered > 0);
        sea(&["redrive", &site.url("dead"), &server]).output_for("").text();
        site.run(&site.summing()).await;
        assert_eq!(site.last("out").await, keys(|_| 11));
    });
}

#[test]
fn joined_inputs_have_to_grow_alike() {
    on_site(&sqlite_url(), 2, async |site| {
        site.fixture
            .create_stream(&site.name("prices"), StreamOptions::new().shards(2))
            .await
            .unwrap();
        site.fixture.send(&site.name("prices"), keys(|key| key).split(' ').map(record)).await;
        let topology = Topology::new();
        let prices = topology.table("prices", Source::<i64>::new(site.url("prices"), Json));
        topology
            .stream(site.numbers())
            .join(&prices, |amount, price| amount * price)
            .to(site.url("out"), Json);
        site.run(&topology).await;

        site.grow("in", 4).await;
        site.send(&keys(|_| 2)).await;
        assert_says(&site.refusal(&topology).await, "stream alter");
        site.grow("prices", 4).await;
        site.run(&topology).await;
        assert_eq!(site.all("out").await, keys(|key| 2 * key));
    });
}

#[test]
fn kafkas_own_tool_grows_a_topic_under_a_running_application() {
    on_site(&kafka_url(), 2, async |site| {
        let stop = CancellationToken::new();
        let endless = site.application(&site.summing()).input_options(ConsumerOptions::new());
        let running = tokio::spawn(endless.shutdown_on(stop.clone()).run());
        let add = async |sum: i64| {
            site.send(&keys(|_| 1)).await;
            eventually(async || site.last("out").await == keys(|_| sum)).await;
        };
        site.fixture.create_stream(&site.name("out"), StreamOptions::new()).await.ok();
        add(1).await;
        let alter = ["--alter", "--topic", &site.name("in"), "--partitions", "6"];
        kafka_tool("TopicCommand", &alter).output_for("").text();
        site.fixture.logs("have been split").await;
        add(2).await;
        stop.cancel();
        running.await.unwrap().unwrap();
    });
}

fn a_stream_is_altered_only_with_consent(server: &str) {
    on_site(server, 1, async |site| {
        site.send("a=1").await;
        let alter = |changes: &[&str]| {
            sea(&["stream", "alter", &site.url("in"), "--json"]).args(changes).output_for("")
        };
        let describe = async || {
            let info = site.fixture.describe_stream(&site.name("in")).await.unwrap();
            (info.shards.len(), info.options.max_age.map(|age| age.as_secs() / 3600))
        };
        alter(&["--shards", "4"]).failed_with("--yes");
        assert_eq!(describe().await.0, 1);
        alter(&["--shards", "4", "--max-age", "2h", "--yes"]).json();
        eventually(async || describe().await == (4, Some(2))).await;
        alter(&["--shards", "2", "--yes"]).failed_with("cannot have fewer");
        alter(&["--max-age", "none", "--yes"]).json();
        eventually(async || describe().await == (4, None)).await;
        assert_eq!(site.all("in").await, "a=1");
    });
}

fn a_running_relay_takes_up_new_shards(server: &str) {
    on_site(server, 1, async |site| {
        site.fixture.create_stream(&site.name("out"), StreamOptions::new()).await.unwrap();
        let _relay = sea(&[
            "relay",
            &site.url("in"),
            &site.url("out"),
            "--group",
            &site.group,
            "--exactly-once",
        ])
        .start();
        for (shards, value) in [(1, 1), (4, 2)] {
            site.grow("in", shards).await;
            site.send(&keys(|_| value)).await;
            eventually(async || site.last("out").await == keys(|_| value)).await;
        }
        assert_eq!(site.read("out").await.len(), 80);
    });
}
