//! Sources of the user's own, as the input of a processor and of a topology.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use futures::{StreamExt, stream};
use sea_streamer::{
    CancellationToken, ConsumerOptions, Error, ErrorKind, Failure, Guarantee, Message, Processor,
    ProducerOptions, Record, Registry, Result, SeaStreamer, ShardId, Streamer as _, Summary,
    Timestamp,
    codec::{Json, Text},
    topology::{Application, Source, Topology, Windows},
    traits::{Consumer, Producer, Streamer, async_trait, from_stream, from_try_stream},
};
use sea_streamer_testkit::{Call, Fault, Faults, eventually};

use super::Broker;
use crate::support::*;

/// Gives its replies in turn and then ends. Every message has the same sequence.
#[derive(Default)]
pub(super) struct Script {
    replies: Mutex<VecDeque<Result<Vec<String>>>>,
    calls: Mutex<Vec<String>>,
    close_fails: bool,
}

impl Script {
    pub(super) fn of<'a>(replies: impl IntoIterator<Item = Result<&'a str>>) -> Arc<Self> {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        let replies = Mutex::new(replies.into_iter().map(|reply| reply.map(words)).collect());
        Arc::new(Self { replies, ..Self::default() })
    }

    /// Sorted, short texts first, because acknowledgements may come in any order.
    pub(super) fn acked(&self) -> Vec<String> {
        let calls = self.calls.lock().unwrap();
        let mut acked = Vec::from_iter(calls.iter().filter_map(|call| call.strip_prefix("ack ")));
        acked.sort_by_key(|&text| (text.len(), text));
        acked.into_iter().map(str::to_owned).collect()
    }

    fn last_calls(&self) -> [String; 2] {
        self.calls.lock().unwrap().last_chunk().unwrap().clone()
    }
}

#[async_trait]
impl Consumer for Script {
    type Message = Message;

    async fn receive(&self, _: usize) -> Result<Option<Vec<Message>>> {
        let message = |text| {
            Message::new(ShardId::new("script", 0), 7.into(), Timestamp::now(), Record::new(text))
        };
        let reply = self.replies.lock().unwrap().pop_front().transpose()?;
        Ok(reply.map(|texts| texts.into_iter().map(message).collect()))
    }

    fn ack(&self, message: &Message) {
        self.calls.lock().unwrap().push(format!("ack {}", message.text().unwrap()));
    }

    async fn commit(&self) -> Result<()> {
        self.calls.lock().unwrap().push("commit".into());
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        self.calls.lock().unwrap().push("close".into());
        if self.close_fails { Err(Error::new(ErrorKind::Backend, "cannot close")) } else { Ok(()) }
    }
}

/// The two runtimes, each of which copies its input to its output, and fails at "bad".
#[derive(Clone, Copy, Debug)]
pub(super) enum Runtime {
    Processor,
    Topology,
}

pub(super) const RUNTIMES: [Runtime; 2] = [Runtime::Processor, Runtime::Topology];

impl Runtime {
    pub(super) async fn copy(
        self,
        input: impl Consumer + 'static,
        output: impl Producer + 'static,
    ) -> Result<Summary> {
        self.copy_until(CancellationToken::new(), input, output).await
    }

    async fn copy_until(
        self,
        stop: CancellationToken,
        input: impl Consumer + 'static,
        output: impl Producer + 'static,
    ) -> Result<Summary> {
        if let Self::Processor = self {
            let processor = Processor::new().input_from(input).output_to(output).shutdown_on(stop);
            return soon(processor.run(async |message, out| {
                out.send(message);
                if message.text()? == "bad" { Err(Failure::permanent("bad")) } else { Ok(()) }
            }))
            .await;
        }
        let topology = Topology::new();
        let checked = |text: String| if text == "bad" { panic!("bad") } else { text };
        topology
            .stream(Source::<String>::new("own:///in", Text))
            .map(checked)
            .to("own:///out", Text);
        let application = Application::new(&topology).shutdown_on(stop);
        soon(application.input_from("in", input).output_to("out", output).run()).await
    }
}

async fn written(fixture: &Fixture, stream: &str) -> String {
    texts(&fixture.read_to_end(stream, ConsumerOptions::new()).await).join(" ")
}

fn away() -> Error {
    Error::new(ErrorKind::Unavailable, "away")
}

