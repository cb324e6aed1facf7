//! What Redis can do to a stream behind a consumer's back. Each is reported, and nothing else is.

use std::time::Duration;

use sea_streamer::{backend::Cursor, *};
use sea_streamer_testkit::{eventually, servers::RedisServer};

use crate::support::*;

fn all() -> ConsumerOptions {
    ConsumerOptions::new().from(Position::Earliest).ack(AckMode::Auto)
}

fn worker() -> ConsumerOptions {
    all().group("g").balance(Balance::Messages)
}

/// The next so many messages and losses, as in `a Replaced b`.
async fn next(consumer: &mut Consumer, count: usize) -> String {
    let mut seen = Vec::new();
    while seen.len() < count {
        seen.push(match soon(consumer.next()).await {
            Ok(Some(message)) => message.text().unwrap().to_owned(),
            Ok(None) => break,
            Err(error) => format!("{:?}", error.loss().unwrap_or_else(|| panic!("{error}")).1),
        });
    }
    seen.join(" ")
}

/// All that a new consumer of `s` gets up to the end.
async fn rest(redis: &Fixture, options: ConsumerOptions) -> String {
    let mut consumer = redis.reader("s", options.until(Until::End)).await;
    let seen = next(&mut consumer, 1000).await;
    consumer.close().await.unwrap();
    seen
}

/// Replaces `s` in one step. Each entry is an ID and a payload, as in `*=a 7=b`.
fn refill(server: &RedisServer, entries: &str) {
    let script = "redis.call('DEL', 's')
        for id, text in string.gmatch(ARGV[1], '(%S+)=(%S+)') do redis.call('XADD', 's', id, 'msg', text) end";
    redis_cli(&server.url(), &["EVAL", script, "0", entries]);
}

fn add(server: &RedisServer, texts: &str) {
    texts.split(' ').for_each(|text| _ = server.ask(format_args!("XADD s * msg {text}")));
}

/// Takes `s` back to its copy `backup` and adds to it, before any client can look.
fn roll_back(server: &RedisServer, texts: &str) {
    let script = "redis.call('COPY', 'backup', 's', 'REPLACE')
        for text in string.gmatch(ARGV[1], '%S+') do redis.call('XADD', 's', '*', 'msg', text) end";
    redis_cli(&server.url(), &["EVAL", script, "0", texts]);
}

fn on_own_server(test: impl AsyncFnOnce(&RedisServer, &Fixture)) {
    let server = RedisServer::start(&[]);
    with(&server.url(), async |redis| test(&server, redis).await);
}

async fn check(redis: &Fixture, cursor: Cursor) -> Option<Loss> {
    redis.backend().check_cursors(&[(ShardId::new("s", 0), cursor)]).await.unwrap()[0].1
}

#[test]
fn a_deleted_stream_is_reported_once_even_at_its_very_start() {
    on_own_server(async |server, redis| {
        redis.create_stream("s", StreamOptions::new()).await.unwrap();
        let mut consumers = [redis.reader("s", all()).await, redis.reader("s", worker()).await];
        for (deletion, text) in [("DEL s", "a"), ("FLUSHALL", "b")] {
            server.ask(deletion);
            for consumer in &mut consumers {
                assert_eq!(next(consumer, 1).await, "Replaced");
            }
            add(server, text);
            for consumer in &mut consumers {
                assert_eq!(next(consumer, 1).await, text);
            }
        }
    });
}

#[test]
fn a_refilled_stream_is_read_from_its_beginning_whatever_its_ids() {
    on_own_server(async |server, redis| {
        refill(server, "11=a 12=b");
        let (mut reader, mut worker) =
            (redis.reader("s", all()).await, redis.reader("s", worker()).await);
        assert_eq!([next(&mut reader, 2).await, next(&mut worker, 2).await], ["a b"; 2]);
        for (entries, loss, texts) in [
            ("11=c 12=d 13=e", "RolledBack", "c d e"),
            ("11=f 12=g 13=h", "RolledBack", "f g h"),
            ("1=i 2=j 3=k", "RolledBack", "i j k"),
            ("*=l *=m *=n", "Replaced", "l m n"),
        ] {
            refill(server, entries);
            assert_eq!(next(&mut reader, 4).await, format!("{loss} {texts}"));
            assert_eq!(next(&mut worker, 4).await, format!("Replaced {texts}"));
        }
    });
}

#[test]
fn a_rollback_is_reported_without_repeats_though_the_stream_has_grown_back() {
    on_own_server(async |server, redis| {
        add(server, "a b");
        let mut consumers = [redis.reader("s", all()).await, redis.reader("s", worker()).await];
        for consumer in &mut consumers {
            assert_eq!(next(consumer, 2).await, "a b");
        }
        server.ask("COPY s backup");
        add(server, "c");
        for consumer in &mut consumers {
            assert_eq!(next(consumer, 1).await, "c");
        }
        roll_back(server, "d e f");
        for consumer in &mut consumers {
            assert_eq!(next(consumer, 4).await, "Truncated d e f");
        }
    });
}

