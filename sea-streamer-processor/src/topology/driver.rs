//! Running a topology in a test.

use std::{
    any::{Any, type_name},
    fmt,
    ops::Range,
    time::Duration,
};

use sea_streamer_types::{
    Bytes, Error, ErrorKind, FromKey, IntoKey, Message, Record, Result, ShardId, StreamName,
    StreamUrl, Timestamp,
};

use super::{
    Data, Meta, Topology, TypedRecord, Value, Window,
    attempt::Subject,
    context::Context,
    event::{Event, NO_TIME, bounded, millis},
    graph::{Graph, NodeId, Role, SourceKind},
    program::{Decoded, Destinations, Program},
    query,
    state::{Clock, Store},
};
use crate::Summary;

/// Runs a topology in a test: at once, in memory, with no server and a clock that moves only when told.
///
/// Streams are known by the last part of their URL. All sources share one event time, as on stdin.
///
/// # Errors
/// Each method returns the error that would have stopped the application, or
/// [`ErrorKind::NotFound`] for a stream or store that the topology does not have.
pub struct TestDriver {
    graph: Graph,
    names: Destinations,
    program: Program,
    cx: Context,
    seen: i64,
    sent: u64,
}

impl TestDriver {
    /// Its clock starts at 1970-01-01.
    pub fn new(topology: &Topology) -> Result<Self> {
        let (mut graph, mut names) = (topology.checked()?, Destinations::new());
        for (id, node) in graph.nodes.iter().enumerate() {
            if let Role::Source(url, _) | Role::Sink(url) = &node.role {
                names.insert(
                    id,
                    url.parse::<StreamUrl>()?.segments().pop().unwrap_or_default().into(),
                );
            }
        }
        // Here a call blocks, so nothing has to wait in a queue.
        graph.nodes.iter_mut().for_each(|node| node.makes_calls = false);
        let program = graph.wire(names.clone());
        let mut cx = Context::new(program.nodes, 0);
        (cx.wall_clock, cx.typed_output) = (0, Some(Vec::new()));
        cx.start_ticks(&program, |_| true);
        Ok(Self { graph, names, program, cx, seen: NO_TIME, sent: 0 })
    }

    fn nodes_called(&self, stream: &str, has_role: fn(&Role) -> bool) -> Result<Vec<NodeId>> {
        let called = self
            .names
            .iter()
            .filter(|(id, name)| **name == *stream && has_role(&self.graph.nodes[**id].role));
        Some(called.map(|(id, _)| *id).collect::<Vec<_>>())
            .filter(|nodes| !nodes.is_empty())
            .ok_or_else(|| {
                Error::new(ErrorKind::NotFound, "the topology has no such stream")
                    .with_stream(&stream.into())
            })
    }

    /// Processes a record of a source. Without a timestamp it gets the clock's.
    pub fn send(&mut self, stream: &str, record: impl Into<Record>) -> Result<()> {
        self.process(stream, record.into(), |program, node, message| program.inlets[&node](message))
    }

    /// Like [`send`](Self::send), with a value of the source's own type, which its codecs never see.
    pub fn send_typed<V: Value>(&mut self, stream: &str, record: TypedRecord<V>) -> Result<()> {
        let event = record.into_event(Meta::keyless(self.cx.wall_clock))?;
        self.process(stream, Record::tombstone(), |program, node, _| {
            let (inlet, wanted) = &program.typed_inlets[&node];
            inlet(&event).unwrap_or_else(|| Err(other_type::<V>(stream, wanted)))
        })
    }

    fn process(
        &mut self,
        stream: &str,
        record: Record,
        decode: impl Fn(&Program, NodeId, &Message) -> Result<Decoded>,
    ) -> Result<()> {
        let (shard, clock) =
            (ShardId::new(StreamName::from(stream), 0), Timestamp::from_millis(self.cx.wall_clock));
        let message = Message::new(shard, self.sent.into(), clock, record);
        self.sent += 1;
        for node in self.nodes_called(stream, |role| matches!(role, Role::Source(..)))? {
            let decoded = decode(&self.program, node, &message)?;
            if !matches!(self.graph.nodes[node].role, Role::Source(_, SourceKind::Global)) {
                self.seen = self.seen.max(decoded.time.unwrap_or(NO_TIME));
                self.cx.summary.processed += 1;
            }
            let (savepoint, seen) = (self.cx.settle(), self.seen);
            self.cx.advance(&self.program, seen)?;
            self.cx
                .attempt(Subject::Message(&message), savepoint, |cx| (decoded.deliver)(cx, seen))?;
        }
        self.advance_clock(Duration::ZERO)
    }

    /// Moves the clock, which fires [clock timers](super::Timer::Clock) and makes [periodic calls](super::Step::on_tick). Event time stays.
    pub fn advance_clock(&mut self, by: Duration) -> Result<()> {
        self.cx.wall_clock = self.cx.wall_clock.saturating_add(millis(by));
        self.cx.fire(&self.program, Clock::Wall, self.cx.wall_clock)?;
        self.cx.tick(&self.program)?;
        self.cx.advance(&self.program, self.seen)?;
        self.cx.expire(&self.program)?;
        self.program.release_held(&mut self.cx)
    }

