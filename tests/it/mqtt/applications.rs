//! Processors and topologies on MQTT inputs.

use rustix::process::Signal;
use sea_streamer::{
    CancellationToken, Processor, Record, Timestamp,
    codec::Text,
    topology::{Application, Source, Topology},
};

use super::*;

#[test]
fn a_processor_reads_two_brokers_and_acknowledges_only_what_it_has_written() {
    let brokers = [(); 2].map(|()| Mosquitto::start(""));
    let inputs = brokers.each_ref().map(|it| format!("{}/in/+?group=g&mode=resumable", it.url()));
    inputs.iter().for_each(|input| subscribe(input));
    let server = sqlite_url();
    with(&server, async |fixture| {
        let mut written = open(&format!("{server}/out?from=earliest")).await;
        let processor =
            || Processor::new().input(&inputs[0]).input(&inputs[1]).output(format!("{server}/out"));
        ["fine", "fails at first"].iter().for_each(|text| publish(&brokers[1], "in/b", text));
        let failing = processor().run(async |message, out| {
            if message.text()? != "fine" {
                return Err("not yet".into());
            }
            out.send(message);
            Ok(())
        });
        soon(failing).await.unwrap_err();

        publish(&brokers[0], "in/a", "from the other");
        let stop = CancellationToken::new();
        let running = processor().shutdown_on(stop.clone()).run(async |message, out| {
            out.send(message);
            Ok(())
        });
        let (summary, ()) = tokio::join!(running, async {
            take(&mut written, 3).await;
            stop.cancel();
        });
        assert_eq!(summary.unwrap().processed, 2);
        let all = fixture.read_to_end("out", Default::default()).await;
        let mut all = texts(&all);
        all.sort_unstable();
        assert_eq!(all, ["fails at first", "fine", "from the other"]);
    });
}

#[test]
fn a_topology_keeps_its_sources_apart_and_counts_on_after_a_restart() {
    let brokers = [(); 2].map(|()| Mosquitto::start(""));
    let inputs = [(0, "a/#"), (0, "b/#"), (1, "c/#")].map(|(broker, filter)| {
        format!("{}/{filter}?key=2&group=g&mode=resumable", brokers[broker].url())
    });
    inputs.iter().for_each(|input| subscribe(input));
    let server = sqlite_url();
    with(&server, async |_| {
        let mut written = open(&format!("{server}/out?from=earliest")).await;
        for run in 1..=2 {
            let topology = Topology::new();
            for (input, name) in inputs.iter().zip(["a", "b", "c"]) {
                let counts =
                    topology.stream::<String>(Source::new(input, Text)).count(name).to_stream();
                let described = counts
                    .map_with(move |meta, count| format!("{name} {} {count}", meta.key_text()));
                described.to(format!("{server}/out"), Text);
            }
            [(0, "a/x"), (0, "b/y"), (1, "c/z")]
                .iter()
                .for_each(|&(it, topic)| publish(&brokers[it], topic, "1"));
            let stop = CancellationToken::new();
            let running = Application::new(&topology).shutdown_on(stop.clone()).run();
            let (summary, counts) = tokio::join!(running, async {
                let counts = take(&mut written, 3).await;
                stop.cancel();
                counts
            });
            let mut counts = texts(&counts);
            counts.sort_unstable();
            assert_eq!(counts, ["a x", "b y", "c z"].map(|it| format!("{it} {run}")));
            assert_eq!(summary.unwrap().processed, 3);
        }
    });
}

#[test]
fn the_sensors_example_averages_each_minute_and_notices_silence() {
    let (broker, server) = (Mosquitto::start(""), sqlite_url());
    let readings =
        format!("{}/site/+/temp?key=2&group=sensors&mode=resumable&silence=5s", broker.url());
    subscribe(&readings);
    with(&broker.url(), async |fixture| {
        let reading = |(text, second): (&str, i64)| {
            Record::new(text).with_timestamp(Timestamp::from_millis(second * 1000))
        };
        fixture
            .send("site/hall/temp", [("20", 1), ("warm", 2), ("21", 59), ("30", 61)].map(reading))
            .await;
        let [averages, alerts] = ["averages", "alerts"].map(|stream| format!("{server}/{stream}"));
        let arguments = ["--readings", &readings, "--averages", &averages, "--alerts", &alerts];
        let running = example("sensors", &arguments).args(["--silent-after", "1"]).start();
        let average = next(&mut open(&format!("{averages}?from=earliest")).await).await;
        assert_eq!(average.key(), Some(&b"hall"[..]));
        assert_eq!(
            average.text().unwrap(),
            r#"{"minute":"1970-01-01T00:00:00.000Z","celsius":20.5,"readings":2}"#
        );
        let alert = next(&mut open(&format!("{alerts}?from=earliest")).await).await;
        assert_eq!(alert.text().unwrap(), "hall has fallen silent");
        running.signal(Signal::TERM);
        running.finish().text();
    });
}

/// `MQTT_TOPICS` raises the number.
#[cfg(target_os = "linux")]
#[test]
fn distinct_topics_leave_a_relay_s_memory_bounded() {
    use std::{io::Write, net::TcpStream};

    let topics = std::env::var("MQTT_TOPICS").map_or(150_000, |count| count.parse().unwrap());
    let broker = Mosquitto::start("max_queued_messages 0\nset_tcp_nodelay true");
    let source = format!("{}/device/#?group=g&mode=resumable", broker.url());
    subscribe(&source);
    let mut relay = sea(&["relay", &source, "stdio:///all?format=raw"]).start();
    let memory = Memory::watch(&relay);
    // Packets by hand, since a producer here would use up the metric labels that all tests share.
    let mut device = TcpStream::connect(("127.0.0.1", broker.port())).unwrap();
    device.write_all(b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01d").unwrap();
    device.set_nodelay(true).unwrap();
    let mut answers = device.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut answers, &mut std::io::sink()));
    // Small rounds keep the queues short, whose longest length would otherwise depend on scheduling.
    for first in (0..topics).step_by(500) {
        for (number, id) in (first..first + 500).zip(1_u16..) {
            let topic = format!("device/{number:0200}");
            let publish = [b"\x32\xd4\x01\0\xcf", topic.as_bytes(), &id.to_be_bytes(), b"1"];
            device.write_all(&publish.concat()).unwrap();
        }
        (0..500).for_each(|_| assert_eq!(relay.line(), "1"));
    }
    let peak = memory.peak_mebibytes();
    println!("{topics} topics: {peak} MiB");
    // The relay needs half of this, and the topics' names alone would add 30 MiB.
    assert!(peak < 44, "{peak} MiB");
}

#[cfg(target_os = "linux")]
#[test]
fn a_group_with_the_most_filters_stays_small() {
    let broker = Mosquitto::start("");
    let filters = Vec::from_iter((0..256).map(|number| format!("site{number}/+"))).join(",");
    for version in ["5", "3.1.1"] {
        let source =
            format!("{}/{filters}?group=g{version}&mode=resumable&version={version}", broker.url());
        subscribe(&source);
        publish(&broker, "site255/temp", "20");
        let mut relay = sea(&["relay", &source, "stdio:///all?format=raw"]).start();
        let memory = Memory::watch(&relay);
        assert_eq!(relay.line(), "20");
        let peak = memory.peak_mebibytes();
        println!("256 filters in MQTT {version}: {peak} MiB");
        assert!(peak < 96, "{peak} MiB in MQTT {version}");
    }
}