#[test]
fn a_stored_cursor_is_checked_with_or_without_its_fingerprint() {
    on_own_server(async |server, redis| {
        add(server, "a b");
        server.ask("COPY s backup");
        add(server, "c");
        let cursor = Cursor::after(&redis.read_to_end("s", all()).await[2]);
        let bare = Cursor::new(cursor.next, cursor.ordinal);
        let both = async || [check(redis, cursor).await, check(redis, bare).await];
        assert_eq!(both().await, [None; 2]);
        server.ask("XTRIM s MAXLEN 0");
        assert_eq!(both().await, [None; 2]);
        for grown in ["", "d e f"] {
            roll_back(server, grown);
            assert_eq!(both().await, [Some(Loss::Truncated); 2]);
        }
        refill(server, "*=g *=h *=i *=j");
        assert_eq!(both().await, [Some(Loss::Replaced); 2]);
        assert_eq!(check(redis, Cursor::new(cursor.next, None)).await, Some(Loss::Replaced));
    });
}

#[test]
fn a_late_commit_makes_no_later_run_skip() {
    for later in [all().group("g"), worker()] {
        on_own_server(async |server, redis| {
            refill(server, "1=a 2=b");
            let late = Cursor::after(&redis.read_to_end("s", all()).await[1]);
            refill(server, "1=c 2=d 3=e");
            redis.backend().store_positions("g", &[(ShardId::new("s", 0), late)]).await.unwrap();
            assert_eq!(rest(redis, later.clone()).await, "RolledBack c d e");
            assert_eq!(rest(redis, later).await, "");
        });
    }
}

#[test]
fn a_group_that_was_set_past_the_end_skips_nothing() {
    for options in [all().group("g"), worker()] {
        on_own_server(async |server, redis| {
            add(server, "a b");
            server.ask("XGROUP CREATE s g 0");
            server.ask("XGROUP SETID s g 9999999999999-0");
            assert_eq!(rest(redis, options.clone()).await, "RolledBack a b");
            assert_eq!(rest(redis, options).await, "");
        });
    }
}

#[test]
fn a_finite_consumer_is_told_that_its_end_is_gone() {
    for (grown, expected) in [("", "Truncated b"), ("d e", "Truncated b d e")] {
        on_own_server(async |server, redis| {
            add(server, "a b");
            server.ask("COPY s backup");
            add(server, "c");
            let mut consumer = redis.reader("s", all().until(Until::End)).await;
            assert_eq!(next(&mut consumer, 1).await, "a");
            consumer.pause_shard(&ShardId::new("s", 0)).unwrap();
            roll_back(server, grown);
            consumer.resume();
            assert_eq!(next(&mut consumer, 9).await, expected);
        });
    }
}

#[test]
fn removing_what_was_read_and_a_restart_raise_nothing() {
    let mut server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    with(&server.url(), async |redis| {
        add(&server, "first");
        let mut consumers = [redis.reader("s", all()).await, redis.reader("s", worker()).await];
        let mut last = "first";
        for text in ["trimmed", "deleted", "restarted", "done"] {
            for consumer in &mut consumers {
                assert_eq!(next(consumer, 1).await, last);
            }
            match text {
                "trimmed" => _ = server.ask("XTRIM s MAXLEN 0"),
                "deleted" => {
                    let entries = server.ask("XRANGE s - +");
                    server.ask(format_args!("XDEL s {}", entries.lines().next().unwrap()));
                }
                "restarted" => {
                    server.restart();
                    server.await_health();
                }
                _ => break,
            }
            add(&server, text);
            last = text;
        }
        assert!(!redis.log().contains("may be lost"));
    });
}

#[test]
fn a_foreign_group_or_another_payload_field_raises_nothing() {
    on_own_server(async |server, redis| {
        refill(server, "5=a 6=b");
        for (group, start) in [("zero", "0"), ("early", "2"), ("pending", "0")] {
            server.ask(format_args!("XGROUP CREATE s {group} {start}"));
            if group == "pending" {
                server.ask("XREADGROUP GROUP pending stranger COUNT 1 STREAMS s >");
            }
            assert_eq!(rest(redis, all().group(group)).await, "a b");
        }
        server.ask("XADD s 7 body c");
        let url = |field: &str| format!("{}/s?group=zero&until=end&field={field}", server.url());
        assert_eq!(sea(&["consume", &url("body")]).output_for("").text(), "c\n");
        assert_eq!(rest(redis, all().group("zero")).await, "");
        redis.reset_group("zero", &["s"], Position::Latest).await.unwrap();
        assert_eq!(sea(&["consume", &url("body")]).output_for("").text(), "");
    });
}

