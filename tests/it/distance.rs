//! A distant server has more batches under way, and is asked for more at a time.

use std::time::Duration;

use sea_streamer::{ConsumerOptions, Record, StreamUrl};
use sea_streamer_testkit::servers::RedisServer;

use crate::support::*;

const MESSAGES: u32 = 40_000;

/// The URL by way of 20 ms of delay. The second proxy is the one that can cut connections.
fn from_afar(server: &str) -> (String, [Proxy; 2]) {
    let port = server.parse::<StreamUrl>().unwrap().hosts()[0].port().unwrap();
    let delaying = Proxy::to(port);
    delaying.delay_replies(Duration::from_millis(20));
    let cutting = Proxy::to(delaying.port());
    (server.replace(&format!(":{port}"), &format!(":{}", cutting.port())), [delaying, cutting])
}

fn batches_that_lose_their_replies_are_written_once_and_in_order(server: &str) {
    let (url, [_delaying, cutting]) = from_afar(server);
    with(&url, async |fixture| {
        let stream = fixture.new_stream(1).await;
        let producer = fixture.writer(&stream).await;
        producer.send("0").await.unwrap().await.unwrap();
        for number in 1..MESSAGES {
            if number % 20_000 == 15_000 {
                cutting.cut_next_replies(1);
            }
            producer.send(number.to_string()).await.unwrap();
        }
        producer.close().await.unwrap();
        assert!(cutting.cuts() > 0);
        let messages = fixture.read_to_end(&stream, ConsumerOptions::new()).await;
        assert!(texts(&messages).into_iter().eq(numbered_lines(0..MESSAGES).lines()));
    });
}

#[test]
fn redis_batches_that_lose_their_replies_are_written_once_and_in_order() {
    batches_that_lose_their_replies_are_written_once_and_in_order(&redis_url());
}

#[test]
fn postgres_batches_that_lose_their_replies_are_written_once_and_in_order() {
    batches_that_lose_their_replies_are_written_once_and_in_order(&postgres_url());
}

#[test]
fn reads_grow_with_the_distance_unless_prefetch_is_small() {
    let server = RedisServer::start(&[]);
    let (url, _proxies) = from_afar(&server.url());
    with(&url, async |redis| {
        redis.send("s", (0..MESSAGES).map(|_| Record::new("tea"))).await;
        let reads = async |options| {
            server.ask("CONFIG RESETSTAT");
            assert_eq!(redis.read_to_end("s", options).await.len(), MESSAGES as usize);
            let statistics = server.ask("INFO commandstats");
            let calls = statistics.split_once("cmdstat_xread:calls=").unwrap().1;
            calls.split(',').next().unwrap().parse::<u32>().unwrap()
        };
        assert!(reads(ConsumerOptions::new()).await < 10);
        assert!(reads(ConsumerOptions::new().prefetch(1 << 19)).await >= 20);
    });
}
