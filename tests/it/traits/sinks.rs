//! Sinks of the user's own, as the output of a processor and of a topology.

use std::sync::{Arc, Mutex};

use futures::StreamExt;
use sea_streamer::{
    Delivery, Error, ErrorKind, Record, Result,
    traits::{Producer, async_trait, from_sink},
};

use super::sources::{RUNTIMES, Script};
use crate::support::*;

/// Keeps records until it is flushed, and drops them if that fails.
#[derive(Default)]
struct Buffering(Mutex<State>);

#[derive(Default)]
struct State {
    held: Vec<String>,
    durable: Vec<String>,
    calls: usize,
    closings: usize,
    fault: Option<Fault>,
}

/// Decides from a call's name and number whether it fails.
type Fault = Box<dyn FnMut(&str, usize) -> Option<ErrorKind> + Send>;

impl Buffering {
    fn failing(fault: impl FnMut(&str, usize) -> Option<ErrorKind> + Send + 'static) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { fault: Some(Box::new(fault)), ..State::default() })))
    }

    fn call(&self, name: &str) -> Result<()> {
        let state = &mut *self.0.lock().unwrap();
        state.calls += 1;
        let kind = state.fault.as_mut().and_then(|fault| fault(name, state.calls));
        kind.map_or(Ok(()), |kind| Err(Error::new(kind, format!("{name} failed"))))
    }

    fn durable(&self) -> Vec<String> {
        self.0.lock().unwrap().durable.clone()
    }
}

#[async_trait]
impl Producer for Buffering {
    async fn send_record(&self, record: Record) -> Result<Delivery> {
        self.call("send")?;
        self.0.lock().unwrap().held.push(String::from_utf8_lossy(record.payload().unwrap()).into());
        Ok(Delivery::done())
    }

    async fn flush(&self) -> Result<()> {
        let held = std::mem::take(&mut self.0.lock().unwrap().held);
        self.call("flush").map(|()| self.0.lock().unwrap().durable.extend(held))
    }

    async fn close(&self) -> Result<()> {
        self.0.lock().unwrap().closings += 1;
        self.call("close")
    }
}

#[test]
fn passing_failures_are_retried_with_nothing_lost_or_reordered() {
    let numbers: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    with("memory://unused", async |_| {
        for (seed, runtime) in (0..6).zip(RUNTIMES.into_iter().cycle()) {
            let mut random = fastrand::Rng::with_seed(seed);
            let sink = Buffering::failing(move |name, _| {
                let odds = if name == "flush" { 3 } else { 100 };
                (name != "close" && random.u32(..odds) == 0).then_some(ErrorKind::Unavailable)
            });
            let source = Script::of([Ok(&*numbers.join(" "))]);
            runtime.copy(source.clone(), sink.clone()).await.unwrap();
            assert_eq!((&sink.durable(), &source.acked()), (&numbers, &numbers), "seed {seed}");
            assert_eq!(sink.0.lock().unwrap().closings, 1);
        }
    });
}

#[test]
fn nothing_is_acknowledged_that_the_sink_lacks() {
    with("memory://unused", async |_| {
        for runtime in RUNTIMES {
            for failing in ["send", "flush", "close"] {
                let sink = Buffering::failing(move |name, call| {
                    (name == failing && call > 1).then_some(ErrorKind::Backend)
                });
                let source = Script::of([Ok("a b c")]);
                let error = runtime.copy(source.clone(), sink.clone()).await.unwrap_err();
                assert!(
                    error.to_string().contains(&format!("{failing} failed")),
                    "{runtime:?}: {error}"
                );
                let (durable, acked) = (sink.durable(), source.acked());
                assert!(
                    durable.starts_with(&acked),
                    "{runtime:?}, {failing}: {acked:?} of {durable:?}"
                );
                assert_eq!(acked.len() == 3, failing == "close");
                assert_eq!(sink.0.lock().unwrap().closings, 1, "{runtime:?}, {failing}");
            }
        }
    });
}

#[test]
fn a_futures_sink_gets_everything_and_is_closed() {
    with("memory://unused", async |_| {
        for runtime in RUNTIMES {
            let (sender, receiver) = futures::channel::mpsc::channel::<Record>(1);
            let copying = runtime.copy(Script::of([Ok("a b c")]), from_sink(sender));
            let (summary, records) = tokio::join!(copying, soon(receiver.collect::<Vec<_>>()));
            let payloads: Vec<_> = records.iter().flat_map(Record::payload).collect();
            assert_eq!((summary.unwrap().emitted, payloads.concat()), (3, b"abc".to_vec()));

            let (source, gone) =
                (Script::of([Ok("a")]), futures::channel::mpsc::channel::<Record>(1).0);
            let error = runtime.copy(source.clone(), from_sink(gone)).await.unwrap_err();
            assert!(
                error.to_string().contains("the sink failed") && source.acked().is_empty(),
                "{error}"
            );
        }
    });
}

#[test]
fn awaiting_a_sinks_delivery_flushes_it() {
    with("memory://unused", async |_| {
        let (sender, mut receiver) = futures::channel::mpsc::unbounded::<Record>();
        let producer = from_sink(futures::SinkExt::buffer(sender, 10));
        let delivery = producer.send("tea").await.unwrap();
        assert!(futures::FutureExt::now_or_never(receiver.next()).is_none());
        assert_eq!(delivery.await.unwrap().sequence(), None);
        assert_eq!(soon(receiver.next()).await, Some(Record::new("tea")));
        producer.close().await.unwrap();
        assert_eq!(producer.send("late").await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn nothing_is_written_behind_a_flush_that_has_failed_for_good() {
    let numbers = numbered_lines(0..5000);
    with("memory://unused", async |_| {
        for runtime in RUNTIMES {
            let mut flushes = 0;
            let sink = Buffering::failing(move |name, _| {
                flushes += usize::from(name == "flush");
                (name == "flush" && flushes == 2).then_some(ErrorKind::Backend)
            });
            runtime.copy(Script::of([Ok(&*numbers)]), sink.clone()).await.unwrap_err();
            let durable = sink.durable();
            assert!(numbers.lines().take(durable.len()).eq(&durable), "{runtime:?}");
        }
    });
}
