//! Metrics, health, spans and trace context.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::LazyLock,
    time::Duration,
};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rustix::process::Signal;
use sea_streamer::{
    CancellationToken, ConsumerOptions, Guarantee, Health, OnFailure, Processor, ProducerOptions,
    Record, SeaStreamer, Status, Streamer, Timestamp,
    codec::{Json, Text},
    topology::{Application, Source, Topology, Windows},
};
use sea_streamer_testkit::{eventually, servers::KafkaCluster};

use crate::support::*;

on_each_server!(
    lag_and_buffers_show_while_the_program_is_stuck,
    an_exactly_once_processor_counts_its_work_and_carries_the_trace,
);

const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

/// The sum of a metric's series in which each of these texts ends a label.
fn sum(exposition: &str, name: &str, labels: &[&str]) -> f64 {
    let start = format!("sea_streamer_{name}{{");
    let is_wanted = |line: &&str| {
        line.starts_with(&start) && labels.iter().all(|label| line.contains(&format!("{label}\"")))
    };
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    exposition.lines().filter(is_wanted).map(value).sum()
}

/// All tests share the recorder, so each looks only at its own streams and groups.
fn recorded(server: &str, test: impl AsyncFnOnce(&Fixture, &PrometheusHandle)) {
    static METRICS: LazyLock<PrometheusHandle> =
        LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());
    let metrics = &*METRICS;
    with(server, async |fixture| test(fixture, metrics).await);
}

