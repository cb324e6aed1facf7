//! Broken connections, restarts and slow readers.

use std::{collections::BTreeSet, time::Duration};

use sea_streamer::{ErrorKind, producer};

use super::*;

#[test]
fn a_lost_session_is_reported_and_reading_goes_on() {
    let mut broker = Mosquitto::start("");
    with(&broker.url(), async |_| {
        let mut consumers = Vec::new();
        for options in ["group=a&mode=resumable", "group=b&mode=resumable&version=3.1.1", "qos=1"] {
            consumers.push(open(&format!("{}/t?{options}", broker.url())).await);
        }
        broker.restart();
        let required = format!("{}/t?group=c&mode=resumable&require_session=true", broker.url());
        consumers.push(open(&required).await);
        for consumer in &mut consumers {
            assert_eq!(soon(consumer.next()).await.unwrap_err().kind(), ErrorKind::DataLoss);
        }
        for consumer in &mut consumers {
            publish(&broker, "t", "after");
            assert_eq!(next(consumer).await.text().unwrap(), "after");
        }
    });
}

#[test]
fn cut_connections_repeat_messages_but_lose_and_overtake_none() {
    const COUNT: u32 = 3000;
    let broker = Mosquitto::start(FAITHFUL);
    with(&broker.url(), async |_| {
        let cases =
            [("qos=1", ""), ("qos=2", "&mode=resumable"), ("version=3.1.1", "&mode=resumable")];
        for (index, (options, mode)) in cases.into_iter().enumerate() {
            let proxies = [(); 2].map(|()| Proxy::to(broker.port()));
            let [to, from] = [0, 1]
                .map(|it| format!("mqtt://127.0.0.1:{}/t{index}?{options}", proxies[it].port()));
            let group = if mode.is_empty() { "" } else { "&group=g" };
            let (sender, mut consumer) =
                (producer(&to).await.unwrap(), open(&format!("{from}{group}{mode}")).await);
            proxies[0].cut_replies_after(3000);
            proxies[1].cut_next_replies(1);
            for number in 0..COUNT {
                sender.send(number.to_string()).await.unwrap();
            }
            soon(sender.close()).await.unwrap();
            let mut expected = 0;
            while expected < COUNT {
                let message = next(&mut consumer).await;
                let number: u32 = message.text().unwrap().parse().unwrap();
                assert!(number <= expected, "{options}: {number} overtook {expected}");
                expected = expected.max(number + 1);
                consumer.ack(&message);
            }
            assert!(proxies[0].cuts() > 1 && proxies[1].cuts() == 1, "{options}");
        }
    });
}

#[test]
fn a_send_to_a_silent_broker_ends_in_doubt() {
    let mut broker = Mosquitto::start("");
    with(&broker.url(), async |_| {
        let sender = producer(&format!("{}/t?delivery_timeout=500ms", broker.url())).await.unwrap();
        broker.freeze();
        let error = soon(sender.send("lost?").await.unwrap()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
        broker.thaw();
    });
}

#[test]
fn a_group_starts_behind_a_backlog_and_keeps_its_connection_while_it_does_not_read() {
    let broker = Mosquitto::start(FAITHFUL);
    let url = format!("{}/t?group=g&mode=resumable&keep_alive=1s", broker.url());
    subscribe(&url);
    with(&broker.url(), async |fixture| {
        fixture.send("t", (0..200).map(|number| format!("{number:60000}"))).await;
        let mut consumer = open(&url).await;
        // Absence can only be shown by waiting: here, of a timeout after two unanswered pings.
        tokio::time::sleep(Duration::from_millis(3500)).await;
        let messages = take(&mut consumer, 200).await;
        publish(&broker, "t", "last");
        assert!(texts(&messages).iter().map(|text| text.trim().parse::<u32>().unwrap()).eq(0..200));
        assert_eq!(next(&mut consumer).await.text().unwrap(), "last");
        assert!(!fixture.log().contains("will be retried"), "{}", fixture.log());
    });
}

#[test]
fn a_relay_that_is_killed_fifty_times_loses_nothing_that_the_broker_kept() {
    const EACH_ROUND: u32 = 200;
    let (mut broker, path) = (Mosquitto::start(FAITHFUL), sqlite_path());
    let source = format!("{}/site/+/temp?key=2&group=bridge&mode=resumable", broker.url());
    let target = format!("sqlite://{path}/readings");
    subscribe(&source);
    sea(&["stream", "create", &target]).output_for("").text();
    let database = rusqlite::Connection::open(&path).unwrap();
    let count = |sql: &str| database.query_row(sql, [], |row| row.get::<_, u32>(0)).unwrap();
    let (mut random, mut relay) = (fastrand::Rng::with_seed(20), None);
    let relay_command = || sea(&["relay", &format!("{source}&require_session=true"), &target]);
    for round in 0..50 {
        let numbers = numbered_lines(round * EACH_ROUND..(round + 1) * EACH_ROUND);
        let topic = format!("{}/site/{}/temp", broker.url(), round % 7);
        let before = count("SELECT count(*) FROM log");
        let running = relay.insert(relay_command().start());
        sea(&["produce", &topic]).output_for(numbers).text();
        if round % 10 == 5 {
            // A relay that has yet to connect for the first time would end with an error.
            wait_until(|| count("SELECT count(*) FROM log") > before);
            broker.stop();
            broker.restart();
        }
        // Some kills come before anything is written, and the others between a write and its acknowledgement.
        if random.bool() {
            wait_until(|| count("SELECT count(*) FROM log") > before);
        }
        assert!(!running.has_ended() && !running.stderr().contains("lost"), "{}", running.stderr());
        relay = None;
    }
    let _last = relay_command().start();
    wait_until(|| count("SELECT count(DISTINCT payload) FROM log") == 50 * EACH_ROUND);
    let sql = "SELECT CAST(key AS INTEGER), CAST(payload AS INTEGER) FROM log";
    let mut rows = database.prepare(sql).unwrap();
    let rows = rows.query_map([], |row| <(u32, u32)>::try_from(row)).unwrap().map(Result::unwrap);
    let expected = (0..50 * EACH_ROUND).map(|number| (number / EACH_ROUND % 7, number));
    assert_eq!(BTreeSet::from_iter(rows), BTreeSet::from_iter(expected));
}
