//! Later tries, which hold up no shard.

use std::cell::RefCell;

use super::*;

on_each_server!(a_failed_message_waits_on_the_server_and_is_overtaken);

fn a_failed_message_waits_on_the_server_and_is_overtaken(server: &str) {
    on_site(server, 1, async |site| {
        let receipts = site.send("a=twice a=never a=1 b=2").await;
        for guarantee in [Guarantee::AtLeastOnce, Guarantee::ExactlyOnce] {
            let name = format!("{guarantee:?}");
            let (calls, stop) = (RefCell::new(Vec::new()), CancellationToken::new());
            let processor = Processor::new()
                .group(site.name(&name))
                .output(site.url(&name))
                .guarantee(guarantee)
                .retries(0)
                .retry_later(
                    site.url(&format!("{name}-retry")),
                    [300, 600].map(Duration::from_millis),
                )
                .on_failure(site.dead_letters());
            let handler = async |message: &Message, out: &mut Emitter| -> Result<(), Failure> {
                calls.borrow_mut().push((message.sequence(), Timestamp::now().as_millis()));
                let tries =
                    calls.borrow().iter().filter(|(it, _)| *it == message.sequence()).count();
                out.send(message);
                match message.text()? {
                    "never" => return Err("not now".into()),
                    "twice" if tries <= 2 => return Err("not now".into()),
                    "2" => stop.cancel(),
                    _ => {}
                }
                Ok(())
            };
            // The first run ends while both wait.
            let first =
                processor.clone().input(site.url("in")).shutdown_on(stop.clone()).run(&handler);
            assert!(first.await.unwrap().postponed >= 2);
            let second =
                processor.input(site.url("in?until=end")).shutdown_on(CancellationToken::new());
            second.run(&handler).await.unwrap();

            assert_eq!(site.all(&name).await, "a=1 a=twice b=2");
            let calls = calls.into_inner();
            let tries = calls.iter().filter(|(it, _)| Some(*it) == receipts[1].sequence());
            let [first, second, third] =
                Vec::from_iter(tries.map(|(_, at)| *at)).try_into().unwrap();
            assert!(second - first >= 299 && third - second >= 599, "{first} {second} {third}");
        }
        assert_eq!(site.rejected().await, [(); 2].map(|()| site.named(&receipts[1])));
        let letter = site.read("dead").await.remove(0);
        assert_eq!((pair(&letter), header(&letter, "attempts")), ("a=never".into(), "3".into()));
    });
}

#[test]
fn messages_that_wait_for_a_delay_which_has_been_dropped_are_still_tried() {
    on_site(&sqlite_url(), 1, async |site| {
        site.send("a=1").await;
        let (stop, calls) = (CancellationToken::new(), std::cell::Cell::new(0));
        let processor = |delays: &str| {
            let input =
                site.url(&format!("in?group=g&retry={}&retry_delays={delays}", site.url("later")));
            Processor::new().input(input).output(site.url("out")).retries(0)
        };
        let handler = async |message: &Message, out: &mut Emitter| -> Result<(), Failure> {
            out.send(message);
            if calls.replace(calls.get() + 1) == 1 {
                stop.cancel();
            }
            if calls.get() <= 2 { Err("not now".into()) } else { Ok(()) }
        };
        processor("0s,1s").shutdown_on(stop.clone()).run(&handler).await.unwrap();
        processor("0s&until=end")
            .shutdown_on(CancellationToken::new())
            .run(&handler)
            .await
            .unwrap();
        assert_eq!(site.all("out").await, "a=1");
        assert!(!site.fixture.log().contains("ack()"), "{}", site.fixture.log());
    });
}

fn a_message_is_handed_back(server: &str) {
    on_site(server, 1, async |site| {
        site.send("a=soon a=late").await;
        let options = ConsumerOptions::new().group(&site.group).balance(Balance::Messages);
        let mut first = site.fixture.reader(&site.name("in"), options.clone()).await;
        let next = async |consumer: &mut Consumer| soon(consumer.next()).await.unwrap().unwrap();
        let (early, late) = (next(&mut first).await, next(&mut first).await);
        let handed_back = Timestamp::now().as_millis();
        first.hand_back(&late, Duration::from_secs(3600)).await.unwrap();
        first.hand_back(&early, Duration::from_millis(700)).await.unwrap();
        // It is no longer this member's to acknowledge.
        first.ack(&early);
        first.close().await.unwrap();

        let mut second = site.fixture.reader(&site.name("in"), options).await;
        let again = next(&mut second).await;
        assert!(Timestamp::now().as_millis() - handed_back >= 699);
        second.hand_back(&again, Duration::ZERO).await.unwrap();
        let third = next(&mut second).await;
        let seen = [&early, &again, &third].map(|it| (it.text().unwrap(), it.deliveries()));
        assert_eq!(seen, [1, 2, 3].map(|count| ("soon", count)));
        second.ack(&third);
        site.send("a=new").await;
        let new = next(&mut second).await;
        assert_eq!(new.text().unwrap(), "new");
        second.ack(&new);
        second.close().await.unwrap();
        // It counts from the message that still waits.
        assert_eq!(lag(server, &site.group), 2);

        let ordered = site.fixture.reader(&site.name("in"), ConsumerOptions::new()).await;
        assert_eq!(
            ordered.hand_back(&new, Duration::ZERO).await.unwrap_err().kind(),
            ErrorKind::Unsupported
        );
    });
}

#[test]
fn a_message_is_handed_back_to_redis() {
    a_message_is_handed_back(&redis_url());
}

#[test]
fn a_message_is_handed_back_to_sqlite() {
    a_message_is_handed_back(&sqlite_url());
}
