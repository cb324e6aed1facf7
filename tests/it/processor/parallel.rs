//! Handlers on all cores.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use sea_streamer::{CancellationToken, ConsumerOptions, ErrorKind, Processor, Record};
use sea_streamer_testkit::eventually;

use crate::support::*;

const SERVER: &str = "memory://parallel";

async fn processor(fixture: &Fixture, count: u32, keys: u32) -> (Processor, String) {
    let (input, output) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
    fixture
        .send(
            &input,
            (0..count).map(|n| Record::new(n.to_string()).with_key((n % keys).to_string())),
        )
        .await;
    let processor = Processor::new().input(format!("{SERVER}/{input}?group=g&until=end"));
    (processor.output(format!("{SERVER}/{output}")).shutdown_on(CancellationToken::new()), output)
}

async fn written(fixture: &Fixture, stream: &str) -> Vec<u32> {
    let messages = fixture.read_to_end(stream, ConsumerOptions::new()).await;
    texts(&messages).iter().map(|text| text.parse().unwrap()).collect()
}

#[test]
fn keys_take_turns_and_output_keeps_its_order() {
    with(SERVER, async |fixture| {
        let (processor, output) = processor(fixture, 20_000, 7).await;
        let last_of_key = Mutex::new(HashMap::new());
        let run = processor.concurrency(5).retries(0).run_parallel(async move |message, out| {
            // The future is not `Send`, and need not be.
            let number = std::rc::Rc::new(message.text()?.parse::<u32>()?);
            if *number % 3 == 0 {
                tokio::task::yield_now().await;
            }
            let last = last_of_key.lock().unwrap().insert(*number % 7, *number);
            assert_eq!(last, number.checked_sub(7));
            out.send(message);
            Ok(())
        });
        assert_eq!(soon(run).await.unwrap().processed, 20_000);
        assert_eq!(written(fixture, &output).await, Vec::from_iter(0..20_000));
    });
}

#[test]
fn calls_that_never_wait_run_on_every_core_at_once() {
    let cores = std::thread::available_parallelism().unwrap().get();
    with(SERVER, async |fixture| {
        let (processor, _) = processor(fixture, cores as u32, cores as u32).await;
        let threads = Mutex::new(HashSet::new());
        let run = processor.retries(0).run_parallel(async move |_, _| {
            threads.lock().unwrap().insert(std::thread::current().id());
            wait_until(|| threads.lock().unwrap().len() == cores);
            Ok(())
        });
        assert_eq!(soon(tokio::spawn(run)).await.unwrap().unwrap().processed, cores as u64);
    });
}

#[test]
fn no_more_calls_overlap_than_concurrency_allows() {
    with(SERVER, async |fixture| {
        for limit in [1, 3] {
            let (processor, _) = processor(fixture, 2000, 2000).await;
            let running = AtomicUsize::new(0);
            let run = processor.concurrency(limit).retries(0).run_parallel(async move |_, _| {
                assert!(running.fetch_add(1, SeqCst) < limit);
                tokio::task::yield_now().await;
                running.fetch_sub(1, SeqCst);
                Ok(())
            });
            assert_eq!(soon(run).await.unwrap().processed, 2000);
        }
    });
}

#[test]
fn a_panic_stops_at_its_message_and_the_next_run_goes_on_there() {
    with(SERVER, async |fixture| {
        let (processor, output) = processor(fixture, 3000, 50).await;
        for (bad, done) in [("1500", 1500), ("none", 3000)] {
            let run = processor.clone().retries(0).run_parallel(async move |message, out| {
                out.send(message);
                assert_ne!(message.text()?, bad);
                Ok(())
            });
            let failure = soon(run).await.err().map(|error| error.kind());
            assert_eq!(failure, (done < 3000).then_some(ErrorKind::Handler));
            assert_eq!(written(fixture, &output).await, Vec::from_iter(0..done));
        }
    });
}

#[test]
fn dropping_the_run_ends_its_threads() {
    with(SERVER, async |fixture| {
        let (processor, _) = processor(fixture, 1, 1).await;
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let run = processor.run_parallel(async move |_, _| {
            counted.fetch_add(1, SeqCst);
            std::future::pending().await
        });
        tokio::select! {
            ended = run => panic!("{ended:?}"),
            () = eventually(async || calls.load(SeqCst) == 1) => {}
        }
        eventually(async || Arc::strong_count(&calls) == 1).await;
    });
}