#[test]
fn every_message_is_acknowledged_and_then_the_source_is_committed_and_closed() {
    with("memory://sources", async |memory| {
        for runtime in RUNTIMES {
            let source = Script::of([Ok("a b"), Err(away()), Ok(""), Ok("c")]);
            let out = memory.new_stream(1).await;
            let summary = runtime.copy(source.clone(), memory.writer(&out).await).await.unwrap();
            assert_eq!((summary.processed, &*written(memory, &out).await), (3, "a b c"));
            assert_eq!(source.acked(), ["a", "b", "c"], "{runtime:?}");
            assert_eq!(source.last_calls(), ["commit", "close"], "{runtime:?}");
        }
    });
}

#[test]
fn a_failed_message_and_those_behind_it_are_not_acknowledged() {
    with("memory://sources", async |memory| {
        for runtime in RUNTIMES {
            let (source, out) = (Script::of([Ok("a bad c")]), memory.new_stream(1).await);
            let error = runtime.copy(source.clone(), memory.writer(&out).await).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Handler);
            let written = written(memory, &out).await;
            assert!(
                ["a", ""].contains(&&*written) && source.acked().join(" ") == written,
                "{runtime:?}"
            );
        }
    });
}

#[test]
fn a_sources_errors_end_the_run_with_what_came_before_done() {
    with("memory://sources", async |memory| {
        for runtime in RUNTIMES {
            for (kind, expected) in [(ErrorKind::DataLoss, "a b"), (ErrorKind::Unauthorized, "a")] {
                let source = Script::of([Ok("a"), Err(Error::new(kind, "trouble")), Ok("b")]);
                let out = memory.new_stream(1).await;
                let error =
                    runtime.copy(source.clone(), memory.writer(&out).await).await.unwrap_err();
                assert_eq!(
                    (error.kind(), &*written(memory, &out).await),
                    (kind, expected),
                    "{runtime:?}"
                );
                assert_eq!(source.acked().join(" "), expected, "{runtime:?}");
            }
            let (source, out) =
                (Script { close_fails: true, ..Script::default() }, memory.new_stream(1).await);
            let error = runtime.copy(source, memory.writer(&out).await).await.unwrap_err();
            assert!(error.to_string().contains("cannot close"), "{error}");
        }
    });
}

#[test]
fn a_shutdown_finishes_what_was_taken_and_leaves_the_rest() {
    with("memory://sources", async |memory| {
        for runtime in RUNTIMES {
            let (broker, stop, out) =
                (Broker::default(), CancellationToken::new(), memory.new_stream(1).await);
            let source =
                broker.open_consumer(&["in"], ConsumerOptions::new().group("g")).await.unwrap();
            let feeder = broker.open_producer("in", ProducerOptions::new()).await.unwrap();
            let feeding = async {
                for number in 0..5000 {
                    feeder.send(number.to_string()).await.unwrap();
                    if number == 9 {
                        eventually(async || broker.owed("g").is_empty()).await;
                    }
                }
                stop.cancel();
            };
            let copying = runtime.copy_until(stop.clone(), source, memory.writer(&out).await);
            let (summary, ()) = tokio::join!(copying, feeding);
            let all = [vec![written(memory, &out).await], broker.owed("g")].concat().join(" ");
            assert_eq!(all, numbered_lines(0..5000).trim().replace('\n', " "), "{runtime:?}");
            assert!(summary.unwrap().processed >= 10);
        }
    });
}

#[test]
fn a_built_in_consumer_as_a_source_resumes_where_it_was_acknowledged() {
    with(&redis_url(), async |redis| {
        for runtime in RUNTIMES {
            let (input, out) = (redis.new_stream(1).await, redis.new_stream(1).await);
            for numbers in [0..3, 3..5] {
                redis.send_numbers(&input, numbers).await;
                let options = ConsumerOptions::new().group("g").until(sea_streamer::Until::End);
                runtime
                    .copy(redis.reader(&input, options).await, redis.writer(&out).await)
                    .await
                    .unwrap();
            }
            assert_eq!(written(redis, &out).await, "0 1 2 3 4", "{runtime:?}");
        }
    });
}