fn get(address: &str, path: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn the_example_serves_prometheus_metrics_and_a_readiness_probe() {
    let (input, output) = (fresh_url(&redis_url()), fresh_url(&sqlite_url()));
    sea(&["produce", &input]).output_for(b"tea\n\xff\ncoffee\n").text();
    let input = format!("{input}?group=shout");
    let process =
        example("monitored", &["--input", &input, "--output", &output, "--listen", "127.0.0.1:0"])
            .start();
    wait_until(|| process.stderr().contains('\n'));
    let address = process.stderr().lines().next().unwrap().replace("listening on ", "");

    wait_until(|| get(&address, "/ready").starts_with("HTTP/1.1 200"));
    wait_until(|| sum(&get(&address, "/metrics"), "commit_seconds_count", &[]) >= 2.0);
    let scraped = get(&address, "/metrics");
    for (name, label, expected) in [
        ("received_messages_total", "shout", 3),
        ("received_bytes_total", &redis_url(), 10),
        ("handler_seconds_count", "shout", 3),
        ("processed_messages_total", "shout", 2),
        ("skipped_messages_total", "shout", 1),
        ("errors_total", "handling", 1),
        ("sent_messages_total", ".db", 2),
        ("sent_bytes_total", ".db", 9),
    ] {
        assert_eq!(sum(&scraped, name, &[label]), f64::from(expected), "{name} in {scraped}");
    }
    assert!(scraped.contains("# HELP sea_streamer_sent_messages_total"));

    process.signal(Signal::TERM);
    let finished = process.finish();
    let warning = finished.stderr.lines().find(|line| line.contains("skipped")).unwrap();
    for field in [r#"processor{group="shout"}"#, r#" stream="stream"#, " shard=0"] {
        assert!(warning.contains(field), "{warning}");
    }
    assert_eq!(finished.code, Some(0));
}

fn lag_and_buffers_show_while_the_program_is_stuck(server: &str) {
    recorded(server, async |fixture, metrics| {
        let (stream, health) = (fixture.new_stream(1).await, Health::new());
        fixture.send_numbers(&stream, 0..100).await;
        let options = ConsumerOptions::new().group(unique_name("group")).health(&health);
        let mut consumer = fixture.reader(&stream, options).await;
        assert!(health.is_ready());
        for number in 0..30 {
            let message = consumer.next().await.unwrap().unwrap();
            if number < 20 {
                consumer.ack(&message);
            }
        }
        let now = |name| sum(&metrics.render(), name, &[&stream]);
        eventually(async || now("lag_messages") == 80.0 && now("unacked_messages") == 10.0).await;
        assert!(now("prefetched_bytes") > 0.0);
        assert_eq!([now("sent_messages_total"), now("received_messages_total")], [100.0, 30.0]);
        assert!(now("send_seconds_count") > 0.0 && now("send_buffer_bytes") == 0.0);

        consumer.close().await.unwrap();
        assert!(matches!(health.status(), Status::Stopped));
        eventually(async || now("lag_messages") + now("prefetched_bytes") == 0.0).await;
    });
}

fn an_exactly_once_processor_counts_its_work_and_carries_the_trace(server: &str) {
    recorded(server, async |fixture, metrics| {
        let [input, output, rejected] =
            [fixture.new_stream(1).await, fixture.new_stream(1).await, fixture.new_stream(1).await];
        let traced = |payload: &str, parent: &str| {
            Record::new(payload).with_header("traceparent", parent).with_header("tracestate", "a=1")
        };
        let records = [
            traced("new", PARENT),
            traced("copy", PARENT),
            traced("own", PARENT),
            traced("new", "nonsense"),
            traced("bad", PARENT),
        ];
        fixture.send(&input, records).await;
        let processor = Processor::new()
            .input(format!("{server}/{input}?until=end&group={input}"))
            .output(format!("{server}/{output}"))
            .guarantee(Guarantee::ExactlyOnce)
            .backoff(Duration::ZERO, Duration::ZERO)
            .on_failure(OnFailure::DeadLetter(format!("{server}/{rejected}")))
            .shutdown_on(CancellationToken::new());
        let run = processor.run(async |message, out| {
            match message.text()? {
                "new" => out.send("new"),
                "copy" => out.send(message),
                "own" => out.send(Record::new("own").with_header("traceparent", "ours")),
                _ => return Err("no".into()),
            }
            Ok(())
        });
        soon(run).await.unwrap();

        let scraped = metrics.render();
        assert_eq!(sum(&scraped, "dead_lettered_messages_total", &[&input]), 1.0);
        assert_eq!(sum(&scraped, "retries_total", &["handling", &input]), 2.0);
        assert_eq!(sum(&scraped, "sent_messages_total", &[&output]), 4.0);
        assert!(sum(&scraped, "commit_seconds_count", &["transaction", &input]) >= 1.0);

        let written = fixture.read_to_end(&output, ConsumerOptions::new()).await;
        let values: Vec<Vec<_>> = (written.iter())
            .map(|message| {
                message
                    .headers()
                    .iter()
                    .map(|header| str::from_utf8(header.value().unwrap()).unwrap())
                    .collect()
            })
            .collect();
        assert_eq!(values, [&[PARENT, "a=1"][..], &[PARENT, "a=1"], &["ours"], &[]]);
        let letters = fixture.read_to_end(&rejected, ConsumerOptions::new()).await;
        assert_eq!(letters[0].header("traceparent"), Some(PARENT.as_bytes()));
    });
}

#[test]
fn a_topology_shows_late_records_and_its_restore_and_carries_the_trace() {
    let server = sqlite_url();
    recorded(&server, async |fixture, metrics| {
        let (input, output) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
        let at = |millis| {
            Record::new("x")
                .with_key("k")
                .with_timestamp(Timestamp::from_millis(millis))
                .with_header("traceparent", PARENT)
        };
        fixture.send(&input, [at(5000), at(0)]).await;
        let topology = Topology::new();
        let windows = topology
            .stream(Source::new(format!("{server}/{input}"), Text))
            .windowed(Windows::tumbling(Duration::from_secs(1)));
        windows.count("counts").to(format!("{server}/{output}"), Json);

        let now = |name| sum(&metrics.render(), name, &[&input]);
        for (progress, disk) in ["late_messages_total", "restored_rows_total"]
            .map(|name| (name, tempfile::tempdir().unwrap()))
        {
            let (health, stop) = (Health::new(), CancellationToken::new());
            let application = Application::new(&topology).group(&input).state_dir(disk.path());
            let running = tokio::spawn(application.health(&health).shutdown_on(stop.clone()).run());
            eventually(async || health.is_ready()).await;
            assert_eq!(now("restoring_tasks"), 0.0);
            eventually(async || now(progress) > 0.0).await;
            stop.cancel();
            soon(running).await.unwrap().unwrap();
            assert!(matches!(health.status(), Status::Stopped));
        }
        assert_eq!([now("late_messages_total"), now("received_messages_total")], [1.0, 2.0]);
        let written = fixture.read_to_end(&output, ConsumerOptions::new()).await;
        assert_eq!(written[0].header("traceparent"), Some(PARENT.as_bytes()));
    });
}

#[test]
fn an_outage_shows_in_health_and_retries_until_it_ends() {
    let server = redis_url();
    recorded(&server, async |fixture, metrics| {
        let proxy = Proxy::to(server.rsplit(':').next().unwrap().parse().unwrap());
        let streamer =
            SeaStreamer::connect(&format!("redis://127.0.0.1:{}", proxy.port())).await.unwrap();
        let (stream, [reading, writing]) =
            (fixture.new_stream(1).await, [Health::new(), Health::new()]);
        let _consumer =
            streamer.consumer(&[&stream], ConsumerOptions::new().health(&reading)).await.unwrap();
        let producer =
            streamer.producer(&stream, ProducerOptions::new().health(&writing)).await.unwrap();
        assert!(reading.is_ready() && writing.is_ready());

        proxy.cut_next_replies(usize::MAX);
        producer.send("tea").await.unwrap();
        let is_degraded = |health: &Health| matches!(health.status(), Status::Degraded(_));
        eventually(async || is_degraded(&reading) && is_degraded(&writing)).await;
        assert!(sum(&metrics.render(), "retries_total", &["sending", &streamer.server()]) > 0.0);
        assert!(sum(&metrics.render(), "send_buffer_bytes", &[&stream]) > 0.0);

        proxy.cut_next_replies(0);
        eventually(async || reading.is_ready() && writing.is_ready()).await;
        producer.close().await.unwrap();
    });
}

#[test]
fn a_frozen_kafka_broker_shows_in_health_until_it_answers() {
    let mut cluster = KafkaCluster::start(1);
    with(&cluster.url(), async |fixture| {
        let (stream, [reading, writing]) =
            (fixture.new_stream(1).await, [Health::new(), Health::new()]);
        let _consumer = fixture.reader(&stream, ConsumerOptions::new().health(&reading)).await;
        let options = ProducerOptions::new().health(&writing);
        let producer = fixture.producer(&stream, options).await.unwrap();
        producer.send("tea").await.unwrap().await.unwrap();
        assert!(reading.is_ready() && writing.is_ready());

        cluster.brokers[0].freeze();
        producer.send("coffee").await.unwrap();
        let is_degraded = |health: &Health| matches!(health.status(), Status::Degraded(_));
        eventually(async || is_degraded(&reading) && is_degraded(&writing)).await;

        cluster.brokers[0].thaw();
        eventually(async || reading.is_ready() && writing.is_ready()).await;
        producer.close().await.unwrap();
    });
}

#[test]
fn a_consumer_that_has_failed_says_why() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (stream, health) = (fixture.new_stream(1).await, Health::new());
        redis_cli(&server, &["XADD", &stream, "*", "msg", "tea", "sea-streamer", "2;x"]);
        let options = ConsumerOptions::new().from(sea_streamer::Position::Earliest).health(&health);
        let mut consumer = fixture.reader(&stream, options).await;
        let error = soon(consumer.next()).await.unwrap_err();
        assert_eq!(health.status().to_string(), format!("failed: {error}"));
    });
}