#[test]
fn a_work_queue_loses_nothing_by_a_restart_from_the_append_only_file() {
    let mut server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    with(&server.url(), async |redis| {
        redis.create_stream("s", StreamOptions::new().max_messages(3)).await.unwrap();
        for _ in 0..3 {
            redis.send("s", ["a", "b", "c"]).await;
            assert_eq!(rest(redis, worker()).await, "a b c");
        }
        // What was read is still there, then it is just gone, and then one more is.
        for (sent, expected) in [(0, ""), (3, "0 1 2"), (4, "Trimmed(Some(1)) 1 2 3")] {
            server.restart();
            server.await_health();
            redis.send_numbers("s", 0..sent).await;
            assert_eq!(rest(redis, worker()).await, expected);
        }

        // Another client's reads are not counted in the file.
        redis.send("s", ["d", "e", "f"]).await;
        server.ask("XREADGROUP GROUP g stranger NOACK STREAMS s >");
        server.restart();
        server.await_health();
        assert_eq!(rest(redis, worker()).await, "");
        redis.send("s", ["g", "h", "i"]).await;
        assert_eq!(rest(redis, worker()).await, "g h i");
    });
}

#[test]
fn a_claimed_message_that_is_trimmed_is_lost_only_with_its_holder() {
    on_own_server(async |server, redis| {
        let options = worker().ack(AckMode::Manual).lease(Duration::from_secs(3600));
        let mut holder = redis.reader("s", options.clone()).await;
        add(server, "a");
        let held = soon(holder.next()).await.unwrap().unwrap();
        server.ask("XTRIM s MAXLEN 0");
        // A new member starts by looking for abandoned messages.
        let mut other = redis.reader("s", options).await;
        add(server, "b");
        assert_eq!(next(&mut other, 1).await, "b");
        holder.ack(&held);
        holder.close().await.unwrap();
        server.ask("XTRIM s MAXLEN 0");
        other.close().await.unwrap();
        assert_eq!(rest(redis, worker().lease(Duration::from_secs(1))).await, "Trimmed(Some(1))");
    });
}

#[test]
fn a_mirror_keeps_its_checkpoint_mark_until_another_client_moves_it() {
    on_own_server(async |server, redis| {
        refill(server, "1=a 2=b");
        let (backend, shard) = (redis.backend(), ShardId::new("s", 0));
        let stored = async || {
            backend.positions("g", std::slice::from_ref(&shard)).await.unwrap()[0].unwrap()
        };
        let mut mirror = Cursor::after(&redis.read_to_end("s", all()).await[0]).mirror(true);
        for has_checkpoint in [true, false, true] {
            mirror.has_checkpoint = has_checkpoint;
            backend.store_positions("g", &[(shard.clone(), mirror)]).await.unwrap();
            let found = stored().await;
            assert_eq!((found, found.has_checkpoint), (mirror, has_checkpoint));
            assert_eq!(found.to_string(), mirror.to_string());
        }
        server.ask("XGROUP SETID s g 2-0 ENTRIESREAD 2");
        assert!(stored().await.is_mirror && !stored().await.has_checkpoint);
    });
}

#[test]
fn a_user_who_may_only_read_consumes_and_is_told_of_losses() {
    let server =
        RedisServer::start(&["--user", "eye", "on", ">pw", "%R~*", "+@read", "+ping", "+xinfo"]);
    let large = "x".repeat(50_000);
    refill(&server, &format!("1={large} 2=b"));
    with(&format!("redis://eye:pw@127.0.0.1:{}", server.port()), async |redis| {
        let mut consumer = redis.reader("s", all()).await;
        assert_eq!(next(&mut consumer, 2).await, format!("{large} b"));
        eventually(async || server.ask("INFO errorstats").contains("NOPERM")).await;
        refill(&server, "1=c 2=d");
        assert_eq!(next(&mut consumer, 3).await, "RolledBack c d");
    });
}

#[test]
fn a_work_queue_reports_a_loss_though_the_reply_that_told_of_it_was_cut() {
    let server = RedisServer::start(&[]);
    let proxy = Proxy::to(server.port());
    with(&format!("redis://127.0.0.1:{}", proxy.port()), async |redis| {
        add(&server, "a");
        let mut consumer = redis.reader("s", worker().lease(Duration::from_secs(1))).await;
        assert_eq!(next(&mut consumer, 1).await, "a");
        // Whichever of the member's requests finds the loss, it runs and its reply is cut.
        for cuts in 1..6 {
            let kept = format!("kept{cuts}");
            add(&server, &format!("trimmed {kept}"));
            server.ask("XTRIM s MAXLEN 1");
            proxy.cut_next_replies(cuts);
            let mut taken = String::new();
            while !taken.contains(&kept) || !taken.contains("Trimmed") {
                taken += &next(&mut consumer, 1).await;
            }
        }
        proxy.cut_next_replies(0);
        consumer.close().await.unwrap();
        assert!(!rest(redis, worker()).await.contains("Trimmed"));
    });
}