#[test]
fn a_topology_acknowledges_only_what_its_state_has_and_goes_on_from_there() {
    let (url, disk) = (sqlite_url(), tempfile::tempdir().unwrap());
    with(&url, async |sqlite| {
        let topology = Topology::new();
        let counts = topology
            .stream(Source::<String>::new("own:///words", Text))
            .key_by(String::clone)
            .count("counts");
        let lines =
            counts.to_stream().map_with(|meta, count| format!("{}={count}", meta.key_text()));
        lines.to(format!("{url}/counts"), Text);
        let run = async |source: &Arc<Script>, faults: Faults| {
            let streamer =
                faults.wrap(&SeaStreamer::connect(&format!("{url}/counts")).await.unwrap());
            let registry = Registry::empty()
                .register("sqlite", move |_| std::future::ready(Ok(streamer.clone())));
            let application =
                Application::new(&topology).group("g").state_dir(disk.path()).registry(registry);
            soon(
                application
                    .shutdown_on(Default::default())
                    .input_from("words", source.clone())
                    .run(),
            )
            .await
        };
        let first = Script::of([Ok("tea")]);
        run(&first, Faults::new()).await.unwrap();
        assert_eq!(first.acked(), ["tea"]);

        // The server refuses every commit from when the source has given its message.
        let (second, faults) = (Script::of([Ok("tea")]), Faults::new());
        let watched = second.clone();
        faults.otherwise(move |call| {
            let is_late = call == Call::Transaction && watched.replies.lock().unwrap().is_empty();
            is_late.then(|| Fault::Fail(Error::new(ErrorKind::Backend, "full")))
        });
        assert_eq!(run(&second, faults).await.unwrap_err().kind(), ErrorKind::Backend);
        assert_eq!(second.acked(), [""; 0]);

        run(&Script::of([Ok("tea")]), Faults::new()).await.unwrap();
        assert_eq!(written(sqlite, "counts").await, "tea=1 tea=2");
    });
}

#[test]
fn a_stream_is_a_source_up_to_its_first_error() {
    with("memory://sources", async |memory| {
        for runtime in RUNTIMES {
            let out = memory.new_stream(1).await;
            let numbers = stream::iter(0..5000).map(|number| number.to_string());
            let summary =
                runtime.copy(from_stream("numbers", numbers), memory.writer(&out).await).await;
            assert_eq!(summary.unwrap().processed, 5000);
            assert_eq!(
                written(memory, &out).await,
                numbered_lines(0..5000).trim().replace('\n', " ")
            );

            let out = memory.new_stream(1).await;
            let parsed = stream::iter(["1", "x", "3"]).map(|text| text.parse::<u8>().map(|_| text));
            let error = runtime
                .copy(from_try_stream("n", parsed), memory.writer(&out).await)
                .await
                .unwrap_err();
            assert!(error.cause_as::<std::num::ParseIntError>().is_some(), "{error:?}");
            assert_eq!(written(memory, &out).await, "1");
        }
    });
}

#[test]
fn unacknowledged_originals_are_bounded_in_bytes() {
    with("memory://sources", async |memory| {
        let payload = sea_streamer::Bytes::from(vec![0; 1 << 20]);
        let source =
            move |_, _| std::future::ready(Ok(from_stream("big", stream::repeat(payload.clone()))));
        let sink = async |_, _| Ok(sea_streamer::traits::from_sink(futures::sink::drain()));
        let streamer = Registry::empty()
            .register_pair("big", &[], source, sink)
            .connect("big:///big")
            .await
            .unwrap();
        let consumer = streamer.url_consumer(ConsumerOptions::new()).await.unwrap();
        let mut held = Vec::new();
        tokio::select! {
            () = memory.logs("stalled at 64 MiB") => {}
            () = async { while held.len() < 100 { held.extend(consumer.next().await.unwrap()) } } => {}
        }
        assert_eq!(held.len(), 64);
        consumer.ack_all(&held);
        assert!(soon(consumer.next()).await.unwrap().is_some());
    });
}