#[test]
fn a_tasks_watermark_shows_with_the_shard_that_holds_it_back() {
    let server = sqlite_url();
    recorded(&server, async |fixture, metrics| {
        let (input, group, topology) =
            (fixture.new_stream(3).await, unique_name("app"), Topology::new());
        let send = async |shard, time| {
            let record =
                Record::new("").with_shard(shard).with_timestamp(Timestamp::from_millis(time));
            fixture.send(&input, [record]).await;
        };
        let all = topology
            .stream(Source::<String>::new(format!("{server}/{input}?idle=1h"), Text))
            .key_by(|_| "all");
        all.windowed(Windows::tumbling(Duration::from_secs(1)))
            .count("n")
            .to(format!("{server}/out"), Json);
        let (stop, disk) = (CancellationToken::new(), tempfile::tempdir().unwrap());
        let application = Application::new(&topology).group(&group).state_dir(disk.path());
        let running = tokio::spawn(application.shutdown_on(stop.clone()).run());
        let task = format!("{group}.n.repartition/0");
        let shown = || {
            ["watermark_milliseconds", "watermark_held_by_shard"]
                .map(|name| sum(&metrics.render(), name, &[&task]))
        };

        for (shard, time) in [(0, 5000), (1, 9000), (2, 3000)] {
            send(shard, time).await;
        }
        eventually(async || shown() == [3000.0, 2.0]).await;
        send(2, 7000).await;
        eventually(async || shown() == [5000.0, 0.0]).await;
        stop.cancel();
        soon(running).await.unwrap().unwrap();
        assert!(shown().iter().all(|value| value.is_nan()));
    });
}

#[test]
fn the_manual_lists_every_metric() {
    let page = std::fs::read_to_string(repository().join("docs/operations.md")).unwrap();
    let rows = page.split("## Metrics").nth(1).unwrap().split("\n## ").next().unwrap().lines();
    let listed: Vec<_> =
        rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    let all = sea_streamer_types::telemetry::ALL.iter();
    assert_eq!(
        listed,
        all.map(|metric| metric.name.replace("sea_streamer_", "")).collect::<Vec<_>>()
    );
}
