//! What a Redis server refuses for a while, or because of how it is set up.

use sea_streamer::*;
use sea_streamer_testkit::{eventually, servers::RedisServer};

use crate::support::*;

/// Each kind of program works, is `Degraded` between `refuse` and `lift`, and then goes on.
fn programs_wait_out(arguments: &[&str], words: &str, [refuse, lift]: [&dyn Fn(&RedisServer); 2]) {
    let server = RedisServer::start(arguments);
    let url = |stream: &str| format!("{}/{stream}", server.url());
    with(&server.url(), async |redis| {
        let [member, worker, relay, sender] = [(); 4].map(|()| Health::new());
        let options = |group, health| ConsumerOptions::new().group(group).health(health);
        let producer = redis.producer("in", ProducerOptions::new().health(&sender)).await.unwrap();
        producer.send("before").await.unwrap().await.unwrap();
        let mut consumers = [
            redis.reader("in", options("members", &member)).await,
            redis.reader("in", options("workers", &worker).balance(Balance::Messages)).await,
        ];
        let stop = CancellationToken::new();
        let processor = Processor::new().input(url("in?group=relay")).output(url("out"));
        let processor = processor.guarantee(Guarantee::ExactlyOnce).health(&relay);
        let (is_refused, has_begun) = (CancellationToken::new(), CancellationToken::new());
        let relaying = processor.shutdown_on(stop.clone()).run(async |message, out| {
            has_begun.cancel();
            is_refused.cancelled().await;
            out.send(message);
            Ok(())
        });
        let scene = async {
            let mut held = Vec::new();
            for consumer in &mut consumers {
                held.push(soon(consumer.next()).await.unwrap().unwrap());
            }
            soon(has_begun.cancelled()).await;
            refuse(&server);
            is_refused.cancel();
            consumers.iter().zip(&held).for_each(|(consumer, message)| consumer.ack(message));
            let delivery = producer.send("during").await.unwrap();
            for health in [&member, &worker, &relay, &sender] {
                eventually(async || match health.status() {
                    Status::Degraded(error) => error.to_string().contains(words),
                    Status::Failed(error) => panic!("{error}"),
                    _ => false,
                })
                .await;
            }

            lift(&server);
            soon(delivery).await.unwrap();
            for consumer in &mut consumers {
                while soon(consumer.next()).await.unwrap().unwrap().text().unwrap() != "during" {}
            }
            eventually(async || server.ask("XLEN out") == "2").await;
            stop.cancel();
        };
        tokio::join!(relaying, scene).0.unwrap();
    });
    let copied = sea(&["consume", &url("out"), "-e"]).output_for("").text();
    assert_eq!(copied, "before\nduring\n");
}

fn set(setting: &'static str) -> impl Fn(&RedisServer) {
    move |server| assert_eq!(server.ask(format_args!("CONFIG SET {setting}")), "OK")
}

#[test]
fn programs_wait_while_the_server_is_full() {
    programs_wait_out(&[], "OOM", [&set("maxmemory 1"), &set("maxmemory 0")]);
}

#[test]
fn programs_wait_while_the_server_lacks_replicas() {
    let [refuse, lift] = ["min-replicas-to-write 1", "min-replicas-to-write 0"].map(set);
    programs_wait_out(&[], "NOREPLICAS", [&refuse, &lift]);
}

#[test]
fn programs_wait_while_the_server_cannot_save() {
    let fail_to_save = |server: &RedisServer| {
        // A snapshot cannot be renamed to a directory.
        std::fs::create_dir(server.directory().join("dump.rdb")).unwrap();
        server.ask("BGSAVE");
        wait_until(|| server.ask("SET probe 1").contains("MISCONF"));
    };
    let lift = set("stop-writes-on-bgsave-error no");
    programs_wait_out(&["--save", "3600 1"], "MISCONF", [&fail_to_save, &lift]);
}

/// A cluster of one node that hides what it is behaves as such a proxy does.
#[test]
fn an_endpoint_that_keeps_commands_to_one_slot_is_named_and_served() {
    let hidden = ["--rename-command", "HELLO", "", "--rename-command", "INFO", ""];
    let port = sea_streamer_testkit::servers::free_port().to_string();
    let cluster = ["--cluster-enabled", "yes", "--cluster-port", &port];
    let server = RedisServer::start(&[&cluster[..], &hidden].concat());
    server.ask("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until(|| server.ask("CLUSTER INFO").contains("cluster_state:ok"));

    let (input, lines) = (format!("{}/in?shards=4", server.url()), numbered_lines(0..40));
    sea(&["produce", &input]).output_for(&lines).failed_with("proxy=true");
    let [input, output] = [
        format!("{input}&proxy=true"),
        format!("{}/{{shop}}out?shards=2&proxy=true", server.url()),
    ];
    sea(&["produce", &input]).output_for(&lines).text();
    sea(&["relay", &input, &output, "-e", "-g", "g", "--exactly-once"]).output_for("").text();
    for options in ["", "&group=members", "&group=workers&balance=messages"] {
        let read = sea(&["consume", &format!("{output}{options}"), "-e"]).output_for("").text();
        let mut numbers: Vec<u32> = read.lines().map(|line| line.parse().unwrap()).collect();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..40));
    }
}