#[test]
fn a_registered_pair_serves_urls_and_refuses_unknown_options() {
    let broker = Broker::default();
    let (reading, writing) = (broker.clone(), broker.clone());
    let registry = Registry::default().register_pair(
        "pair",
        &["prefix"],
        move |_, asked| {
            let (broker, options) = (reading.clone(), ConsumerOptions::new().group(asked.group));
            async move { broker.open_consumer(&[&asked.streams[0]], options).await }
        },
        move |url, stream| {
            let broker = writing.clone();
            async move {
                let stream =
                    format!("{}{stream}", url.option::<String>("prefix")?.unwrap_or_default());
                broker.open_producer(&stream, ProducerOptions::new()).await
            }
        },
    );
    with("memory://unused", async |_| {
        let unknown = registry.connect("pair:///in?prefex=x").await.unwrap_err();
        assert!(unknown.to_string().contains("prefix"), "{unknown}");

        let output = broker.open_consumer(&["x-out"], ConsumerOptions::new()).await.unwrap();
        broker
            .open_consumer(&["in"], ConsumerOptions::new().group("g"))
            .await
            .unwrap()
            .close()
            .await
            .unwrap();
        broker
            .open_producer("in", ProducerOptions::new())
            .await
            .unwrap()
            .send("tea")
            .await
            .unwrap();
        let stop = CancellationToken::new();
        let processor = Processor::new().registry(registry.clone()).shutdown_on(stop.clone());
        let processor = processor.input("pair:///in?group=g").output("pair:///out?prefix=x-");
        let watching = async {
            assert_eq!(soon(output.next()).await.unwrap().unwrap().text().unwrap(), "tea");
            stop.cancel();
        };
        let (summary, ()) = tokio::join!(
            processor.run(async |message, out| {
                out.send(message);
                Ok(())
            }),
            watching
        );
        assert_eq!((summary.unwrap().emitted, broker.owed("g")), (1, vec![]));
    });
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_taken() {
    with("memory://sources", async |memory| {
        let source = Script::of([Ok("a")]);
        let refused = |result: Result<Summary>, words: &str| {
            let error = result.unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            assert_eq!(source.replies.lock().unwrap().len(), 1);
        };
        let exact = Processor::new()
            .guarantee(Guarantee::ExactlyOnce)
            .group("g")
            .shutdown_on(Default::default());
        let from_own = exact.clone().input_from(source.clone()).output("memory://sources/out");
        refused(from_own.run(async |_, _| Ok(())).await, "at-least-once");
        let to_own = exact.input("memory://sources/in").output_to(memory.writer("out").await);
        refused(to_own.run(async |_, _| Ok(())).await, "at-least-once");

        let once = Processor::new().input_from(Script::default()).shutdown_on(Default::default());
        once.clone().run(async |_, _| Ok(())).await.unwrap();
        refused(once.run(async |_, _| Ok(())).await, "serves once");

        let topology = Topology::new();
        topology.stream(Source::<String>::new("own:///in", Text)).to("memory://sources/out", Text);
        let application = Application::new(&topology).shutdown_on(Default::default());
        refused(application.clone().run().await, "input_from");
        refused(application.clone().input_from("inn", source.clone()).run().await, "own:///inn");
        let application = application.input_from("in", source.clone());
        refused(application.clone().input_from("in", source.clone()).run().await, "two consumers");
        refused(application.guarantee(Guarantee::ExactlyOnce).run().await, "at-least-once");
    });
}

#[test]
fn a_consumer_that_acknowledges_by_itself_is_refused_as_a_source() {
    with("memory://sources", async |memory| {
        let input = memory.new_stream(1).await;
        memory.send_numbers(&input, 0..3).await;
        for runtime in RUNTIMES {
            let options = ConsumerOptions::new().group("g").ack(sea_streamer::AckMode::Auto);
            let copied = runtime
                .copy(memory.reader(&input, options).await, memory.writer("out").await)
                .await;
            assert!(copied.unwrap_err().to_string().contains("remove ack=auto"));
        }
        assert_eq!(memory.read_to_end(&input, ConsumerOptions::new().group("g")).await.len(), 3);
    });
}

#[test]
fn windows_that_no_server_keeps_are_closed_however_the_run_ends() {
    with("memory://sources", async |memory| {
        for fails in [false, true] {
            let (topology, out, stop) =
                (Topology::new(), memory.new_stream(1).await, CancellationToken::new());
            let words = topology.stream(Source::<String>::new("own:///in", Text)).key_by(|_| "all");
            let hours = Windows::tumbling(std::time::Duration::from_secs(3600)).emit_on_close();
            words.windowed(hours).count("n").to(format!("memory://sources/{out}"), Json);
            let word = || Ok(Record::new("tea").with_timestamp(Timestamp::from_millis(1)));
            let stopping = stop.clone();
            let end = stream::once(async move {
                if !fails {
                    stopping.cancel();
                    std::future::pending::<()>().await;
                }
                Err(Error::new(ErrorKind::Backend, "trouble"))
            });
            let source = from_try_stream("in", stream::iter([word(), word()]).chain(end));
            let ended =
                soon(Application::new(&topology).shutdown_on(stop).input_from("in", source).run())
                    .await;
            assert_eq!((ended.is_err(), &*written(memory, &out).await), (fails, "2"));
        }
    });
}

#[test]
fn a_processor_takes_little_more_than_it_has_begun() {
    with("memory://unused", async |_| {
        let (taken, stop) = (Arc::new(Mutex::new(0)), CancellationToken::new());
        let counted = taken.clone();
        let endless = stream::repeat("tea").inspect(move |_| *counted.lock().unwrap() += 1);
        let processor =
            Processor::new().input_from(from_stream("in", endless)).shutdown_on(stop.clone());
        let run = processor.run(async |_, _| {
            stop.cancel();
            tokio::task::yield_now().await;
            Ok(())
        });
        let processed = soon(run).await.unwrap().processed;
        assert!(processed == *taken.lock().unwrap() && processed < 10, "{processed}");
    });
}
