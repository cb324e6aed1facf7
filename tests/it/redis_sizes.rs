//! Large entries among small ones, which Redis bounds only by their number.

use sea_streamer::*;
use sea_streamer_testkit::servers::RedisServer;

use crate::support::*;

const MEBIBYTE: usize = 1 << 20;

fn statistic(server: &RedisServer, name: &str) -> usize {
    let info = server.ask("INFO stats");
    let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().parse().unwrap()
}

/// Adds entries that start with their numbers, each padded to `bytes`.
fn fill(server: &RedisServer, key: &str, numbers: std::ops::Range<usize>, bytes: usize) {
    let script = "local padding = string.rep(' ', ARGV[3])
        for i = tonumber(ARGV[1]), ARGV[2] - 1 do redis.call('XADD', KEYS[1], '*', 'msg', i .. padding) end";
    let [from, to, bytes] = [numbers.start, numbers.end, bytes].map(|number| number.to_string());
    redis_cli(&server.url(), &["EVAL", script, "1", key, &from, &to, &bytes]);
}

#[cfg(target_os = "linux")]
#[test]
fn large_messages_after_small_ones_do_not_fill_the_memory() {
    let server = RedisServer::start(&[]);
    fill(&server, "s", 0..2000, 0);
    fill(&server, "s", 2000..2150, MEBIBYTE);
    for options in ["from=earliest", "from=earliest&group=g&balance=messages"] {
        let mut consumer = sea(&["consume", &format!("{}/s?{options}", server.url())]).start();
        let memory = Memory::watch(&consumer);
        (0..2150).for_each(|number| assert_eq!(consumer.line().trim_end(), number.to_string()));
        let peak = memory.peak_mebibytes();
        println!("{options}: {peak} MiB");
        assert!(peak < 96, "{peak} MiB with {options}");
    }
    assert!(statistic(&server, "total_net_output_bytes") < 2 * 3 * 150 * MEBIBYTE);
}

#[test]
fn many_shards_of_large_messages_take_turns_without_much_waste() {
    let server = RedisServer::start(&[]);
    (0..24).for_each(|n| fill(&server, &format!("s:{n}"), 2 * n..2 * n + 2, MEBIBYTE / 2));
    for options in ["", "&group=g&balance=messages", "&resp3=true"] {
        server.ask("CONFIG RESETSTAT");
        let url = format!("{}/s?shards=24&from=earliest&until=end{options}", server.url());
        let text = sea(&["consume", &url]).output_for("").text();
        let mut numbers: Vec<usize> = text.lines().map(|n| n.trim_end().parse().unwrap()).collect();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..48));
        let sent = statistic(&server, "total_net_output_bytes");
        assert!(sent < 6 * 24 * MEBIBYTE, "{} MiB with {options:?}", sent / MEBIBYTE);
    }
}

#[test]
fn a_large_first_entry_is_not_fetched_with_every_read() {
    let server = RedisServer::start(&[]);
    fill(&server, "s", 0..1, 5 * MEBIBYTE);
    fill(&server, "s", 1..2, 0);
    with(&server.url(), async |redis| {
        let latest = || ConsumerOptions::new().from(Position::Latest).ack(AckMode::Auto);
        let mut consumers = [
            redis.reader("s", latest()).await,
            redis.reader("s", latest().group("g").balance(Balance::Messages)).await,
        ];
        let producer = redis.writer("s").await;
        server.ask("CONFIG RESETSTAT");
        for _ in 0..40 {
            producer.send("hi").await.unwrap();
            for consumer in &mut consumers {
                assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "hi");
            }
            // The lag is measured in this way.
            redis.backend().locate(&[ShardId::new("s", 0)], Position::Latest).await.unwrap();
        }
        assert!(statistic(&server, "total_net_output_bytes") < MEBIBYTE);
    });
}

#[test]
fn a_limit_in_bytes_holds_from_both_sides_whatever_the_sizes() {
    let server = RedisServer::start(&[]);
    with(&server.url(), async |redis| {
        let limit = 8 * MEBIBYTE;
        redis.create_stream("s", StreamOptions::new().max_bytes(limit as u64)).await.unwrap();
        let (producer, mut written) = (redis.writer("s").await, 0);
        for round in 0..300 {
            let (count, size) = if round % 100 == 10 { (1, MEBIBYTE) } else { (500, 200) };
            for _ in 0..count {
                producer.send(vec![0; size]).await.unwrap();
            }
            producer.flush().await.unwrap();
            written += count * size;
            let used: usize = server.ask("MEMORY USAGE s SAMPLES 0").parse().unwrap();
            // Only a large message that goes as a whole can leave it so far below.
            assert!(used >= written.min(limit - MEBIBYTE * 3 / 2), "{used} in round {round}");
            assert!(used <= limit + limit / 16, "{used} in round {round}");
        }
    });
}
