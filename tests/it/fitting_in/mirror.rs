//! `relay --mirror` and `--restamp`.

use sea_streamer::*;
use sea_streamer_testkit::{eventually, servers::RedisServer};

use super::kcat;
use crate::support::*;

on_each_server!(a_running_mirror_follows_new_streams_and_new_shards);

fn mirror(from: &str, to: &str, flags: &[&str]) -> Finished {
    sea(&["relay", from, to, "--mirror"]).args(flags).output_for("")
}

#[test]
fn kafka_through_sqlite_to_kafka_keeps_every_record_in_its_partition() {
    let (server, file) = (kafka_url(), sqlite_url());
    with(&server, async |kafka| {
        let (topic, copy) = (kafka.new_stream(5).await, unique_name("copy"));
        // kcat places keys in another way than we do, and leaves some partitions empty.
        let lines =
            String::from_iter((0..300).map(|number| format!("key{}:{number}\n", number % 4)));
        kcat(&["-P", "-t", &topic, "-K:", "-Z", "-H", "a=1", "-H", "null", "-H", "a=2"])
            .output_for(lines + "key0:\n")
            .text();
        let odd = Record::new(b"\xff\0\n")
            .with_timestamp(Timestamp::from_millis(1))
            .with_header("b", b"\xfe");
        kafka.send(&topic, [odd.with_shard(4), Record::new("").with_key("")]).await;

        let once = ["-e", "--exactly-once", "--group", &copy];
        mirror(&format!("{server}/{topic}"), &file, &once).text();
        mirror(&format!("{file}/{topic}"), &format!("{server}/{copy}"), &once).text();
        let [original, copied] = [&topic, &copy].map(|topic| {
            let dump = kcat(&["-C", "-e", "-t", topic, "-f", "%p %K %k %h %T %S %s\x01"])
                .output_for("")
                .bytes();
            let mut records = Vec::from_iter(dump.split(|byte| *byte == 1).map(<[u8]>::to_vec));
            records.sort_by_key(|record| record.first().copied());
            records
        });
        assert!(original.len() == 304 && original == copied);
        assert_eq!(kafka.describe_stream(&copy).await.unwrap().shards.len(), 5);
        let messages = kafka.read_to_end(&copy, ConsumerOptions::new()).await;
        assert!(
            messages
                .iter()
                .any(|it| it.key().is_some_and(|key| shard_for_key(key, 5) != it.shard()))
        );
    });
}