    /// Moves event time forward without a record, as [`silence`](super::Application::silence) does.
    pub fn advance_event_time(&mut self, to: Timestamp) -> Result<()> {
        self.seen = self.seen.max(bounded(to));
        self.advance_clock(Duration::ZERO)
    }

    /// Closes all windows, as the end of stdin does.
    pub fn finish(&mut self) -> Result<()> {
        let finished = self.cx.finish(&self.program);
        self.cx.is_finishing = false;
        finished.and_then(|_| self.program.release_held(&mut self.cx))
    }

    /// Takes what has been written to an output.
    pub fn receive(&mut self, stream: &str) -> Result<Vec<Message>> {
        let message = |((record, _), place): ((Record, _), u64)| {
            Message::new(ShardId::new(stream, 0), place.into(), Timestamp::from_millis(0), record)
        };
        Ok(self.take(stream)?.into_iter().zip(0..).map(message).collect())
    }

    /// Like [`receive`](Self::receive), with the values as they were before they were encoded. A tombstone's
    /// is `None`.
    pub fn receive_typed<V: Value>(&mut self, stream: &str) -> Result<Vec<(Meta, Option<V>)>> {
        let typed = |(_, event): (_, Box<dyn Any + Send>)| match event.downcast::<Event<V>>() {
            Ok(event) => Ok((event.meta, event.value)),
            Err(_) => Err(other_type::<V>(stream, "another type")),
        };
        self.take(stream)?.into_iter().map(typed).collect()
    }

    /// Like [`receive_typed`](Self::receive_typed), with just each record's key and value.
    pub fn receive_pairs<K: FromKey, V: Value>(
        &mut self,
        stream: &str,
    ) -> Result<Vec<(K, Option<V>)>> {
        let received = self.receive_typed(stream)?.into_iter();
        received.map(|(meta, value)| Ok((meta.key_as()?, value))).collect()
    }

    fn take(&mut self, stream: &str) -> Result<Vec<(Record, Box<dyn Any + Send>)>> {
        let nodes = self.nodes_called(stream, |role| matches!(role, Role::Sink(_)))?;
        let typed = self.cx.typed_output.take().unwrap_or_default();
        let (taken, left): (Vec<_>, Vec<_>) =
            self.cx.output.drain(..).zip(typed).partition(|((node, _), _)| nodes.contains(node));
        let (output, typed) = left.into_iter().unzip();
        (self.cx.output, self.cx.typed_output) = (output, Some(typed));
        Ok(taken.into_iter().map(|((_, record), event)| (record, event)).collect())
    }

    /// What has been done so far.
    pub fn summary(&self) -> Summary {
        self.cx.summary
    }

    fn store(&self, name: &str) -> Result<&Store> {
        self.graph.store(name).ok_or_else(|| query::no_such_store(name))
    }

    /// As [`StateReader::get`](super::StateReader::get).
    pub fn get<V: Data>(&self, store: &str, key: impl AsRef<[u8]>) -> Result<Option<V>> {
        query::get(&self.cx.rows, self.store(store)?, key.as_ref())
    }

    /// As [`StateReader::get_by`](super::StateReader::get_by).
    pub fn get_by<V: Data>(&self, store: &str, key: impl IntoKey) -> Result<Option<V>> {
        self.get(store, key.into_key()?)
    }

    /// As [`StateReader::range`](super::StateReader::range).
    pub fn range<V: Data>(
        &self,
        store: &str,
        from: &[u8],
        to: Option<&[u8]>,
        limit: usize,
    ) -> Result<Vec<(Bytes, V)>> {
        query::range(&self.cx.rows, self.store(store)?, from, to, limit)
    }

    /// As [`StateReader::windows`](super::StateReader::windows).
    pub fn windows<V: Data>(
        &self,
        store: &str,
        key: impl AsRef<[u8]>,
        starts: Range<Timestamp>,
    ) -> Result<Vec<(Window, V)>> {
        query::windows(&self.cx.rows, self.store(store)?, key.as_ref(), starts)
    }

    /// As [`StateReader::windows_by`](super::StateReader::windows_by).
    pub fn windows_by<V: Data>(
        &self,
        store: &str,
        key: impl IntoKey,
        starts: Range<Timestamp>,
    ) -> Result<Vec<(Window, V)>> {
        self.windows(store, key.into_key()?, starts)
    }
}

fn other_type<V>(stream: &str, actual: &str) -> Error {
    let problem = format!("its values are of {actual}, not {}", type_name::<V>());
    Error::new(ErrorKind::InvalidData, problem).with_stream(&stream.into())
}

impl fmt::Debug for TestDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDriver").field("summary", &self.cx.summary).finish_non_exhaustive()
    }
}
