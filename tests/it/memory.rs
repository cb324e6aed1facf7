//! Back-pressure, seen from outside: a relay whose reader stalls must not grow.
#![cfg(target_os = "linux")]

use std::{
    io::{BufRead, BufReader, Write},
    time::Duration,
};

use crate::support::*;

/// Well over the limits if it were all held. `RELAY_MESSAGES` raises it.
fn messages() -> usize {
    std::env::var("RELAY_MESSAGES").map_or(600_000, |count| count.parse().unwrap())
}

fn feed(mut stdin: impl Write) {
    let block = format!("{}\n", "x".repeat(256)).repeat(1000);
    (0..messages() / 1000).for_each(|_| stdin.write_all(block.as_bytes()).unwrap());
}

fn proc(process: &Process, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap()
}

fn peak_mebibytes_of_a_stalled(mut relay: Process) -> u64 {
    let memory = Memory::watch(&relay);
    let mut output = BufReader::new(relay.take_stdout()).split(b'\n');
    output.next().unwrap().unwrap();
    // It has read as far ahead as it will once it stops using the processor.
    let ticks = || {
        proc(&relay, "stat")
            .split(' ')
            .skip(13)
            .take(2)
            .map(|n| n.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    wait_until(|| {
        let before = ticks();
        std::thread::sleep(Duration::from_secs(1));
        ticks() <= before + 2
    });
    assert_eq!(
        output
            .by_ref()
            .take(messages() - 1)
            .filter(|line| line.as_ref().unwrap().len() == 256)
            .count(),
        messages() - 1
    );
    let peak = memory.peak_mebibytes();
    println!("peak resident memory: {peak} MiB");
    peak
}

fn peak_mebibytes_from(server: &str) -> u64 {
    let url = fresh_url(server);
    let mut produce = sea(&["produce", &format!("{url}?shards=4")]).start();
    feed(produce.take_stdin());
    produce.finish().text();
    let peak = peak_mebibytes_of_a_stalled(
        sea(&["relay", &url, "stdio:///out?format=raw", "--from", "earliest"]).start(),
    );
    sea(&["stream", "delete", &url, "--yes"]).output_for("").text();
    peak
}

#[test]
fn a_stalled_relay_from_stdio_stays_small() {
    let mut relay = sea(&["relay", "stdio:///in", "stdio:///out?format=raw"]).start();
    let mut stdin = relay.take_stdin();
    let feeder = std::thread::spawn(move || (feed(&mut stdin), stdin));
    assert!(peak_mebibytes_of_a_stalled(relay) < 56);
    feeder.join().unwrap();
}

/// On a busy machine the server may look distant, and so get the largest reads. The limit allows for them.
#[test]
fn a_stalled_relay_from_redis_stays_small() {
    assert!(peak_mebibytes_from(&redis_url()) < 96);
}

#[test]
fn a_stalled_relay_from_sqlite_stays_small() {
    assert!(peak_mebibytes_from(&sqlite_url()) < 56);
}

/// As for Redis. Without the limits on librdkafka's queue it takes over 370 MiB.
#[test]
fn a_stalled_relay_from_kafka_stays_small() {
    assert!(peak_mebibytes_from(&kafka_url()) < 160);
}