#[test]
fn a_redis_mirror_has_the_same_entries_even_when_it_repeats_itself() {
    let (source, other) = (redis_url(), RedisServer::start(&[]));
    let name = unique_name("mirrored");
    let script = r#"
        redis.call('XADD', KEYS[1], '1-1', 'b', '1', 'a', '2', 'b', '3', '\255\0', '\254')
        redis.call('XADD', KEYS[1], '9-18446744073709551615', 'sea-streamer', '1;?', 'msg', '')
        for i = 10, 3000 do redis.call('XADD', KEYS[1], i .. '-0', 'msg', i) end"#;
    redis_cli(&source, &["EVAL", script, "1", &name]);
    sea(&["produce", &format!("{source}/{name}-ours?shards=3"), "-K:", "-H", "h=1"])
        .output_for("a:1\nb:2\nc:3\n")
        .text();
    let entries = |url: &str| {
        let keys = ["", "-ours:0", "-ours:1", "-ours:2"].map(|ending| format!("{name}{ending}"));
        keys.map(|key| redis_cli(url, &["--no-raw", "XRANGE", &key, "-", "+"]))
    };
    let from = format!("{source}?match={name}*");
    for (database, flags) in [(1, &["-e"][..]), (2, &["-e", "--exactly-once", "--group", &name])] {
        let to = format!("{}/{database}", other.url());
        mirror(&from, &to, &["--until", "2000-0"]).text();
        mirror(&from, &to, flags).text();
        assert_eq!(entries(&to), entries(&source));
    }

    let restamped = format!("{}/4", other.url());
    mirror(&from, &restamped, &["-e", "--restamp"]).text();
    let first = redis_cli(&restamped, &["--csv", "XRANGE", &name, "-", "+", "COUNT", "1"]);
    assert!(
        !first.starts_with(r#""1-1""#) && first.contains(r#""b","1","a","2","b","3""#),
        "{first}"
    );
    mirror(&from, &source.replace("127.0.0.1", "localhost"), &["-e"]).failed_with("its own mirror");

    let taken = format!("{}/3", other.url());
    redis_cli(&taken, &["XADD", &name, "1-1", "other", "entry"]);
    for flags in
        [&["-e"][..], &["-e", "--exactly-once", "--group", "again", "--on-failure", "skip"]]
    {
        mirror(&format!("{source}/{name}"), &taken, flags).failed_with("cannot write the ID 1-1");
        assert_eq!(redis_cli(&taken, &["XLEN", &name]), "1\n");
    }
}

fn a_running_mirror_follows_new_streams_and_new_shards(target: &str) {
    let (source, name) = (sqlite_url(), unique_name("grown"));
    with(&source, async |sqlite| {
        let copies = SeaStreamer::connect(target).await.unwrap();
        let _relay = sea(&[
            "relay",
            &format!("{source}?match=grown*"),
            target,
            "--mirror",
            "--exactly-once",
            "-g",
            &name,
        ])
        .start();
        let shards_in_copy = async || match copies
            .consumer(&[&name], ConsumerOptions::new().until(Until::End))
            .await
        {
            Ok(mut copy) => Vec::from_iter(
                copy.next_batch(9, std::time::Duration::MAX)
                    .await
                    .unwrap()
                    .iter()
                    .flatten()
                    .map(Message::shard),
            ),
            Err(_) => Vec::new(),
        };
        sqlite.create_stream(&name, StreamOptions::new().shards(2)).await.unwrap();
        sqlite.send(&name, [Record::new("a").with_shard(1)]).await;
        eventually(async || shards_in_copy().await == [1]).await;
        sqlite.alter_stream(&name, StreamChanges::new().shards(4)).await.unwrap();
        sqlite.send(&name, [Record::new("b").with_shard(3)]).await;
        eventually(async || shards_in_copy().await.iter().sum::<u32>() == 4).await;
    });
}

#[test]
fn what_could_be_no_mirror_is_refused_and_times_can_be_new() {
    let (from, to) = (sqlite_url(), sqlite_url());
    sea(&["produce", &format!("{from}/a?shards=2"), "-f", "log"])
        .output_for("[2001-01-01T00:00:00 | a | 0 | 0 | key=k | header=h=1] x\n")
        .text();
    sea(&["stream", "create", &format!("{to}/a")]).output_for("").text();
    for (source, target, words) in [
        (format!("{from}/a"), to.clone(), "stream alter --shards 2"),
        (format!("{from}/a,b"), format!("{to}/all"), "cannot merge"),
        (format!("{from}?match=*"), from.clone(), "its own mirror"),
        ("stdio:///a".into(), to.clone(), "cannot tell"),
    ] {
        assert_eq!(mirror(&source, &target, &["-e"]).failed_with(words).code, Some(2));
    }
    sea(&["relay", &format!("{from}/a"), &to, "-e"]).output_for("").failed_with("with --mirror");

    let started = Timestamp::now();
    sea(&["relay", &format!("{from}/a"), &format!("{to}/a"), "-e", "--restamp"])
        .output_for("")
        .text();
    with(&to, async |copy| {
        let [message] = &copy.read_to_end("a", ConsumerOptions::new()).await[..] else { panic!() };
        assert!(message.timestamp() >= started);
        assert_eq!(
            (message.key(), message.header("h"), message.text().unwrap()),
            (Some(&b"k"[..]), Some(&b"1"[..]), "x")
        );
    });
}
